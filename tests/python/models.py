"""Small random transformers models, and a record of which kernels they reach."""

import collections
import contextlib
import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tileattn  # noqa: E402
from tileattn.transformers import _attention as adapter  # noqa: E402

tileattn.transformers.register()
torch.set_num_threads(1)  # its threads would fight parallel test processes for the cores

VOCABULARY = 128
WINDOW = 12
# The weights are large enough for the scores to be far from uniform.
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.12,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 32}
SETTINGS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": WINDOW},
    "gemma2": GROUPED
    | {"sliding_window": WINDOW, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 16},
    # Every expert is chosen, or a rounding could change the choice.
    "gpt_oss": GROUPED
    | {"sliding_window": WINDOW, "num_local_experts": 2, "num_experts_per_tok": 2},
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "q_lora_rank": 32,
        "kv_lora_rank": 32,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 16,
        "v_head_dim": 16,
        "first_k_dense_replace": 2,
    },
    "modernbert": {
        "hidden_size": 128,
        "local_attention": WINDOW,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
}
DECODERS = [name for name in SETTINGS if name != "modernbert"]
# For tests of their own. Llama 4 has a layer with chunks, and one without.
OTHER_SETTINGS = {
    "llama4_text": GROUPED
    | {"attention_chunk_size": WINDOW, "no_rope_layers": [1, 0], "moe_layers": []}
    | {"intermediate_size_mlp": 64},
}


def random_model(name, **settings):
    """With eager attention, in float32 on the CPU."""
    torch.manual_seed(0)
    settings = COMMON | (SETTINGS | OTHER_SETTINGS).get(name, {}) | settings
    config = transformers.AutoConfig.for_model(name, **settings)
    is_encoder = name in ("bert", "modernbert")
    auto = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    return auto.from_config(config, attn_implementation="eager", experts_implementation="eager")


def with_tileattn(model):
    twin = copy.deepcopy(model)
    for part in twin.modules():  # T5's halves have configs of their own
        if isinstance(part, transformers.PreTrainedModel):
            part.set_attn_implementation("tileattn")
    return twin


def random_tokens(batch, seq):
    generator = torch.Generator().manual_seed(1)
    return torch.randint(3, VOCABULARY, (batch, seq), generator=generator)


def padding_mask(kind, lengths, seq):
    kept = torch.arange(seq) < torch.tensor(lengths)[:, None]
    if kind == "holes":
        kept[:, 2:5] = False
    return None if kind == "none" else (kept.flip(1) if kind == "left" else kept).long()


def positions_of(lengths, firsts):
    return [first + torch.arange(n)[None] for n, first in zip(lengths, firsts, strict=True)]


def each_alone(model, tokens, positions, **inputs):
    parts = tokens.split([part.shape[-1] for part in positions], dim=1)
    pairs = zip(parts, positions, strict=True)
    return torch.cat([model(part, position_ids=ids, **inputs)[0] for part, ids in pairs], dim=1)


@contextlib.contextmanager
def kernel_calls(allows_full_masks=False, allows_none=False):
    """Counts the calls of each function of tileattn. Fails if there is none, or a seq² mask."""
    calls = collections.Counter()

    def counting(name):
        def call(*arguments, **options):
            calls[name] += 1
            return getattr(tileattn, name)(*arguments, **options)

        return call

    def refuse(*_, **__):
        raise AssertionError("a full mask was built")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("attention", "attention_varlen"):
            patch.setattr(adapter, name, counting(name))
        if not allows_full_masks:
            patch.setattr(transformers.masking_utils, "sdpa_mask", refuse)
        yield calls
    assert calls or allows_none


def relative_error(result, expected):
    result, expected = result.detach().cpu().double(), expected.detach().cpu().double()
    return ((result - expected).norm() / expected.norm()).item()

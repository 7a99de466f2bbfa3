"""The mask's stand-in, the keywords of attention, and loading."""

import operator
import warnings

import pytest
from models import (
    adapter,
    kernel_calls,
    random_model,
    random_tokens,
    relative_error,
    torch,
    transformers,
    with_tileattn,
)

import tileattn

masking = transformers.masking_utils
attend = transformers.AttentionInterface()["tileattn"]
describe = transformers.AttentionMaskInterface()["tileattn"]
sdpa = torch.nn.functional.scaled_dot_product_attention

SEQ = 12
ROUNDING = 1e-5  # of float32
CAUSAL = torch.ones(SEQ, SEQ, dtype=torch.bool).tril()
OFFSETS = torch.tensor([0, 5, SEQ, 2 * SEQ], dtype=torch.int32)
DOCUMENTS = torch.tensor([[0] * 5 + [1] * 7, [2] * SEQ])
TOGETHER = DOCUMENTS[:, None, :, None] == DOCUMENTS[:, None, None, :]


@pytest.fixture
def qkv():
    torch.manual_seed(0)
    return torch.randn(3, 2, 2, SEQ, 16).unbind()


def attended(qkv, mask, module=None, **keywords):
    return attend(module, *qkv, mask, **keywords)[0].transpose(1, 2)


USES = {
    "equal": lambda mask: mask == 0,
    "unequal": lambda mask: mask != 0,
    "less": lambda mask: mask < -1,
    "reflected": lambda mask: 1.0 - mask,
    "product": lambda mask: mask * 2,
    "quotient": lambda mask: mask / 2,
    "negation": operator.neg,
    "magnitude": abs,
    "with itself": lambda mask: mask + mask,
    "on the right": lambda mask: torch.ones(SEQ) + mask,
    "slice": lambda mask: mask[:, 0, 1:],
    "method": lambda mask: mask.to(torch.float64).exp(),
    "function": lambda mask: torch.cat([mask, mask], dim=-1),
    "iteration": lambda mask: torch.stack(list(mask)),
    "sizes": lambda mask: torch.tensor([len(mask), mask.dim(), mask.size(2), *mask.size()]),
    "dtype": lambda mask: torch.zeros(1, dtype=mask.dtype, device=mask.device),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("overlay", [False, True])
def test_the_stand_in_acts_as_the_mask_of_eager_attention(use, overlay):
    arguments = {
        "attention_mask": torch.arange(SEQ) < torch.tensor([[SEQ], [7]]),
        "dtype": torch.bfloat16,
    }
    if overlay:
        arguments["mask_function"] = lambda b, h, q, k: (q + k) % 3 == 0
    result, expected = (
        USES[use](x(2, SEQ, SEQ, **arguments)) for x in (describe, masking.eager_mask)
    )
    torch.testing.assert_close(result, expected, rtol=0, atol=0)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_in_place_is_obeyed(mode, qkv):
    with mode():
        mask = describe(2, SEQ, SEQ)
        mask[..., -1] = 0
        result = attended(qkv, mask)
    assert relative_error(result, sdpa(*qkv, CAUSAL | (torch.arange(SEQ) == SEQ - 1))) < ROUNDING


def test_moving_the_stand_in_builds_nothing(qkv):
    mask = describe(2, SEQ, SEQ)
    with kernel_calls():
        assert mask.to("meta") is mask.to("meta", non_blocking=True)
        attended(qkv, mask.to("cpu"))
    assert (mask.to("meta") + 1).is_meta


SCATTERED = torch.tensor([[0, 0, 1, 1] * 3] * 2)
LOOKALIKES = {
    "scattered documents": masking.packed_sequence_mask_function(SCATTERED),
    "two tables": lambda b, h, q, k: DOCUMENTS[b, q] == (DOCUMENTS * 2)[b, k],
    "other positions": lambda b, h, q, k: (
        (SCATTERED[b, k] <= SCATTERED[b, q]) & (DOCUMENTS[b, q] == DOCUMENTS[b, k])
    ),
    "an unequal pair": lambda b, h, q, k: DOCUMENTS[b, q] != DOCUMENTS[b, k],
    "a signed distance": lambda b, h, q, k: q - k <= 3,
    "a union": masking.or_masks(masking.causal_mask_function, lambda b, h, q, k: k < 4),
    "chunks both ways": masking.chunked_overlay(5, torch.tensor([0, 2])),
    "chunks and a window": masking.and_masks(
        masking.chunked_causal_mask_function(5, torch.tensor([0, 2])),
        masking.sliding_window_overlay(3),
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_function_that_resembles_a_known_one_is_obeyed(name, qkv):
    function = masking.and_masks(LOOKALIKES[name])
    arguments = {"mask_function": function, "allow_is_causal_skip": False}
    expected = sdpa(*qkv, masking.sdpa_mask(2, SEQ, SEQ, **arguments))
    with kernel_calls():
        result = attended(qkv, describe(2, SEQ, SEQ, **arguments))
    assert relative_error(result, expected) < ROUNDING


@pytest.mark.parametrize(
    "function",
    [
        lambda b, h, q, k: torch.atan2(q.float(), k.float()) > 0.5,
        masking.or_masks(*(lambda b, h, q, k, n=n: q - k == 2 * n for n in range(300))),
    ],
    ids=["unsupported", "huge"],
)
def test_a_function_that_no_kernel_can_hold_becomes_a_tensor(function, qkv):
    arguments = {"mask_function": function, "allow_is_causal_skip": False}
    expected = sdpa(*qkv, masking.sdpa_mask(2, SEQ, SEQ, **arguments))
    assert relative_error(attended(qkv, describe(2, SEQ, SEQ, **arguments)), expected) < ROUNDING


def test_an_overlay_keeps_the_tensors_that_it_was_described_with(qkv):
    is_global = torch.arange(SEQ) % 5 == 0
    expected = sdpa(*qkv, CAUSAL | is_global)
    mask = describe(2, SEQ, SEQ, mask_function=lambda b, h, q, k: (k <= q) | is_global[k])
    is_global.zero_()
    assert relative_error(attended(qkv, mask), expected) < ROUNDING


@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize("is_packed", [False, True])
def test_each_query_has_its_own_sink(is_packed, with_bias, qkv):
    sinks, bias = torch.randn(2, 2, SEQ, 1), torch.randn(2, 2, SEQ, SEQ) * with_bias
    q, k, v, sinks = leaves = [x.requires_grad_() for x in (*qkv, sinks)]
    keywords = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS} if is_packed else {}
    keywords |= {"sinks": sinks, "position_bias": bias if with_bias else None}
    result = attended(qkv, describe(2, SEQ, SEQ), **keywords)
    scores = (q @ k.mT / 4 + bias).masked_fill(~(CAUSAL & (TOGETHER | (not is_packed))), -torch.inf)
    expected = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1] @ v
    assert relative_error(result, expected) < ROUNDING
    gradients = (torch.autograd.grad(x.square().sum(), leaves) for x in (result, expected))
    assert all(relative_error(*pair) < ROUNDING for pair in zip(*gradients, strict=True))


@pytest.mark.parametrize("kind", ["described", "boolean", "additive"])
@pytest.mark.parametrize("is_packed", [False, True])
def test_indices_choose_among_the_keys_that_the_mask_leaves(kind, is_packed, qkv):
    indices = torch.randint(-2, SEQ + 2, (2, SEQ, 5), dtype=torch.int32)
    indices[..., 0] = torch.arange(SEQ)
    chosen = (indices[..., None] == torch.arange(SEQ)).any(2)[:, None]
    masks = {
        "described": describe(2, SEQ, SEQ),
        "boolean": CAUSAL,
        "additive": CAUSAL.float().log(),
    }
    keywords = {"cu_seq_lens_q": OFFSETS, "cu_seq_lens_k": OFFSETS} if is_packed else {}
    expected = sdpa(*qkv, CAUSAL & chosen & (TOGETHER | (not is_packed)))
    result = attended(qkv, masks[kind], indices=indices, **keywords)
    assert relative_error(result, expected) < ROUNDING


@pytest.mark.parametrize("trains", [False, True])
def test_indices_need_a_mask_only_for_training(trains, qkv, monkeypatch):
    given = set()

    def attention(*inputs, **options):
        given.update(name for name, value in options.items() if value is not None)
        return tileattn.attention(*inputs, **options)

    monkeypatch.setattr(adapter, "attention", attention)
    indices = torch.randint(SEQ, (2, SEQ, 5))
    result = attended([x.requires_grad_(trains) for x in qkv], None, indices=indices)
    chosen = (indices[..., None] == torch.arange(SEQ)).any(2)[:, None]
    assert relative_error(result, sdpa(*qkv, chosen)) < ROUNDING
    assert given & {"mask", "key_indices"} == {"mask" if trains else "key_indices"}


def eager_attention_forward(module, query, key, value, mask, scaling, temperature=None, **kwargs):
    """Beside its layer, as in a model's file."""


class TemperedAttention(torch.nn.Module):
    pass


@pytest.mark.parametrize("name", ["temperature", "block_indices"])
def test_a_keyword_that_eager_attention_would_obey_is_refused(name, qkv):
    with pytest.raises(ValueError, match=f"TemperedAttention attends with '{name}'"):
        attended(qkv, None, TemperedAttention(), **{name: 2.0})


def test_other_keywords_change_nothing(qkv):
    """Nor is a layer causal, or in training, unless it says so."""
    keywords = {"temperature": None, "use_cache": True, "dropout": 0.5}
    result = attended(qkv, None, TemperedAttention().eval(), **keywords)
    assert relative_error(result, sdpa(*qkv)) < ROUNDING


def test_sam_loads_and_says_what_it_keeps():
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_dim": 32}
    vision = sizes | {"image_size": 64, "output_channels": 32, "num_pos_feats": 16}
    outputs = []
    for implementation in ("eager", "tileattn"):
        config = transformers.SamConfig(
            vision_config=vision | {"initializer_range": 0.1},
            prompt_encoder_config={"hidden_size": 32, "image_size": 64},
            mask_decoder_config=sizes,
        )
        torch.manual_seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model = transformers.AutoModel.from_config(config, attn_implementation=implementation)
        with kernel_calls(allows_none=implementation == "eager"):
            outputs.append(model.eval()(torch.rand(1, 3, 64, 64)).pred_masks)
    assert any("keeps its own attention in SamVisionAttention" in str(x.message) for x in caught)
    assert relative_error(*outputs) < 1e-4


def test_batch_invariance_follows_register_alone(monkeypatch):
    asked = []

    def spy(*arguments, **options):
        asked.append(options["batch_invariant"])
        return tileattn.attention(*arguments, **options)

    monkeypatch.setattr(adapter, "attention", spy)
    monkeypatch.setattr("tileattn.transformers._invariance.is_on", False)
    model, tokens = with_tileattn(random_model("llama", num_hidden_layers=1)), random_tokens(2, 5)
    model(tokens)
    tileattn.transformers.register(batch_invariant=True)
    tileattn.transformers.register()
    model.generate(tokens, max_new_tokens=2)
    tileattn.transformers.register(batch_invariant=False)
    model(tokens)
    assert asked == [False, True, True, False]
    with pytest.raises(TypeError, match=r"register\(batch_invariant"):
        model(tokens, batch_invariant=True)
    with pytest.raises(TypeError, match="batch_invariant"):
        tileattn.transformers.register(batch_invariant="yes")

"""With batch_invariant, each way of running a model has the attention bits of training."""

from itertools import product

import pytest
from models import random_model, random_tokens, torch, transformers, with_tileattn

PADDING = 37
NEW_TOKENS = 6


class Gather(torch.nn.Module):
    """Stands in for a projection, whose bits would depend on the batch."""

    def __init__(self, linear):
        super().__init__()
        self.weight = linear.weight
        self.register_buffer("picks", torch.randint(linear.in_features, (linear.out_features,)))

    def forward(self, x):
        return x[..., self.picks].contiguous()


class Probe:
    """A model of one layer, and what its attention returns."""

    def __init__(self, name):
        self.model = with_tileattn(random_model(name, num_hidden_layers=1)).eval()
        self.outputs = []
        layer = self.model.model.layers[0].self_attn
        for projection in "q_proj", "k_proj", "v_proj":
            setattr(layer, projection, Gather(getattr(layer, projection)))
        layer.o_proj.register_forward_pre_hook(lambda _, x: self.outputs.append(x[0].detach()))

    def taken(self):
        outputs = torch.cat(self.outputs, dim=1)
        self.outputs.clear()
        return outputs

    def assert_as_in_training(self, outputs, tokens):
        self.model.set_attn_implementation("tileattn")
        self.model(tokens[None], use_cache=False)
        assert torch.equal(outputs, self.taken()[0])


@pytest.fixture(autouse=True)
def _invariant(monkeypatch):
    monkeypatch.setattr("tileattn.transformers._invariance.is_on", True)


@pytest.mark.parametrize(
    ("name", "cache", "is_compiled"),
    [
        *product(["llama", "mistral", "gpt_oss"], ["dynamic", "static"], [False]),
        # Compiling takes seconds. Mistral has a window, which its caches treat differently.
        ("llama", "static", True),
        ("mistral", "static", True),
        ("mistral", "dynamic", True),
    ],
)
def test_generating_from_a_padded_batch(name, cache, is_compiled):
    probe, tokens = Probe(name), random_tokens(2, PADDING + 125)  # it will cross a block
    kept = torch.ones_like(tokens)
    kept[1, :PADDING] = 0
    if is_compiled:
        torch.compiler.reset()
        probe.model.forward = torch.compile(probe.model.forward, backend="eager")
    tokens = probe.model.generate(
        tokens, attention_mask=kept, max_new_tokens=NEW_TOKENS, cache_implementation=cache
    )
    vars(probe.model).pop("forward", None)
    outputs = probe.taken()
    probe.assert_as_in_training(outputs[0], tokens[0, :-1])
    probe.assert_as_in_training(outputs[1, PADDING:], tokens[1, PADDING:-1])


@pytest.mark.parametrize("has_mask", [False, True])
def test_packing_in_a_compiled_model(has_mask):
    probe, tokens = Probe("llama"), random_tokens(1, 200)
    inputs = {"position_ids": torch.cat([torch.arange(45), torch.arange(155)])[None]}
    inputs |= {"attention_mask": torch.ones_like(tokens) if has_mask else None, "use_cache": False}
    torch.compiler.reset()
    torch.compile(probe.model, backend="eager", fullgraph=not has_mask)(tokens, **inputs)
    probe.assert_as_in_training(probe.taken()[0, 45:], tokens[0, 45:])
    if has_mask:
        torch.compiler.reset()
        with pytest.raises(RuntimeError, match="batch_invariance"):
            torch.compile(probe.model, backend="eager", fullgraph=True)(tokens, **inputs)


def test_a_decode_step_needs_no_graph_break():
    probe, tokens = Probe("mistral"), random_tokens(2, 30)
    cache = probe.model(tokens[:, :-1]).past_key_values
    torch.compiler.reset()
    step = torch.compile(probe.model, backend="eager", fullgraph=True)
    inputs = {"attention_mask": torch.ones_like(tokens), "position_ids": torch.full((2, 1), 29)}
    step(tokens[:, -1:], past_key_values=cache, **inputs)
    probe.assert_as_in_training(probe.taken()[1], tokens[1])


@pytest.mark.parametrize("padding", [0, 2042])
def test_a_sliding_cache_far_into_a_sequence_or_still_in_its_padding(padding):
    probe, tokens = Probe("mistral"), random_tokens(1, 2045)
    kept = (torch.arange(2045) >= padding).long()[None]
    tokens = probe.model.generate(tokens, attention_mask=kept, max_new_tokens=20)
    probe.assert_as_in_training(probe.taken()[0, padding:], tokens[0, padding:-1])


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2", "gpt_oss"])
def test_continuous_batching(name):
    if "paged|sdpa" not in transformers.AttentionInterface():
        pytest.skip("this version of transformers batches only with its own implementations")
    probe, prompt = Probe(name), random_tokens(1, 125)[0].tolist()
    settings = transformers.GenerationConfig(max_new_tokens=20, do_sample=False, eos_token_id=-1)
    limits = transformers.ContinuousBatchingConfig(num_blocks=32, block_size=8, max_batch_tokens=48)
    (result,) = probe.model.generate_batch(
        [prompt], settings, continuous_batching_config=limits, progress_bar=False
    ).values()
    tokens = torch.tensor(prompt + result.generated_tokens[:-1])
    probe.assert_as_in_training(probe.taken()[0, : len(tokens)], tokens)

"""A model with tileattn compiles to one graph, in which no seq² mask is built."""

import pytest
from models import (
    padding_mask,
    random_model,
    random_tokens,
    relative_error,
    torch,
    with_tileattn,
)

SEQ = 40


@pytest.fixture
def graphs():
    torch.compiler.reset()
    return []


def compiled(function, graphs):
    def record(module, inputs):
        graphs.append(module.graph)
        return torch._dynamo.lookup_backend("aot_eager")(module, inputs)

    return torch.compile(function, fullgraph=True, backend=record)


def assert_runs_tileattn(graph):
    assert any("tileattn.attention" in str(node.target) for node in graph.nodes)
    values = [node.meta.get("example_value") for node in graph.nodes]
    assert not any(torch.is_tensor(x) and str(x.shape).count(str(SEQ)) > 1 for x in values)


@pytest.mark.parametrize(
    ("name", "inputs"),
    [
        ("gemma2", {"attention_mask": padding_mask("left", [SEQ, 23], SEQ)}),
        ("mistral", {"position_ids": (torch.arange(SEQ) % 25)[None]}),
    ],
    ids=["padded", "packed"],
)
def test_a_training_step(name, inputs, graphs):
    def step(model, forward):
        logits = forward(random_tokens(2, SEQ), use_cache=False, **inputs).logits[:, -23:]
        return logits, *torch.autograd.grad(logits.square().sum(), model.model.embed_tokens.weight)

    eager = random_model(name)
    model = with_tileattn(eager)
    for result, expected in zip(
        step(model, compiled(model, graphs)), step(eager, eager), strict=True
    ):
        assert relative_error(result, expected) < 2e-5
    (graph,) = graphs
    assert_runs_tileattn(graph)


@pytest.mark.parametrize("padding", ["right", "left"], ids=["unpadded", "padded"])
def test_the_steps_of_a_static_cache_share_one_graph(padding, graphs):
    eager = random_model("llama").eval()
    model = with_tileattn(eager)
    plain, stepping = model.forward, compiled(model.forward, graphs)
    model.forward = lambda **inputs: (plain if inputs["input_ids"].shape[1] > 1 else stepping)(
        **inputs
    )
    model.forward.__wrapped__ = plain
    kept = padding_mask(padding, [10, 6 if padding == "left" else 10], 10)
    options = {"attention_mask": kept, "max_new_tokens": 8, "cache_implementation": "static"}
    tokens = model.generate(random_tokens(2, 10), **options)
    assert torch.equal(tokens, eager.generate(random_tokens(2, 10), **options))
    (graph,) = graphs
    assert_runs_tileattn(graph)

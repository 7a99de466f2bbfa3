"""The forward and the backward of a compiled graph share one dropout mask.

With the identity for V and for dO, the output shows the forward's mask and dV the backward's.
"""

import functools
import io

import pytest

import tileattn

torch = pytest.importorskip("torch")

from functorch.compile import aot_function, min_cut_rematerialization_partition, nop  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from tileattn.torch import route_sdpa  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


def attend(q, k, v):
    return tileattn.attention(q.sin(), k, v, dropout=0.5)


def attend_twice(q, k, v):
    return attend(q, k, v) + attend(q, k, v)


class Model(torch.nn.Module):
    def forward(self, q, k, v):
        return attend_twice(q, k, v)


@pytest.fixture
def inputs(place):
    q, k = torch.randn(2, 1, 64, 2, 64, dtype=torch.bfloat16, device=place.device) / 4
    return q, k, torch.eye(64).to(q)[None, :, None].repeat(1, 1, 2, 1).requires_grad_()


def shared_mask(function, inputs):
    """True where both directions dropped."""
    v = inputs[2]
    v.grad = None
    out = function(*inputs)
    dropped = out == 0
    out.backward(v.detach())
    assert torch.equal(v.grad.transpose(1, 3) == 0, dropped)
    return dropped


def assert_drops_a_quarter(function, inputs):
    assert 0.2 < shared_mask(function, inputs).float().mean() < 0.3  # two masks of a half each


def memory_budget(budget):
    return torch._functorch.config.patch(activation_memory_budget=budget)


def exported(inputs, strict=False):
    return torch.export.export(Model(), inputs, strict=strict)


def reloaded(inputs):
    file = io.BytesIO()
    torch.export.save(exported(inputs).run_decompositions(), file)
    return torch.export.load(file)


RECORDERS = {
    "dynamo": lambda _: attend_twice,
    "checkpoint": lambda _: lambda *args: checkpoint(attend_twice, *args, use_reentrant=False),
    "allow_in_graph": lambda _: torch.compiler.allow_in_graph(lambda *args: attend_twice(*args)),
    "export": lambda inputs: exported(inputs).module(),
    "strict export": lambda inputs: exported(inputs, strict=True).module(),
    "saved program": lambda inputs: reloaded(inputs).module(),
}


@pytest.mark.parametrize("budget", [0.99, 0])
@pytest.mark.parametrize("recorder", RECORDERS)
def test_under_a_memory_budget(recorder, budget, inputs):
    function = RECORDERS[recorder](inputs)
    compiled = torch.compile(lambda *args: function(*args), backend="aot_eager", fullgraph=True)
    with memory_budget(budget):
        assert_drops_a_quarter(compiled, inputs)


@pytest.mark.parametrize("budget", [0.99, 0])
def test_aot_function(budget, inputs):
    compiled = aot_function(attend_twice, nop, partition_fn=min_cut_rematerialization_partition)
    with memory_budget(budget):
        assert_drops_a_quarter(compiled, inputs)


@pytest.mark.parametrize("budget", [0.5, 0])
def test_attention_without_gradients_that_the_backward_recomputes(budget, inputs):
    q, k, v = inputs
    factor = torch.ones_like(v, requires_grad=True)
    compiled = torch.compile(lambda *args: attend(*args) * factor, backend="aot_eager")
    with memory_budget(budget):
        out = compiled(q, k, v.detach())
        out.sum().backward()
    assert torch.equal(factor.grad, out)


def test_inductor_alone_and_inside_a_checkpoint(inputs):
    """A reentrant checkpoint runs one graph without gradients, and another with them."""

    def layer(q, k, v):
        noise = torch.rand((), device=q.device)  # Inductor may move this draw past the others
        return attend_twice(q, k, v) * (1 + noise)

    compiled = torch.compile(layer, fullgraph=True)
    with memory_budget(0):
        assert_drops_a_quarter(compiled, inputs)
        for reentrant in (True, False):
            saving = functools.partial(checkpoint, compiled, use_reentrant=reentrant)
            assert_drops_a_quarter(saving, inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cuda"], indirect=True)
def test_a_routed_layer_under_inductor_inside_a_checkpoint(inputs):
    def layer(*tensors):
        q, k, v = (tensor.transpose(1, 2) for tensor in tensors)
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, dropout_p=0.25)
        return out.transpose(1, 2)

    saving = functools.partial(checkpoint, torch.compile(layer), use_reentrant=True)
    assert_drops_a_quarter(route_sdpa()(saving), inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cuda"], indirect=True)
@pytest.mark.parametrize("budget", [1, 0.99, 0])
def test_each_replay_of_a_cuda_graph_draws_a_mask_that_follows_the_seed(budget, inputs):
    compiled = torch.compile(attend_twice, mode="reduce-overhead", fullgraph=True)

    def step(seed=None):
        if seed is not None:
            torch.manual_seed(seed)
        torch.compiler.cudagraph_mark_step_begin()
        return shared_mask(compiled, inputs)

    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    with memory_budget(budget):
        for _ in range(3):  # a warm-up and the recording
            step()
        first, second, repeated = step(seed=1), step(), step(seed=1)
    assert not torch.equal(first, second)
    assert torch.equal(first, repeated)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips

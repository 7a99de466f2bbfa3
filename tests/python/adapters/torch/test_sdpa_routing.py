"""tileattn.torch.route_sdpa."""

import contextlib
import copy
import os
import random
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

torch = pytest.importorskip("torch")

import torch.nn.functional as F  # noqa: E402
from torch.autograd import forward_ad  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.attention.bias import causal_lower_right  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as imported_earlier  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

import tileattn  # noqa: E402
from tileattn._ops.torch import operators  # noqa: E402
from tileattn.torch import _routing as routing  # noqa: E402
from tileattn.torch import _scope as scope  # noqa: E402
from tileattn.torch import _sdpa_checks as sdpa_checks  # noqa: E402
from tileattn.torch import _sdpa_cost as sdpa_cost  # noqa: E402
from tileattn.torch import route_sdpa  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "error:tileattn leaves", "ignore:.*nested tensors is in prototype"
)


@pytest.fixture(autouse=True)
def fresh_state():
    torch.manual_seed(0)
    routing._WARNED.clear()


@pytest.fixture
def x():
    return torch.randn(2, 2, 6, 8, requires_grad=True)


def attend(x, **options):
    return F.scaled_dot_product_attention(x, x, x, **options)


def assert_close(out, expected, limit=2e-5):
    torch.testing.assert_close(out.double(), expected.double(), atol=limit, rtol=limit)


def exact(function, *tensors, **options):
    with sdpa_kernel(SDPBackend.MATH):
        return function(*(t.double() for t in tensors), **options)


def on_another_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def test_every_way_to_call(x, launches):
    with route_sdpa():
        outs = [
            attend(x, is_causal=True),
            imported_earlier(x, x, x, None, 0.0, True),
            imported_earlier(query=x, key=x, value=x, attn_mask=causal_lower_right(6, 6)),
        ]
    assert len(launches) == 3
    for out in outs:
        assert_close(out, exact(attend, x, is_causal=True))


def test_the_operator_and_torchscript(x, launches):
    calls = [lambda x: torch.ops.aten.scaled_dot_product_attention(x, x, x)]
    if hasattr(torch.jit, "trace"):
        calls.append(torch.jit.trace(attend, x.detach()))
    with route_sdpa():
        outs = [call(x) for call in calls]
    assert len(launches) == len(calls)
    for out in outs:
        assert_close(out, exact(attend, x))


def test_a_causal_bias_is_not_written_out(x, launches):
    def attend_from_the_end(x):
        return imported_earlier(x[:, :, 4:], x, x, causal_lower_right(2, 6))

    with route_sdpa():
        out = attend_from_the_end(x)
        expected = on_another_thread(lambda: exact(attend_from_the_end, x))
    assert [(call["q_offset"], call["mask"]) for call in launches] == [(4, None)]
    assert_close(out, expected)


def test_other_calls_run_no_python(x):
    frames = []
    with route_sdpa():
        sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame))
        F.linear(x.clone().view(x.shape) + x, x[0, 0])
        sys.setprofile(None)
    assert not frames


def test_autocast(x, launches):
    with route_sdpa(), torch.autocast("cpu", torch.bfloat16):
        outs = [attend(x), attend(x.half())]
    assert len(launches) == 2
    for out in outs:
        assert out.dtype == torch.bfloat16
        assert_close(out, exact(attend, x), 3e-2)


def test_nests_decorates_and_restores(x, launches):
    @route_sdpa()
    def fail():
        attend(x)
        raise KeyError

    with route_sdpa():
        with pytest.raises(KeyError):
            fail()
        attend(x)
    with pytest.raises(KeyError):
        fail()
    attend(x)
    assert len(launches) == 3


def test_belongs_to_its_thread(x, launches):
    with route_sdpa():
        on_another_thread(lambda: attend(x))
        assert not launches
        on_another_thread(route_sdpa()(lambda: attend(x)))
        attend(x)
    assert len(launches) == 2


def steps_in_a_block(x, count=3):
    with route_sdpa():
        for _ in range(count):
            yield attend(x.detach())


def assert_no_block_is_left(x, launches):
    launches.clear()
    attend(x)
    assert not launches
    assert not scope.is_routed()
    assert torch.backends.mha.get_fastpath_enabled() is True  # one of the patches


@pytest.mark.parametrize("seed", range(20))
def test_generators_may_leave_their_blocks_in_any_order_and_mode(seed, x, launches):
    draw = random.Random(seed)
    counts = [draw.randint(1, 4) for _ in range(3)]
    running = [steps_in_a_block(x, count) for count in counts]
    while running:
        steps = draw.choice(running)
        with draw.choice([torch.inference_mode, contextlib.nullcontext])():
            if next(steps, None) is None:
                running.remove(steps)
    assert len(launches) == sum(counts)
    assert_no_block_is_left(x, launches)


def test_a_generator_may_end_on_another_thread(x, launches):
    steps = steps_in_a_block(x)
    next(steps)
    on_another_thread(steps.close)
    assert_no_block_is_left(x, launches)


@pytest.mark.parametrize("training", [False, True])
def test_transformer_encoder(training, launches):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 2).train(training)
    tokens, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[5], [3]])
    expected = exact(copy.deepcopy(model).double(), tokens, src_key_padding_mask=padding)
    with route_sdpa(), torch.set_grad_enabled(training):
        out = model(tokens, src_key_padding_mask=padding)
    assert len(launches) == 2
    assert_close(out, expected)


def test_multihead_attention(launches):
    model = torch.nn.MultiheadAttention(16, 2, batch_first=True).eval()
    tokens = [torch.randn(2, 5, 16)] * 3
    expected, expected_weights = exact(copy.deepcopy(model).double(), *tokens)
    with route_sdpa(), torch.inference_mode():
        assert_close(model(*tokens, need_weights=False)[0], expected)
        with pytest.warns(UserWarning, match="need_weights=False"):
            out, weights = model(*tokens)
    assert len(launches) == 1
    assert_close(out, expected)
    assert_close(weights, expected_weights)


def test_the_fused_paths_are_off_in_the_block_alone():
    with route_sdpa():
        assert not torch.backends.mha.get_fastpath_enabled()
        assert on_another_thread(lambda: bool(torch.backends.mha.get_fastpath_enabled()))
    assert torch.backends.mha.get_fastpath_enabled()


class Tagged(torch.Tensor):
    pass


def attend_nested(x):
    nested = torch.nested.nested_tensor([x[0], x[1, :, :3]])
    return attend(nested).to_padded_tensor(0)


def tangent_of_attention(x):
    # PyTorch's fused kernels have no forward mode either.
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(x[0], x[1]))).tangent


def while_jit_traces(x):
    outs = []
    torch.jit.trace(lambda x: outs.append(attend(x)) or outs[0], x, check_trace=False)
    return outs[0]


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: attend(x.double()), "float64"),
        (lambda x: attend(x.as_subclass(Tagged)), "Tagged"),
        (attend_nested, "nested"),
        (torch.vmap(attend), "torch.func"),
        (torch.func.grad(lambda x: attend(x).sum()), "torch.func"),
        (tangent_of_attention, "tangent"),
        pytest.param(
            while_jit_traces,
            "jit.trace",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="it was removed"),
        ),
    ],
)
def test_the_rest_goes_to_pytorch_with_one_warning(function, cause, x, launches):
    x = x.detach()
    with warnings.catch_warnings(record=True) as caught, route_sdpa(), route_sdpa():
        warnings.filterwarnings("always", "tileattn")
        outs = [function(x), function(x)]
    (message,) = [str(w.message) for w in caught if str(w.message).startswith("tileattn")]
    assert cause in message
    assert not launches
    assert all(torch.equal(out, function(x)) for out in outs)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: imported_earlier(x, x.half(), x),
        lambda x: imported_earlier(x, x[..., :4], x),
        lambda x: imported_earlier(x, *[x[:, [0, 1, 0]]] * 2),
        lambda x: imported_earlier(x[:, [0, 1, 0]], x, x, enable_gqa=True),
        lambda x: imported_earlier(x[:, [0, 1, 0, 1]], x, x),
        lambda x: imported_earlier(x[[0, 1, 0]], x, x),
        lambda x: attend(x[0, 0, 0]),
        lambda x: attend(x[0, 0], enable_gqa=True),
        lambda x: attend(x, attn_mask=torch.ones(6, 7)),
        lambda x: attend(x, attn_mask=torch.ones(6)),
        lambda x: attend(x, attn_mask=torch.ones(6, 6).half()),
        lambda x: attend(x, attn_mask=causal_lower_right(6, 6), is_causal=True),
        lambda x: attend(x[0], attn_mask=torch.ones(6, 6), is_causal=True),
        lambda x: attend(x, dropout_p=1.5),
        lambda x: attend(x, is_causal=1),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_bad_input_raises_as_in_pytorch(call, dtype, x):
    x = x.to(dtype)
    with pytest.raises((RuntimeError, IndexError, TypeError, ValueError)) as theirs:
        call(x)
    with route_sdpa(), pytest.raises(theirs.type, match=re.escape(str(theirs.value))):
        call(x)


def compiled_with_record(function):
    """Also returns a list that says, for each run, whether its graph held tileattn's operator."""
    torch.compiler.reset()
    runs = []

    def backend(graph, _):
        is_ours = "tileattn.attention" in graph.code
        return lambda *inputs: runs.append(is_ours) or graph(*inputs)

    return torch.compile(function, backend=backend, fullgraph=True), runs


@pytest.mark.parametrize("order", [[False, True, False], [True, False, True]])
@pytest.mark.parametrize("training", [False, True])
def test_a_compiled_model_follows_the_block(training, order):
    model = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True).train(training)
    tokens = torch.randn(2, 5, 16)
    compiled, runs = compiled_with_record(model)
    with torch.set_grad_enabled(training):
        outs = [(route_sdpa()(compiled) if routed else compiled)(tokens) for routed in order]
    assert runs == order
    for out in outs:
        assert_close(out, exact(copy.deepcopy(model).double(), tokens))


def test_a_compiled_call_that_goes_to_pytorch(x):
    compiled, runs = compiled_with_record(attend)
    model = torch.nn.MultiheadAttention(8, 2)
    with route_sdpa():
        with pytest.warns(UserWarning, match="float64"):
            assert_close(compiled(x.double()), exact(attend, x))
        with pytest.warns(UserWarning, match="need_weights=False"):
            torch.compile(model, backend="eager", fullgraph=True)(x[0], x[0], x[0])
    assert runs == [False]


def test_higher_order_operators(x):
    def choose(x):
        return torch.cond(x.sum() > 0, attend, lambda x: attend(-x), (x,))

    torch.compiler.reset()
    x = x.detach()
    with route_sdpa():
        outs = [choose(x), torch.compile(choose, backend="aot_eager", fullgraph=True)(x)]
    for out in outs:
        assert_close(out, exact(attend, x if x.sum() > 0 else -x))


WITH_CACHES = """
import sys, torch, tileattn.torch
from torch._dynamo.utils import counters
from torch.nn.functional import scaled_dot_product_attention as sdpa

x = torch.randn(1, 6, 2, 8).transpose(1, 2)
compiled = torch.compile(lambda x: sdpa(x, x, x), fullgraph=True)
for word in sys.argv[1:]:
    call = tileattn.torch.route_sdpa()(compiled) if word == "routed" else compiled
    call(x)
    with torch.profiler.profile() as profile:
        call(x)
    assert any("tileattn" in event.name for event in profile.events()) == (word == "routed")
print("hits", counters["inductor"]["fxgraph_cache_hit"])
"""


@pytest.mark.parametrize("order", [("routed", "plain"), ("plain", "routed")], ids="-".join)
def test_the_caches_on_disk_tell_routed_graphs_from_others(order, tmp_path):
    def run(*words):
        command = [sys.executable, "-c", WITH_CACHES, *words]
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
        result = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    assert "hits 0" in run(order[0])
    assert "hits 1" in run(*reversed(order))


def test_a_block_inside_a_compiled_function(x):
    compiled, runs = compiled_with_record(route_sdpa()(attend))
    assert_close(compiled(x), exact(attend, x))
    with pytest.warns(UserWarning, match="float64"):
        assert_close(compiled(x.double()), exact(attend, x))
    assert runs == [True, False]


def test_a_graph_break_inside_a_block(x):
    def twice(x):
        with route_sdpa():
            x = attend(x)
            torch._dynamo.graph_break()
            return attend(x)

    torch.compiler.reset()
    x = x.detach()
    assert torch.equal(torch.compile(twice, backend="eager")(x), twice(x))
    assert not torch.overrides.has_torch_function((x,))


def test_attributes_in_a_frame_that_the_compiler_gives_up(x):
    def attributes(x):
        with route_sdpa():
            torch._dynamo.graph_break()
            x = x.detach()
            return x.shape, x.dtype, x.device

    torch.compiler.reset()
    assert torch.compile(attributes, backend="eager")(x) == (x.shape, x.dtype, x.device)


@pytest.mark.parametrize("body", [attend, route_sdpa()(attend)], ids=["around", "inside"])
def test_a_compiled_checkpoint(body, x, monkeypatch):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: checkpoint(body, x, use_reentrant=False), backend="aot_eager", fullgraph=True
    )
    (expected,) = torch.autograd.grad(exact(attend, x).sum(), x)
    spy = mock.Mock(wraps=operators.forward_and_save)
    monkeypatch.setattr(operators, "forward_and_save", spy)
    (route_sdpa()(compiled) if body is attend else compiled)(x).sum().backward()
    assert_close(x.grad, expected)
    assert spy.call_count == 2


@pytest.mark.filterwarnings("ignore:While compiling, we found certain side effects")
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("where", ["around", "inside", "nowhere"])
def test_export(where, strict, x):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.MultiheadAttention(8, 2, batch_first=True).eval()

        def forward(self, x):
            with route_sdpa() if where == "inside" else contextlib.nullcontext():
                x = imported_earlier(x, x, x)[0]
                return self.layer(x, x, x, need_weights=False)[0]

    model = Model()
    with route_sdpa() if where == "around" else contextlib.nullcontext():
        program = torch.export.export(model, (x,), strict=strict)
    targets = [str(node.target) for node in program.graph.nodes]
    assert sum("tileattn.attention" in name for name in targets) == 2 * (where != "nowhere")
    assert_close(program.module()(x), model(x))


@pytest.fixture
def pretend(monkeypatch):
    """Gives every device a capability."""
    monkeypatch.setattr(sdpa_cost, "_HAS_TCGEN05", {})
    return lambda capability: monkeypatch.setattr(sdpa_checks, "capability", lambda _: capability)


def llama(batch, seq_q, seq_k, dim=128):
    shapes = (batch, 32, seq_q, dim), (batch, 8, seq_k, dim), (batch, 8, seq_k, dim)
    return [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]


@pytest.mark.parametrize(
    ("capability", "sizes", "options", "is_ours"),
    [
        ((10, 0), (1, 8192, 8192), {"is_causal": True}, False),
        ((10, 3), (1, 512, 8192), {}, False),
        ((10, 0), (64, 256, 256), {}, False),
        ((10, 0), (1, 256, 256), {}, True),  # too short
        ((10, 0), (1, 512, 8192), {"is_causal": True}, True),  # most keys are hidden
        ((10, 0), (256, 1, 32768), {}, True),  # decoding
        ((10, 0), (1, 8192, 8192, 256), {}, True),  # too wide for cuDNN
        ((9, 0), (1, 8192, 8192), {}, True),
        ((12, 0), (1, 8192, 8192), {}, True),
    ],
)
def test_what_pytorch_does_faster(capability, sizes, options, is_ours, pretend, launches):
    pretend(capability)
    tensors = llama(*sizes)
    with route_sdpa():
        imported_earlier(*tensors, enable_gqa=True, **options)
    assert len(launches) == is_ours
    tileattn.torch.scaled_dot_product_attention(*tensors, enable_gqa=True, **options)
    assert len(launches) == is_ours + 1


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_pytorch_does_faster_is_recomputed_by_it(reentrant, x, pretend, monkeypatch, launches):
    def gradient(function):
        torch.manual_seed(0)
        x.grad = None
        function(x, dropout_p=0.3).sum().backward()
        return x.grad

    def saving(x, **options):
        return checkpoint(lambda x: attend(x, **options), x, use_reentrant=reentrant)

    pretend((10, 0))
    monkeypatch.setattr(sdpa_cost, "_LEAST_FLOPS", 0)
    monkeypatch.setattr(sdpa_cost, "_LEAST_FLOPS_PER_BYTE", 0)
    assert torch.equal(gradient(route_sdpa()(saving)), gradient(attend))
    assert not launches


def test_what_pytorch_does_faster_when_compiled(pretend):
    pretend((10, 0))
    compiled, runs = compiled_with_record(lambda *qkv: imported_earlier(*qkv, enable_gqa=True))
    with route_sdpa():
        for seq in (64, 128, 8192, 96):
            compiled(*llama(1, seq, seq))
    assert runs == [True, True, False, True]


@pytest.mark.gpu
@pytest.mark.parametrize("reentrant", [False, True])
def test_on_a_gpu(reentrant, launches):
    x = (0.5 * torch.randn(2, 4, 136, 64, device="cuda")).requires_grad_()
    with route_sdpa():
        with pytest.warns(UserWarning, match="query is torch.float32"):
            attend(x)
        with torch.autocast("cuda", torch.bfloat16):
            out = checkpoint(attend, x, use_reentrant=reentrant)
    out.backward(torch.ones_like(out))  # on autograd's own thread
    assert len(launches) == 2
    expected = exact(attend, x)
    assert_close(out, expected, 3e-2)
    assert_close(x.grad, torch.autograd.grad(expected.sum(), x)[0], 5e-2)

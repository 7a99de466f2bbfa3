"""tileattn.torch.route_sdpa."""

import copy
import re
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

from tileattn._ops.torch import operators  # noqa: E402
from tileattn.torch import _routing as routing  # noqa: E402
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
    assert not torch.overrides.has_torch_function((x,))


def test_belongs_to_its_thread(x, launches):
    with route_sdpa():
        on_another_thread(lambda: attend(x))
        assert not launches
        on_another_thread(route_sdpa()(lambda: attend(x)))
        attend(x)
    assert len(launches) == 2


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


class Tagged(torch.Tensor):
    pass


def attend_nested(x):
    nested = torch.nested.nested_tensor([x[0], x[1, :, :3]])
    return attend(nested).to_padded_tensor(0)


def tangent_of_attention(x):
    # PyTorch's fused kernels have no forward mode either.
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        return forward_ad.unpack_dual(attend(forward_ad.make_dual(x[0], x[1]))).tangent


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
            lambda x: torch.jit.trace(attend, x, check_trace=False)(2 * x),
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
def test_bad_input_raises_as_in_pytorch(call, x):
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


def test_a_compiled_model_follows_the_block():
    model = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0, batch_first=True)
    tokens = torch.randn(2, 5, 16)
    compiled, runs = compiled_with_record(model)
    outs = [compiled(tokens), route_sdpa()(compiled)(tokens), compiled(tokens)]
    assert runs == [False, True, False]
    assert_close(outs[1], exact(copy.deepcopy(model).double(), tokens))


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


def test_export(x):
    class Model(torch.nn.Module):
        forward = staticmethod(attend)

    with route_sdpa():
        program = torch.export.export(Model(), (x,), strict=False)
    assert "tileattn.attention" in program.graph_module.code
    assert_close(program.module()(x), exact(attend, x))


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

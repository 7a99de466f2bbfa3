"""tileattn.torch.scaled_dot_product_attention, against PyTorch's math back end in float64."""

import random

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.nn.attention.bias import causal_lower_right, causal_upper_left  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

import tileattn  # noqa: E402
from tileattn import _core  # noqa: E402
from tileattn._arrays.torch_tensors import FRAMEWORK  # noqa: E402
from tileattn.torch import _sdpa_checks as sdpa_checks  # noqa: E402
from tileattn.torch import scaled_dot_product_attention as sdpa  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TOLERANCES = {torch.float32: 2e-5, torch.float16: 8e-3, torch.bfloat16: 4e-2}


@pytest.fixture(autouse=True)
def seeded_and_watched(launches):
    torch.manual_seed(0)


def leaves(*shapes, **kind):
    return [torch.randn(shape, requires_grad=True, **kind) for shape in shapes]


def exact(*tensors, **options):
    wide = [t.double() if t is not None and t.is_floating_point() else t for t in tensors]
    with sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*wide, **options)


def assert_same(out, expected, tensors):
    """The outputs, and the gradients of those `tensors` that have one."""
    wanted = [t for t in tensors if t is not None and t.requires_grad]
    d_out = torch.randn_like(out)
    ours = torch.autograd.grad(out, wanted, d_out)
    theirs = torch.autograd.grad(expected, wanted, d_out.double(), materialize_grads=True)
    for actual, truth in zip((out, *ours), (expected, *theirs), strict=True):
        size = max(1, truth.abs().max().item()) if truth.numel() else 1
        limit = TOLERANCES[out.dtype] * size
        torch.testing.assert_close(actual.double(), truth.double(), atol=limit, rtol=0)


def check(*tensors, function=sdpa, **options):
    out = function(*tensors, **options)
    assert out.dtype == tensors[0].dtype
    assert_same(out, exact(*tensors, **options), tensors)
    return out


def test_the_public_names():
    names = [name for name in vars(tileattn.torch) if not name.startswith("_")]
    assert sorted(names) == [
        "create_block_mask",
        "flex_attention",
        "route_sdpa",
        "scaled_dot_product_attention",
    ]


@pytest.mark.parametrize("seed", range(120))
def test_random_calls(seed, launches):
    draw = random.Random(seed)
    dtype = draw.choice([torch.float32] * 4 + [torch.float16, torch.bfloat16])
    outer = [draw.randint(1, 3) for _ in range(draw.choice([0, 1, 2, 2, 2, 3, 3, 4]))]
    seq_q, seq_k, dim, dim_v = (draw.randint(1, 12) for _ in range(4))
    is_grouped = bool(outer) and draw.random() < 0.4
    chance = draw.choice([0, 0.3])

    def thinned(sizes, chance, least_rank):
        sizes = [1 if draw.random() < chance else size for size in sizes]
        return sizes[draw.randint(0, len(sizes) - least_rank) :] if chance else sizes

    def tensor(heads, *rows):
        sizes = thinned(outer, chance, is_grouped)
        if is_grouped:
            sizes[-1] = heads
        result = torch.randn(*sizes, *rows, dtype=dtype)
        if sizes and draw.random() < 0.3:
            result = result.transpose(-3, -2).contiguous().transpose(-3, -2)
        return result.requires_grad_()

    q = tensor(6, seq_q, dim)
    k, v = (tensor(draw.choice([1, 2, 3, 6]), seq_k, width) for width in (dim, dim_v))
    k_outer = (*k.shape[:-3], 6) if is_grouped else k.shape[:-2]
    mask_shape = thinned([*torch.broadcast_shapes(q.shape[:-2], k_outer), seq_q, seq_k], 0.4, 2)
    kind, mask = draw.choice(["none", "causal", "boolean", "float"]), None
    if kind == "boolean":
        mask = torch.rand(mask_shape) < 0.7
    elif kind == "float":
        (mask,) = leaves(mask_shape, dtype=draw.choice([dtype, torch.float32]))

    scale = draw.choice([None, 0.3, -0.2])
    check(q, k, v, mask, is_causal=kind == "causal", scale=scale, enable_gqa=is_grouped)
    (launch,) = launches
    if mask is not None:
        assert launch["mask" if kind == "boolean" else "bias"].numel() == mask.numel()


@pytest.mark.parametrize("shape", [(1, 3, 4), (2, 1, 4), (1, 3, 1), (2, 1, 1)])
@pytest.mark.parametrize("autocast", [False, True])
def test_an_expanded_mask_is_not_written_out(shape, autocast, launches):
    q, k, v = leaves((2, 3, 4, 5, 8), (2, 3, 2, 6, 8), (2, 3, 2, 6, 8))
    small = torch.randn(*shape, 1, 6)
    mask = small.expand(2, 3, 4, 5, 6)
    with torch.autocast("cpu", enabled=autocast):
        out = sdpa(q, k, v, mask, enable_gqa=True)
    assert out.dtype == (torch.bfloat16 if autocast else torch.float32)
    assert_same(out, exact(q, k, v, mask, enable_gqa=True), (q, k, v))
    assert launches[0]["bias"].numel() == small.numel()


def test_an_expanded_mask_gets_its_gradient():
    q, k, v, mask = leaves(*[(2, 3, 5, 8)] * 3, (5, 5))
    check(q, k, v, mask.expand(2, 3, 5, 5))


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
@pytest.mark.parametrize(("seq_q", "seq_k"), [(3, 7), (5, 5), (7, 3)])
@pytest.mark.parametrize("triangle", [causal_lower_right, causal_upper_left])
def test_causal_biases_need_no_mask(triangle, seq_q, seq_k, launches):
    q, k, v = leaves((2, 2, seq_q, 8), (2, 2, seq_k, 8), (2, 2, seq_k, 8))
    diagonal = seq_k - seq_q if triangle is causal_lower_right else 0
    mask = torch.ones(seq_q, seq_k, dtype=torch.bool).tril(diagonal)
    assert_same(sdpa(q, k, v, triangle(seq_q, seq_k)), exact(q, k, v, mask), (q, k, v))
    assert launches[0]["mask"] is launches[0]["bias"] is None


@pytest.mark.parametrize("size", ["batch", "heads", "seq_q", "seq_k", "dim", "dim_v"])
def test_empty_tensors(size):
    sizes = {"batch": 2, "heads": 2, "seq_q": 3, "seq_k": 4, "dim": 8, "dim_v": 5, size: 0}
    batch, heads, seq_q, seq_k, dim, dim_v = sizes.values()
    rows = [(seq_q, dim), (seq_k, dim), (seq_k, dim_v), (seq_q, seq_k)]
    q, k, v, mask = leaves(*[(batch, heads, *last) for last in rows])
    expected = (q.double() @ k.double().mT * 0.5 + mask).softmax(-1) @ v.double()
    assert_same(sdpa(q, k, v, mask, scale=0.5), expected, (q, k, v, mask))


@pytest.mark.parametrize("kv_heads", [4, 2])
def test_the_output_is_laid_out_like_the_query(kv_heads):
    tensors = leaves((2, 4, 5, 8), *[(2, kv_heads, 5, 8)] * 2)
    assert sdpa(*tensors, enable_gqa=True).is_contiguous()
    tensors = [t.transpose(1, 2).contiguous().transpose(1, 2) for t in tensors]
    assert sdpa(*tensors, enable_gqa=True).transpose(1, 2).is_contiguous()


def test_dropout():
    q, k = leaves((2, 3, 32, 8), (2, 3, 32, 8))
    v = torch.eye(32).repeat(2, 3, 1, 1)  # so that the output is the weights
    out = sdpa(q, k, v, None, 0.25)
    kept = out != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(kept[0, 0], kept[0, 1])
    assert_same(out, exact(q, k, v) * kept / 0.75, (q, k))
    assert not sdpa(q, k, v, dropout_p=1).any()


@pytest.mark.parametrize("scale", [1, np.float32(1), torch.tensor(1.0)])
def test_kinds_of_number(scale):
    q = torch.randn(5, 8)
    assert torch.equal(sdpa(q, q, q, scale=scale), sdpa(q, q, q, scale=1.0))


X = torch.ones(2, 4, 5, 8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (dict.fromkeys(["query", "key", "value"], X.double()), TypeError, "query is torch.float64"),
        ({"query": X.to("meta")}, ValueError, "query is on meta"),
        ({"key": X.half()}, TypeError, "must agree"),
        ({"key": X.to("meta")}, ValueError, "query is on cpu"),
        ({"key": X.numpy()}, TypeError, "key is a numpy.ndarray"),
        ({"value": X.to_sparse()}, TypeError, "value is a sparse_coo"),
        ({"query": X[0, 0, 0]}, ValueError, "at least 2 axes"),
        ({"key": X[..., :4]}, ValueError, "one head dim"),
        ({"key": X[:, :, :4]}, ValueError, "one length"),
        ({"key": X[:, :2], "value": X[:, :2]}, ValueError, "need enable_gqa"),
        ({"key": X[:, :3], "enable_gqa": True}, ValueError, "must divide"),
        ({"attn_mask": torch.ones(5, 5).int()}, TypeError, "attn_mask is torch.int32"),
        ({"attn_mask": torch.ones(1, 2, 4, 5, 5)}, ValueError, "attn_mask must broadcast"),
        ({"attn_mask": torch.ones(1).expand(5, 6)}, ValueError, "attn_mask must broadcast"),
        ({"attn_mask": torch.ones(5, 5), "is_causal": True}, ValueError, "only one"),
        ({"attn_mask": causal_lower_right(4, 5)}, ValueError, "other lengths"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p is 1.5"),
        ({"scale": float("nan")}, ValueError, "scale is nan"),
        ({"scale": "1"}, TypeError, "scale is a str, but it must be a number"),
        ({"dropout_p": []}, TypeError, "dropout_p is a list"),
        ({"enable_gqa": "yes"}, TypeError, "enable_gqa is a str"),
        ({"is_causal": 1}, TypeError, "is_causal is an int, but it must be True or False"),
    ],
)
def test_refusals(changes, error, message, launches):
    with pytest.raises(error, match=message):
        sdpa(**{"query": X, "key": X, "value": X, **changes})
    assert not launches


@pytest.fixture
def direct_only(monkeypatch):
    if FRAMEWORK.exchange is None:
        pytest.skip("this torch lacks DLPack's C interface")
    monkeypatch.delattr(sdpa_checks, "of_tensors")


def transposed_leaves(device="cpu"):
    tensors = leaves(*[(2, 70, 4, 64)] * 3, dtype=torch.bfloat16, device=device)
    return [tensor.transpose(1, 2) for tensor in tensors]


@pytest.mark.parametrize("seed", range(16))
def test_random_calls_without_a_mask_skip_the_general_path(place, seed, direct_only):
    draw = random.Random(seed)
    batch, kv_heads, group = (draw.randint(1, 3) for _ in range(3))
    seq_q, seq_k = draw.choice([1, 40, 197]), draw.choice([50, 300])
    sizes = [(kv_heads * group, seq_q, 64), (kv_heads, seq_k, 64), (kv_heads, seq_k, 56)]
    tensors = [
        torch.randn(batch, heads, seq, dim, dtype=torch.bfloat16, device=place.device)
        for heads, seq, dim in sizes
    ]
    q, k, v = (
        t.transpose(*axes).contiguous().transpose(*axes).requires_grad_()
        for t, axes in zip(tensors, draw.choices([(0, 0), (1, 2), (0, 2)], k=3), strict=True)
    )
    options = {"is_causal": seed % 2 == 0, "scale": draw.choice([None, 0.1]), "enable_gqa": True}
    out = check(q, k, v, **options)
    order = sorted(range(4), key=q.stride, reverse=True)
    assert out.permute(order).is_contiguous()
    with torch.no_grad():
        inferred = sdpa(q, k, v, **options)
    torch.testing.assert_close(inferred, out, atol=0.02, rtol=0.02, check_stride=True)


@pytest.mark.parametrize("way", ["mode", "deterministic", "vmap", "expanded"])
def test_a_direct_call_with_a_backward_that_is_not(place, way, direct_only):
    tensors = transposed_leaves(place.device)
    out = sdpa(*tensors, is_causal=True)
    d_out = out.new_ones(()).expand(out.shape) if way == "expanded" else torch.randn_like(out)

    def gradients(d_out):
        return torch.autograd.grad(out, tensors, d_out, retain_graph=True)

    expected = gradients(d_out.contiguous())
    if way == "mode":
        with FlopCounterMode(display=False) as counter:
            found = gradients(d_out)
        assert counter.get_total_flops() > 0
    elif way == "vmap":
        found = [each[1] for each in torch.vmap(gradients)(torch.stack([0 * d_out, d_out]))]
    else:
        torch.use_deterministic_algorithms(way == "deterministic")
        try:
            found = gradients(d_out)
        finally:
            torch.use_deterministic_algorithms(False)
    torch.testing.assert_close(list(found), list(expected), atol=0.02, rtol=0.02)


def test_shared_queries_get_a_contiguous_output(direct_only):
    q, k, v = (tensor.contiguous() for tensor in transposed_leaves())
    assert sdpa(q[:1].expand_as(q), k, v).is_contiguous()


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
def test_a_gradient_of_zeros_without_memory(dropout_p):
    tensors = transposed_leaves()
    gradients = torch.autograd.grad(sdpa(*tensors, dropout_p=dropout_p).sgn().sum(), tensors)
    assert not any(gradient.any() for gradient in gradients)


def test_a_direct_call_under_compiled_autograd(direct_only):
    tensors = transposed_leaves()
    out, expected = sdpa(*tensors), exact(*tensors)
    compiler = torch.compile(backend="aot_eager", fullgraph=True)
    loss = out.square().sum()
    with torch._dynamo.compiled_autograd._enable(compiler):
        found = torch.autograd.grad(loss, tensors)
    wanted = torch.autograd.grad(expected.square().sum(), tensors)
    torch.testing.assert_close(found, wanted, atol=0.05, rtol=0.05)


def test_a_direct_call_has_no_second_derivative(direct_only):
    q, k, v = transposed_leaves()
    (d_q,) = torch.autograd.grad(sdpa(q, k, v).square().sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        d_q.sum().backward()


def test_a_checkpoint_may_recompute_under_a_mode_that_its_forward_did_not_see():
    tensors = transposed_leaves()
    out = checkpoint(sdpa, *tensors, use_reentrant=False)
    with FlopCounterMode(display=False):
        assert_same(out, exact(*tensors), tensors)


@pytest.mark.parametrize(
    ("capability", "dim", "cause"),
    [((9, 0), 512, None), ((9, 0), 520, "over 512"), ((8, 9), 264, "over 256"), ((7, 5), 8, "old")],
)
def test_the_limits_of_a_gpu(capability, dim, cause, monkeypatch):
    monkeypatch.setattr(sdpa_checks, "_WIDEST_HEADS", {})
    monkeypatch.setattr(sdpa_checks, "capability", lambda _: capability)
    known = _core.Gpu.known
    monkeypatch.setattr(_core.Gpu, "present", lambda _: known("{}.{}".format(*capability)))
    refusal = sdpa_checks.of_gpu(X.to("meta"), torch.empty(1, dim))
    assert refusal is None if cause is None else cause in refusal.cause


@pytest.mark.parametrize(
    ("shapes", "options", "dynamic"),
    [
        ([(2, 3, 5, 8)] * 3, {"is_causal": True}, True),
        ([(2, 3, 4, 5, 8), (3, 2, 6, 8), (3, 2, 6, 4), (3, 1, 5, 6)], {"enable_gqa": True}, False),
    ],
)
def test_compiles_to_one_graph(shapes, options, dynamic, monkeypatch):
    monkeypatch.undo()
    torch.compiler.reset()
    compiled = torch.compile(sdpa, backend="aot_eager", fullgraph=True, dynamic=dynamic)
    tensors = leaves(*shapes)
    assert torch.equal(check(*tensors, function=compiled, **options), sdpa(*tensors, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["plain", "causal", "lower right", "learned mask"])
def test_on_a_gpu(case, launches):
    kind = {"device": "cuda", "dtype": torch.bfloat16}
    kv_shape = (2, 4 if case in ("plain", "causal") else 2, 200, 64)
    q, k, v = leaves((2, 4, 136, 64), kv_shape, kv_shape, **kind)
    if case == "lower right":
        mask = torch.ones(136, 200, dtype=torch.bool, device="cuda").tril(64)
        out = sdpa(q, k, v, causal_lower_right(136, 200), enable_gqa=True)
        assert_same(out, exact(q, k, v, mask, enable_gqa=True), (q, k, v))
    elif case == "learned mask":
        check(q, k, v, *leaves((4, 136, 200), **kind), enable_gqa=True)
    else:
        check(q, k, v, is_causal=case == "causal")
    assert len(launches) == 1

"""aten's flash operators on tileattn. Without a GPU, its kernels are registered for the CPU."""

import inspect
from itertools import pairwise

import pytest

torch = pytest.importorskip("torch")
if not hasattr(torch.nn.attention, "restore_flash_attention_impl"):
    pytest.skip("this PyTorch has no flash-attention registry", allow_module_level=True)

from torch.nn import attention as registry  # noqa: E402

import tileattn.torch  # noqa: E402
from tileattn.torch import _flash_operators as flash_operators  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")

aten = torch.ops.aten
OPERATORS = [
    "_flash_attention_forward",
    "_flash_attention_backward",
    "_scaled_dot_product_flash_attention",
    "_scaled_dot_product_flash_attention_backward",
]


@pytest.fixture
def on_cpu():
    torch.manual_seed(0)
    activation = flash_operators.Activation("CPU")
    yield {}
    activation.remove()


@pytest.fixture
def on_gpu():
    torch.manual_seed(0)
    registry.activate_flash_attention_impl("tileattn")
    yield {"device": "cuda", "dtype": torch.bfloat16}
    registry.restore_flash_attention_impl()


@pytest.fixture(params=["on_cpu", pytest.param("on_gpu", marks=pytest.mark.gpu)])
def kind(request):
    return request.getfixturevalue(request.param)


def leaves(*shapes, **kind):
    return [torch.randn(shape, requires_grad=True, **kind) for shape in shapes]


def exact(q, k, v, left=None, right=None):
    """On (..., seq, heads, dim), with a window that is aligned bottom-right."""
    q, k, v = (t.double().transpose(-3, -2) for t in (q, k, v))
    seq_q, seq_k = q.shape[-2], k.shape[-2]
    mask = torch.ones(seq_q, seq_k, dtype=torch.bool, device=q.device)
    mask = mask if right is None else mask.tril(seq_k - seq_q + right)
    mask = mask if left is None else mask.triu(seq_k - seq_q - left)
    with registry.sdpa_kernel(registry.SDPBackend.MATH):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
    return out.transpose(-3, -2)


def assert_same(out, expected, tensors=()):
    pairs = [(out, expected)]
    if tensors:
        d_out = torch.randn_like(out)
        theirs = torch.autograd.grad(expected, tensors, d_out.double())
        pairs += zip(torch.autograd.grad(out, tensors, d_out), theirs, strict=True)
    for actual, truth in pairs:
        limit = (2e-5 if out.dtype == torch.float32 else 3e-2) * max(1, truth.abs().max().item())
        torch.testing.assert_close(actual.double(), truth.double(), atol=limit, rtol=0)


def layouts(results):
    return [(r.shape, r.stride(), r.dtype) if torch.is_tensor(r) else r for r in results]


def on_meta(arguments):
    return [
        torch.empty_strided(a.shape, a.stride(), dtype=a.dtype, device="meta")
        if torch.is_tensor(a)
        else a
        for a in arguments
    ]


def test_activating_and_restoring():
    def kernels():
        dumps = [torch._C._dispatch_dump(f"aten::{name}").splitlines() for name in OPERATORS]
        return [[line for line in dump if line.startswith("CUDA:")] for dump in dumps]

    assert "tileattn" in registry.list_flash_attention_impls()
    before = kernels()
    for _ in range(2):
        registry.activate_flash_attention_impl("tileattn")
    assert registry.current_flash_attention_impl() == "tileattn"
    during = kernels()
    registry.restore_flash_attention_impl()
    assert all(ours != theirs for ours, theirs in zip(during, before, strict=True))
    assert kernels() == before


def test_heads_first(kind):
    tensors = leaves((2, 4, 72, 64), (2, 2, 136, 64), (2, 2, 136, 64), **kind)
    out, lse, *_ = aten._scaled_dot_product_flash_attention(*tensors, is_causal=True)
    q, k, v = (t.transpose(1, 2) for t in tensors)
    assert_same(lse, tileattn.attention(q, k, v, causal=True, return_lse=True)[1])
    assert_same(out.transpose(1, 2), exact(q, k, v, right=0), tensors)


@pytest.mark.parametrize(("left", "right"), [(None, None), (-1, -1), (2, 1), (0, -1)])
def test_windows(on_cpu, left, right):
    tensors = leaves((2, 5, 4, 8), (2, 9, 2, 8), (2, 9, 2, 8))
    window = {"window_size_left": left, "window_size_right": right}
    out, *_ = aten._flash_attention_forward(*tensors, None, None, 5, 9, 0, False, False, **window)
    sides = [None if side == -1 else side for side in (left, right)]
    assert_same(out, exact(*tensors, *sides), tensors)


def test_packed(kind):
    q, k, v = leaves((100, 4, 64), (150, 4, 64), (150, 4, 64), **kind)
    starts = [0, 30, 100], [0, 60, 150]
    cumulative = [torch.tensor(s, dtype=torch.int32, device=q.device) for s in starts]
    out, lse, *_ = aten._flash_attention_forward(q, k, v, *cumulative, 70, 90, 0, True, False)
    assert lse.shape == (4, 100)
    parts = [
        exact(q[a:b], k[c:d], v[c:d], right=0)
        for (a, b), (c, d) in zip(*map(pairwise, starts), strict=True)
    ]
    assert_same(out, torch.cat(parts), (q, k, v))


@pytest.mark.parametrize("packed", [False, True])
def test_used_keys(on_cpu, packed):
    q, k, v = torch.randn(2, 3, 2, 8), torch.randn(2, 9, 2, 8), torch.randn(2, 9, 2, 8)
    used = torch.tensor([7, 4], dtype=torch.int32)
    expected = [exact(q[i], k[i, :n], v[i, :n], right=0) for i, n in enumerate(used)]
    arguments = [q, k, v, None, None]
    if packed:
        steps = torch.arange(3, dtype=torch.int32)
        arguments = [*(t.flatten(0, 1) for t in (q, k, v)), 3 * steps, 9 * steps]
    out, *_ = aten._flash_attention_forward(*arguments, 3, 9, 0, True, False, seqused_k=used)
    assert_same(out.view(q.shape), torch.stack(expected))


def arguments_of(name):
    return {argument.name for argument in getattr(aten, name).default._schema.arguments}


def needs(name, argument):
    is_there = hasattr(aten, name) and argument in arguments_of(name)
    return pytest.mark.skipif(not is_there, reason=f"this PyTorch's {name} has no {argument}")


@pytest.mark.parametrize(
    ("name", "kernel"),
    [
        ("_flash_attention_forward", flash_operators.flash_forward),
        ("_flash_attention_backward", flash_operators.flash_backward),
        ("_scaled_dot_product_flash_attention", flash_operators.sdpa_forward),
    ],
)
def test_the_kernels_know_every_argument(name, kernel):
    assert arguments_of(name) <= set(inspect.signature(kernel).parameters)


@needs("_flash_attention_forward", "block_table")
@pytest.mark.parametrize("num_splits", [None, 1])
@pytest.mark.parametrize("packed", [False, True])
def test_block_table(kind, packed, num_splits):
    q, (k, v) = torch.randn(2, 3, 4, 64, **kind), torch.randn(2, 4, 16, 2, 64, **kind)
    table, used, starts = (
        torch.tensor(entries, dtype=torch.int32, device=q.device)
        for entries in ([[2, 0], [3, 1]], [20, 7], [0, 3, 6])
    )
    keys, values = k[table].flatten(1, 2), v[table].flatten(1, 2)
    expected = [exact(q[i], keys[i, :n], values[i, :n], right=0) for i, n in enumerate(used)]
    tensors = (q.flatten(0, 1), k, v, starts, None) if packed else (q, k, v, None, None)
    options = {"block_table": table, "num_splits": num_splits}
    out, lse, *_ = aten._flash_attention_forward(
        *tensors, 3, 20, 0, True, False, seqused_k=used, **options
    )
    assert lse.shape == ((4, 6) if packed else (2, 4, 3))
    assert_same(out.view(q.shape), torch.stack(expected))
    with pytest.raises(ValueError, match="needs seqused_k"):
        aten._flash_attention_forward(*tensors, 3, 20, 0, True, False, **options)
    with pytest.raises(ValueError, match="with block_table it must be 0"):
        aten._flash_attention_forward(*tensors, 3, 20, 0.5, True, False, seqused_k=used, **options)


@needs("_flash_attention_forward_no_dropout_inplace", "out")
def test_a_given_output(on_cpu):
    q, k, v, out = torch.randn(4, 2, 5, 2, 8)
    lse = aten._flash_attention_forward_no_dropout_inplace(
        out, q, k, v, None, None, 5, 5, 0, True, False, num_splits=1
    )
    expected = tileattn.attention(q, k, v, causal=True, batch_invariant=True, return_lse=True)
    assert all(map(torch.equal, (out, lse), expected))


@pytest.mark.parametrize(("num_splits", "expected"), [(None, False), (0, False), (1, True)])
def test_a_number_of_splits_asks_for_batch_invariance(monkeypatch, num_splits, expected):
    calls = []
    monkeypatch.setattr(flash_operators, "forward", lambda _, call: (None, calls.append(call)))
    q = torch.randn(2, 5, 2, 8)
    flash_operators.flash_forward(q, q, q, None, None, 5, 5, 0, True, False, num_splits=num_splits)
    assert [call.batch_invariant for call in calls] == [expected]


@needs("_flash_attention_backward", "grad_logsumexp")
def test_a_gradient_of_the_log_sum_exp(on_cpu):
    tensors = leaves(*[(2, 5, 2, 8)] * 3)
    settings = (None, None, 5, 5, 0, False)
    d_out, d_lse = torch.randn(2, 5, 2, 8), torch.randn(2, 2, 5)
    with torch.no_grad():
        out, lse, state, unused, _ = aten._flash_attention_forward(*tensors, *settings, False)
        gradients = aten._flash_attention_backward(
            d_out, *tensors, out, lse, *settings, state, unused, grad_logsumexp=d_lse
        )
    results = tileattn.attention(*tensors, return_lse=True)
    torch.testing.assert_close(gradients, torch.autograd.grad(results, tensors, (d_out, d_lse)))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
def test_values_with_a_head_dim_of_their_own(on_cpu, order):
    q, v = (torch.randn(2, 3, 5, dim).permute(order) for dim in (16, 8))
    arguments = (q, q, v, None, None, q.shape[1], q.shape[1], 0, False, False)
    out, *_ = aten._flash_attention_forward(*arguments)
    assert_same(out, exact(q, q, v))
    promised, *_ = aten._flash_attention_forward(*on_meta(arguments))
    if promised.shape == out.shape:  # older versions assume one head dim
        assert out.stride() == promised.stride()


def test_slopes_and_scale(on_cpu):
    q, options = torch.randn(2, 5, 2, 8), {"alibi_slopes": torch.rand(2), "scale": 0.7}
    arguments = (q, q, q, None, None, 5, 5, 0, False)
    out, *_ = aten._flash_attention_forward(*arguments, False, **options)
    assert torch.equal(out, tileattn.attention(q, q, q, **options))
    with pytest.raises(ValueError, match="return_debug_mask"):
        aten._flash_attention_forward(*arguments, True)
    q.requires_grad_()
    with pytest.raises(ValueError, match="backward takes neither"):
        aten._flash_attention_forward(*arguments, False, **options)


def test_the_backward_repeats_the_dropout(on_cpu):
    q, k = leaves((2, 2, 16, 16), (2, 2, 16, 16))
    v = torch.eye(16).repeat(2, 2, 1, 1)  # so that the output is the weights
    out, again = (
        aten._scaled_dot_product_flash_attention(q, k, v, 0.5, scale=0.4)[0] for _ in range(2)
    )
    assert not torch.equal(out, again)
    assert_same(out, (q.double() @ k.double().mT * 0.4).softmax(-1) * (out != 0) * 2, (q, k))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
@pytest.mark.parametrize("is_fused", [False, True])
def test_results_are_as_the_meta_kernels_say(on_cpu, order, is_fused):
    x = torch.randn(2, 3, 5, 24)[..., :8] if is_fused else torch.randn(2, 3, 5, 8)
    x = x.permute(order)

    def run(name, *arguments):
        results = getattr(aten, name)(*arguments)
        assert layouts(results) == layouts(getattr(aten, name)(*on_meta(arguments)))
        return results

    out, lse, *lengths, state, unused, _ = run(OPERATORS[2], x, x, x, 0.1)
    run(OPERATORS[3], out, x, x, x, out, lse, *lengths, 0.1, False, state, unused)
    settings = (None, None, x.shape[1], x.shape[1], 0.1, False)
    out, lse, state, unused, _ = run(OPERATORS[0], x, x, x, *settings, False)
    run(OPERATORS[1], out, x, x, x, out, lse, *settings, state, unused)


@pytest.mark.gpu
def test_pytorchs_flash_back_end_reaches_tileattn(on_gpu):
    tensors = leaves(*[(2, 136, 4, 64)] * 3, **on_gpu)
    with registry.sdpa_kernel(registry.SDPBackend.FLASH_ATTENTION):
        heads_first = (t.transpose(1, 2) for t in tensors)
        out = torch.nn.functional.scaled_dot_product_attention(*heads_first, is_causal=True)
    assert torch.equal(out.transpose(1, 2), tileattn.attention(*tensors, causal=True))
    assert_same(out.transpose(1, 2), exact(*tensors, right=0), tensors)

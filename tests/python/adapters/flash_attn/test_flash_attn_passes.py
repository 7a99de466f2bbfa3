"""flash-attn's own forward and backward functions, as ring attention packages call them."""

import inspect
import math

import pytest
from flash_attn_inputs import DEVICES, HEADS, KV_HEADS, Inputs, NoWaiting, assert_near, doubles_of
from flash_attn_reference import exact, plain, plain_dense, plain_packed

import tileattn

torch = pytest.importorskip("torch")

from tileattn.flash_attn import flash_attn_interface as interface  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

COMMON = {
    "dropout_p": 0, "softmax_scale": 0.2, "causal": False, "window_size_left": -1,
    "window_size_right": -1, "softcap": 0.0,
}  # fmt: skip


@pytest.fixture(params=DEVICES)
def make(request):
    return Inputs(request.param)


def call(function, **given):
    """Like ring-flash-attn, it passes every parameter by name, and None where it knows no value."""
    assert inspect.isfunction(function)
    spec = inspect.getfullargspec(function)
    defaults = dict(zip(spec.args[::-1], (spec.defaults or ())[::-1], strict=False))
    return function(**dict.fromkeys(spec.args) | defaults | COMMON | given)


def gradients(function, dout, out, softmax_lse, **given):
    targets = {f"d{name}": torch.full_like(given[name], math.nan) for name in "qkv"}
    call(function, dout=dout, out=out, softmax_lse=softmax_lse, **targets, **given)
    return list(targets.values())


@pytest.mark.parametrize("is_packed", [False, True])
def test_blocks_of_keys_with_a_merged_output_and_lse(make, is_packed):
    """The last rank of a causal ring of two."""
    q, k, v = make.qkv((2, 12), (2, 24))
    dout, doubles = torch.randn_like(q), doubles_of([q, k, v])
    expected, _ = plain_dense(*doubles, causal=True, softmax_scale=0.2)
    wanted = torch.autograd.grad(expected, doubles, exact(dout))

    forward, backward, packing = interface._flash_attn_forward, interface._flash_attn_backward, {}
    if is_packed:
        forward = interface._flash_attn_varlen_forward
        backward = interface._flash_attn_varlen_backward
        packing = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], make.offsets([12, 12]))
        packing |= {"max_seqlen_q": 12, "max_seqlen_k": 12}
    lay = (lambda x: x.flatten(0, 1)) if is_packed else (lambda x: x)
    blocks = [
        {"q": lay(q), "k": lay(k[:, keys]), "v": lay(v[:, keys]), "causal": causal, **packing}
        for keys, causal in [(slice(12), False), (slice(12, 24), True)]
    ]
    with NoWaiting():
        outs, lses, _, _ = zip(*(call(forward, **block) for block in blocks), strict=True)
    out, lse = tileattn.merge(outs, lses)
    lse = lse.mT.contiguous().mT  # ring-flash-attn keeps it transposed
    early, late = (gradients(backward, lay(dout), out, lse, **block) for block in blocks)

    assert_near(out, lay(expected))
    assert_near(early[0] + late[0], lay(wanted[0]))
    for first, second, whole in zip(early[1:], late[1:], wanted[1:], strict=True):
        assert_near(first, lay(whole[:, :12]))
        assert_near(second, lay(whole[:, 12:]))


def test_the_backward_takes_the_dropout_mask_from_rng_state(make):
    inputs = dict(zip("qkv", make.qkv((2, 9), (2, 9), grad=True), strict=True), dropout_p=0.4)
    torch.manual_seed(1)
    out, lse, _, rng_state = call(interface._flash_attn_forward, **inputs)
    torch.manual_seed(1)
    expected = interface.flash_attn_func(**inputs, softmax_scale=0.2)
    dout, backward = torch.randn_like(out), interface._flash_attn_backward
    found = gradients(backward, dout, out, lse, rng_state=rng_state, **inputs)
    wanted = torch.autograd.grad(expected, [inputs[name] for name in "qkv"], dout)
    for pair in zip([out, *found], [expected, *wanted], strict=True):
        assert_near(*pair)
    with pytest.raises(ValueError, match="rng_state is None"):
        gradients(backward, dout, out, lse, **inputs)
    with pytest.raises(RuntimeError, match="not differentiable"):
        out.sum().backward()


def test_used_keys_and_left_padding(make):
    q, k, v = make.qkv((7,), (30,))
    slopes, rows = torch.rand(2, HEADS).to(make.device), [*range(2, 9), *range(15, 26)]
    out, lse, _, _ = interface._flash_attn_varlen_forward(
        q, k, v, make.offsets([3, 4]), make.offsets([12, 18]), 4, 18, 0.0, None, True,
        alibi_slopes=slopes, leftpad_k=make.ints([2, 3]), seqused_k=make.ints([9, 14]),
    )  # fmt: skip
    doubles = exact(q), exact(k)[rows], exact(v)[rows]
    expected = plain_packed(*doubles, [3, 4], [7, 11], causal=True, alibi_slopes=slopes)
    assert_near(out, expected[0])
    assert_near(lse, expected[1])


def test_used_keys_with_a_block_table(make):
    q, k, v = make.rows(3, HEADS), make.rows(4, 8, KV_HEADS), make.rows(4, 8, KV_HEADS)
    out, _, _, _ = interface._flash_attn_varlen_forward(
        q, k, v, make.offsets([3]), make.offsets([16]), 3, 16, 0.0, None, True,
        block_table=make.ints([[3, 1]]), seqused_k=make.ints([11]),
    )  # fmt: skip
    keys, values = (exact(x)[[3, 1]].flatten(0, 1)[:11] for x in (k, v))
    assert_near(out, plain(exact(q), keys, values, 0, causal=True)[0])


def test_both_passes_compile_and_ignore_autocast():
    def both(q, k, v):
        options = (0.0, 0.2, True, -1, -1, 0.0, None, False)
        out, lse, _, _ = interface._flash_attn_forward(q, k, v, *options)
        dq = torch.empty_like(q)
        interface._flash_attn_backward(q, q, k, v, out, lse, dq, None, None, *options)
        return out, dq

    inputs = Inputs().qkv((1, 6), (1, 6))
    expected = both(*inputs)
    with torch.autocast("cpu"):
        for function in (both, torch.compile(both, fullgraph=True, backend="aot_eager")):
            torch.testing.assert_close(function(*inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dk": torch.zeros(2, 6, KV_HEADS, 16)}, ValueError, "dk has shape"),
        ({"dq": torch.zeros(1, 6, HEADS, 16).half()}, TypeError, "dq has dtype"),
        ({"softmax_lse": torch.zeros(1, 6, HEADS)}, ValueError, "softmax_lse"),
        ({"dout": None}, TypeError, "dout is"),
    ],
)
def test_a_bad_argument_of_the_backward_is_named(change, error, message):
    q, k, v = Inputs().qkv((1, 6), (1, 6))
    given = {"q": q, "k": k, "v": v, "dout": q, "out": q, "softmax_lse": torch.zeros(1, HEADS, 6)}
    with pytest.raises(error, match=message):
        call(interface._flash_attn_backward, **given | change)

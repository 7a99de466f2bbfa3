"""Strided inputs and outputs, in every kind of array."""

import numpy as np
import pytest
from backends import guarded, random_inputs
from reference import judge

import tileattn

# Each makes a view of NaN from (batch, seq, heads, dim) and a dtype.
LAYOUTS = {
    "heads first": lambda b, s, h, d, t: guarded((b, h, s, d), t).transpose(0, 2, 1, 3),
    "sequence first": lambda b, s, h, d, t: guarded((s, b, h, d), t).transpose(1, 0, 2, 3),
    "dim first": lambda b, s, h, d, t: guarded((d, b, s, h), t).transpose(1, 2, 3, 0),
    "slice of fused qkv": lambda b, s, h, d, t: guarded((b, s, 3, h, d), t)[:, :, 1],
    "base off by one": lambda b, s, h, d, t: guarded((b, s, h, d), t, shift=1),
    "odd row stride": lambda b, s, h, d, t: guarded((b, s, h, d + 1), t)[..., :d],
    "strided last axis": lambda b, s, h, d, t: guarded((b, s, h, 2 * d), t)[..., ::2],
    "reversed": lambda b, s, h, d, t: guarded((b, s, h, d), t)[::-1, ::-1, ::-1],
}


@pytest.mark.parametrize("dim", [64, 59])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit(framework, layout, dim):
    inputs = random_inputs("bf16", dim=dim)
    expected = framework.check(*inputs, causal=True)
    q, k, v, out = (LAYOUTS[layout](*array.shape, array.dtype) for array in (*inputs, expected))
    q[...], k[...], v[...] = inputs
    np.testing.assert_array_equal(framework.check(*inputs, out=out, causal=True), expected)
    result = framework.check(q, k, v, causal=True)
    if layout == "reversed" and dim == 64:  # read in place, which TMA cannot do
        expected = framework.check(*inputs, causal=True, config="ampere")
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("axis", range(4))
def test_stride_zero(framework, axis):
    inputs = random_inputs("fp16")
    framework.check(*(np.broadcast_to(array.take([0], axis), array.shape) for array in inputs))


@pytest.mark.parametrize(("dim", "dim_v"), [(64, 64), (59, 64), (64, 59), (64, 40)])
def test_new_outputs_are_of_the_same_kind(framework, dim, dim_v):
    inputs = random_inputs("fp16", dim=dim, dim_v=dim_v)
    q, k, v = map(framework.place, inputs)
    out, lse = tileattn.attention(q, k, v, return_lse=True)
    assert type(out) is type(lse) is type(q)
    assert framework.download(out).flags.c_contiguous
    judge(*inputs, framework.download(out), framework.download(lse))
    judge(*inputs, framework.download(tileattn.attention(q, k, v)))


@pytest.mark.parametrize("dim", [64, 59])
def test_bad_out_is_refused_and_left_untouched(framework, dim):
    inputs = random_inputs("fp16", seq_k=70, dim=dim)
    q, k, v = map(framework.place, inputs)
    short, other_dtype = inputs[0][:, 1:], random_inputs("bf16", dim=dim)[0]
    repeating = np.broadcast_to(inputs[0][:1], inputs[0].shape)
    for out, error, message in [
        (v, ValueError, "out overlaps v"),
        (framework.place(short), ValueError, "out has shape"),
        (framework.place(other_dtype), TypeError, "out has dtype bf16"),
        (framework.place(repeating), ValueError, "overlap each other"),
    ]:
        before = framework.download(out).copy()
        with pytest.raises(error, match=message):
            tileattn.attention(q, k, v, out=out)
        np.testing.assert_array_equal(framework.download(out), before)

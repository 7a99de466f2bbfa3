"""Every layout of a bias and of a mask, and their hard values, on every back end."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from backends import random_inputs

BF16 = ml_dtypes.bfloat16
KINDS = {"bias": BF16, "fp32 bias": np.float32, "mask": np.bool_}
EACH_KIND = pytest.mark.parametrize("kind", KINDS)

# Each takes a function that makes an array of a shape, and (batch, heads, seq_q, seq_k).
LAYOUTS = {
    "contiguous": lambda make, b, h, q, k: make(b, h, q, k),
    "transposed": lambda make, b, h, q, k: make(b, h, k, q).swapaxes(2, 3),
    "heads last": lambda make, b, h, q, k: make(b, q, k, h).transpose(0, 3, 1, 2),
    "base off by one": lambda make, b, h, q, k: make(b * h * q * k + 1)[1:].reshape(b, h, q, k),
    "padded rows": lambda make, b, h, q, k: make(b, h, q, 256)[..., :k],
    "odd row stride": lambda make, b, h, q, k: make(b, h, q, 257)[..., :k],
    "reversed": lambda make, b, h, q, k: make(b, h, q, k)[::-1, ::-1, ::-1, ::-1],
    "expanded": lambda make, b, h, q, k: np.broadcast_to(make(b, 1, 1, k), (b, h, q, k)),
}


def random_array(kind, *shape):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    return values > -0.5 if kind == "mask" else values.astype(KINDS[kind])


def as_option(kind, array):
    return {kind.split()[-1]: array}


@EACH_KIND
@pytest.mark.parametrize("seq_k", [144, 131])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_changes_no_bit(backend, kind, layout, seq_k):
    inputs = random_inputs("bf16", seq_q=67, seq_k=seq_k)
    array = LAYOUTS[layout](lambda *shape: random_array(kind, *shape), 2, 2, 67, seq_k)
    result = backend.check(*inputs, **as_option(kind, array))
    np.testing.assert_array_equal(result, backend.run(*inputs, **as_option(kind, array.copy()))[0])


@EACH_KIND
def test_every_way_to_broadcast(backend, kind):
    inputs = random_inputs("bf16", kv_heads=1)
    full = (2, 2, 70, 90)
    for shape in [*itertools.product(*((1, size) for size in full)), full[1:], full[2:], full[3:]]:
        backend.check(*inputs, **as_option(kind, random_array(kind, *shape)))


def test_a_key_padding_mask(backend):
    lengths = np.array([400, 257, 128, 1, 0])
    keys = np.arange(400)
    inputs = random_inputs("bf16", batch=5, heads=1, seq_k=400)
    for keeps in (keys < lengths[:, None], keys >= 400 - lengths[:, None]):
        backend.check(*inputs, mask=keeps[:, None, None])


def test_any_byte_but_zero_keeps(backend):
    inputs = random_inputs("bf16")
    numbers = np.random.default_rng(0).choice(np.uint8([0, 1, 2, 128, 255]), (70, 90))
    result, _ = backend.run(*inputs, mask=numbers.view(bool).copy())
    np.testing.assert_array_equal(result, backend.check(*inputs, mask=numbers != 0))


@EACH_KIND
def test_hidden_rows_tiles_and_keys(backend, kind):
    keeps = random_array("mask", 140, 400)
    keeps[5] = keeps[64:130] = False
    keeps[6, :300] = keeps[7, 100:] = False
    array = keeps if kind == "mask" else np.where(keeps, 0, -np.inf).astype(KINDS[kind])
    inputs = random_inputs("bf16", batch=1, seq_q=140, seq_k=400)
    out = backend.check(*inputs, **as_option(kind, array))
    assert not out[:, ~keeps.any(axis=1)].any()


@pytest.mark.parametrize(
    ("element", "bias_dtype"), [("bf16", BF16), ("bf16", np.float32), ("fp16", np.float16)]
)
def test_the_lowest_bias_is_an_ordinary_number(backend, element, bias_dtype):
    bias = np.zeros((70, 300), bias_dtype)
    bias[3] = bias[4, :200] = bias[5, 100:] = ml_dtypes.finfo(bias_dtype).min
    out = backend.check(*random_inputs(element, seq_k=300), bias=bias)
    assert out[:, 3].any()


def test_a_huge_bias_picks_its_key(backend):
    q, k, v = random_inputs("bf16", seq_k=300)
    winners = np.arange(70) * 4
    bias = np.zeros((70, 300), np.float32)
    bias[np.arange(70), winners] = np.geomspace(100, np.finfo(np.float32).max, 70)
    np.testing.assert_array_equal(backend.check(q, k, v, bias=bias, extreme=True), v[:, winners])


def test_nan_in_the_bias_reaches_only_its_row(backend):
    bias = random_array("bias", 2, 2, 70, 90)
    bias[1, 0, 37, 5] = np.nan
    assert np.isnan(backend.check(*random_inputs("bf16"), bias=bias)).sum() == 64


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_a_false_mask_hides_any_score_and_bias(backend, garbage):
    q, k, v = random_inputs("bf16", seq_k=200)
    bias, mask = random_array("bias", 70, 200), random_array("mask", 2, 1, 70, 200)[1, 0]
    mask[:, ::7] = mask[9] = False
    clean = backend.check(q, k, v, bias=bias, mask=mask)
    bias[~mask] = k[:, ::7] = garbage
    np.testing.assert_array_equal(backend.check(q, k, v, bias=bias, mask=mask), clean)

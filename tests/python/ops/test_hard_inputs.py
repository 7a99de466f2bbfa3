"""Values that have broken other attention libraries, on every back end."""

import numpy as np
import pytest
from backends import guarded, random_inputs
from features import ALL_FEATURES, draw_options
from reference import judge

import tileattn


def test_huge_logits(backend, causal):
    q, k, v = (np.full_like(array, 90000) for array in random_inputs("bf16"))
    np.testing.assert_array_equal(backend.check(q, k, v, causal=causal, extreme=True), q)


@pytest.mark.parametrize("winner", [0, 100, 199])
def test_scores_below_any_finite_stand_in_for_minus_infinity(backend, dtype, winner):
    q, k, v = random_inputs(dtype, seq_k=200)
    q[...], k[...], k[:, winner] = 32, -34, -32  # q·k is -69632, and -65536 for the winner
    out = backend.check(q, k, v, extreme=True)
    np.testing.assert_array_equal(out, np.broadcast_to(v[:, winner, None], out.shape))


def test_very_negative_logits_with_a_ragged_last_tile(backend, causal):
    q, k, v = random_inputs("bf16", seq_k=700)
    q[..., 0], k[..., 0] = 30, -40
    backend.check(q, k, v, causal=causal, extreme=True)


@pytest.mark.parametrize("element", ["fp16", "bf16"])
@pytest.mark.parametrize("last", [-1500, -60, -12, 12, 60, 1500])
def test_maximum_that_moves_with_every_block(backend, element, last):
    q, k, v = random_inputs(element, seq_k=500)
    q[..., 0], k[..., 0] = 8, np.linspace(-last, last, 500)[:, None]
    backend.check(q, k, v, extreme=True)


def test_huge_and_ordinary_rows_side_by_side(backend):
    q, k, v = random_inputs("bf16", seq_k=300)
    q[:, 5::16] *= 4096
    backend.check(q, k, v, extreme=True)


def test_huge_values(backend):
    q, k, v = random_inputs("bf16", seq_k=300)
    backend.check(q, k, v * v.dtype.type(2.0**100))


@pytest.mark.parametrize("scale", [0, -0.125, 1.0, 1e-42])
def test_unusual_scale(backend, causal, scale):
    backend.check(*random_inputs("bf16"), causal=causal, scale=scale)


@pytest.mark.parametrize("scale", [0, -0.125, 1.0])
@pytest.mark.parametrize(
    ("element", "dim", "features"),
    [("bf16", 64, ["mask"]), ("fp16", 128, ALL_FEATURES)],
    ids=["mask", "all"],
)
def test_unusual_scale_with_masks(backend, element, dim, features, scale):
    inputs = random_inputs(element, seq_k=200, dim=dim)
    backend.check(*inputs, scale=scale, **draw_options(features, *inputs))


def test_scores_far_beyond_the_softcap(backend):
    q, k, v = random_inputs("bf16", seq_k=200)
    q[...], k[...] = 32, -32  # scores of -8192, and of 8192 for every third key of one sample
    k[0, ::3] = 32
    out, lse = backend.run(q, k, v, softcap=30.0)
    judge(q, k, v, out, lse, softcap=30.0, extreme=True)
    np.testing.assert_allclose(lse[:, 0, 0], [30 + np.log(67), -30 + np.log(200)], rtol=1e-5)


@pytest.mark.parametrize("softcap", [1e-12, 1e-3, 50.0, 1e4, 1e12])
def test_softcaps_of_any_size(backend, softcap):
    backend.check(*random_inputs("bf16"), softcap=softcap)


@pytest.mark.parametrize("sink", [-np.inf, -1e30, -200, 200, 1e30])
def test_sinks_of_any_size(backend, sink):
    inputs = random_inputs("bf16", seq_q=150)  # the first 60 rows have nothing but the sink
    backend.check(*inputs, causal=True, sinks=np.array([sink, 1], np.float32))


def test_a_sink_beside_huge_logits(backend):
    q, k, v = (np.full_like(array, 90000) for array in random_inputs("bf16"))
    out = backend.check(q, k, v, causal=True, sinks=np.ones(2, np.float32), extreme=True)
    np.testing.assert_array_equal(out, q)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(5, 2), (300, 70)])
def test_rows_that_see_nothing(backend, dtype, seq_q, seq_k):
    out = backend.check(*random_inputs(dtype, seq_q=seq_q, seq_k=seq_k), causal=True)
    assert not out[:, : seq_q - seq_k].any()


def test_rows_that_see_nothing_ignore_nan_values(backend):
    q, k, v = random_inputs("bf16", seq_q=5, seq_k=2)
    v[...] = np.nan
    placed = map(backend.place, (q, k, v))
    out = backend.download(tileattn.attention(*placed, causal=True, config=backend.family))
    assert not out[:, :3].any()
    assert np.isnan(out[:, 3:]).all()


@pytest.mark.parametrize("dim", [64, 59])
@pytest.mark.parametrize("axis", ["batch", "seq_q", "seq_k", "heads"])
def test_empty_tensors(backend, causal, axis, dim):
    inputs = random_inputs("bf16", dim=dim, **{axis: 0})
    assert not backend.check(*inputs, causal=causal).any()


@pytest.mark.parametrize("dim", [64, 40])
def test_garbage_past_the_end(backend, causal, dim):
    def amid_nan(array):
        batch, seq, heads, _ = array.shape
        view = guarded((batch, seq + 130, heads, dim + 32), array.dtype)[:, 1 : seq + 1, :, :dim]
        view[...] = array
        return view

    inputs = random_inputs("bf16" if causal else "fp16", dim=dim)
    clean = backend.check(*inputs, causal=causal)
    np.testing.assert_array_equal(backend.check(*map(amid_nan, inputs), causal=causal), clean)


def test_nan_in_a_query_reaches_only_its_row(backend, dtype, causal):
    q, k, v = random_inputs(dtype)
    q[1, 37, 0, 5] = np.nan
    assert np.isnan(backend.check(q, k, v, causal=causal)).sum() == v.shape[-1]


def test_nan_in_a_key_reaches_the_rows_that_see_it(backend, dtype, causal):
    q, k, v = random_inputs(dtype)
    k[1, 57, 0, 5] = np.nan
    rows = 90 - 57 if causal else 70
    assert np.isnan(backend.check(q, k, v, causal=causal)).sum() == rows * v.shape[-1]

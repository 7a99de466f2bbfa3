"""Values and layouts that have broken other libraries' backward, on every back end."""

import numpy as np
import pytest
from backends import guarded, packed_inputs, random_inputs, random_upstream
from features import ALL_PACKED_TRAINING_FEATURES, ALL_TRAINING_FEATURES, draw_options


def assert_same(gradients, expected):
    assert gradients.keys() == expected.keys()
    for name, gradient in gradients.items():
        np.testing.assert_array_equal(gradient, expected[name], name)


@pytest.mark.parametrize("size", [32, 2**16])
@pytest.mark.parametrize("winner", [0, 199])
def test_one_dominant_key_among_hugely_negative_scores(backend, size, winner):
    q, k, v = random_inputs("bf16", seq_k=200)
    q[...], k[...], k[:, winner] = size, -size * 17 / 16, -size
    # Sums of whole numbers are exact in any order, so that the true zeros can be met.
    d_out, v = np.rint(random_upstream(q, v)[0]), np.rint(v)
    gradients = backend.check_backward(q, k, v, d_out, extreme=True)
    np.testing.assert_array_equal(gradients["d_v"][:, winner], d_out.astype(np.float32).sum(axis=1))


def test_very_negative_logits_with_a_ragged_last_tile(backend, causal):
    q, k, v = random_inputs("bf16", batch=1, seq_k=700)
    q[..., 0], k[..., 0] = 30, -40
    backend.check_backward(q, k, v, causal=causal, extreme=True)


def test_scores_far_beyond_the_softcap(hardware):
    q, k, v = random_inputs("bf16", seq_k=200)
    q[...], k[...] = 32, -32  # scores of -8192, and of 8192 for every third key of one sample
    k[0, ::3] = 32
    hardware.check_backward(q, k, v, softcap=30.0, extreme=True)


@pytest.mark.parametrize("softcap", [1e-3, 50.0, 1e12])
def test_softcaps_of_any_size(hardware, softcap):
    hardware.check_backward(*random_inputs("bf16"), softcap=softcap, extreme=softcap < 1)


@pytest.mark.parametrize("scale", [0, -0.125, 1.0])
@pytest.mark.parametrize("features", [["causal"], ["mask"]], ids="+".join)
def test_unusual_scale(hardware, features, scale):
    inputs = random_inputs("bf16", seq_k=200)
    hardware.check_backward(*inputs, scale=scale, **draw_options(features, *inputs))


@pytest.mark.parametrize("sink", [-np.inf, -1e30, 200, 1e30])
def test_sinks_of_any_size(hardware, sink):
    q, k, v = random_inputs("bf16", seq_q=150)  # the first 60 rows have nothing but the sink
    d_out, d_lse = random_upstream(q, v)
    sinks = np.array([sink, 1], np.float32)
    hardware.check_backward(q, k, v, d_out, d_lse=d_lse, causal=True, sinks=sinks)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(5, 2), (300, 70)])
def test_rows_that_see_nothing(backend, seq_q, seq_k):
    q, k, v = random_inputs("bf16", seq_q=seq_q, seq_k=seq_k)
    d_out, d_lse = random_upstream(q, v)
    gradients = backend.check_backward(q, k, v, d_out, d_lse=d_lse, causal=True)
    assert not gradients["d_q"][:, : seq_q - seq_k].any()


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_rows_and_keys_that_are_hidden_altogether(hardware, name):
    keeps = np.ones((70, 90), bool)
    keeps[7], keeps[:, 11] = False, False
    hiding = keeps if name == "mask" else np.where(keeps, 0, -np.inf).astype(np.float32)
    gradients = hardware.check_backward(*random_inputs("bf16"), **{name: hiding})
    assert not gradients["d_q"][:, 7].any()
    assert not gradients["d_k"][:, 11].any()
    assert not gradients["d_v"][:, 11].any()


@pytest.mark.parametrize("window", [(0, 0), (1, 0), (1000, 1000), (20, 3)], ids=str)
@pytest.mark.parametrize(("seq_q", "seq_k"), [(70, 300), (300, 70)])
def test_window_edges(hardware, window, seq_q, seq_k):
    inputs = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=seq_k)
    hardware.check_backward(*inputs, window=window)


@pytest.mark.parametrize("dim", [64, 59])
@pytest.mark.parametrize("axis", ["batch", "seq_q", "seq_k", "heads"])
def test_empty_tensors(backend, axis, dim):
    gradients = backend.check_backward(*random_inputs("bf16", dim=dim, **{axis: 0}))
    assert not any(gradient.any() for gradient in gradients.values())


@pytest.mark.parametrize("axis", ["batch", "seq_q", "seq_k"])
def test_empty_tensors_with_a_bias_and_sinks(hardware, axis):
    q, k, v = random_inputs("bf16", **{axis: 0})
    d_out, d_lse = random_upstream(q, v)
    options = {"bias": np.ones((2, 1, 1), np.float32), "sinks": np.ones(2, np.float32)}
    hardware.check_backward(q, k, v, d_out, d_lse=d_lse, **options)


@pytest.mark.parametrize(
    ("lengths_q", "lengths_k"), [([0, 0, 900], [0, 1, 2000]), ([0, 0], [3, 70]), ([5, 0], [0, 0])]
)
def test_empty_sequences(hardware, lengths_q, lengths_k):
    inputs, packing = packed_inputs("bf16", lengths_q, lengths_k, heads=1)
    hardware.check_backward(*inputs, **packing)


def test_garbage_outside_the_key_range(backend):
    q, k, v = random_inputs("fp16", batch=3, seq_k=300, kv_heads=1, dim=128)
    options = draw_options(ALL_TRAINING_FEATURES, q, k, v)
    options["key_range"] = np.array([[3, 150], [140, 1000], [9, 9]], np.int32)
    clean = backend.check_backward(q, k, v, **options)
    keys, (starts, ends) = np.arange(300), options["key_range"].T[..., None]
    outside = (keys < starts) | (keys >= ends)
    assert not clean["d_k"][outside].any()
    assert not clean["d_v"][outside].any()
    k[outside] = v[outside] = np.nan
    assert_same(backend.run_backward(q, k, v, random_upstream(q, v)[0], **options), clean)


def test_garbage_around_the_packed_sequences(backend):
    (q, k, v), _ = packed_inputs("bf16", [400], kv_heads=1, dim=128)
    d_out, _ = random_upstream(q, v)
    for array in (q, k, v, d_out):
        array[:5] = array[250:] = np.nan
    offsets = np.array([5, 140, 250], np.int32)
    options = draw_options(ALL_PACKED_TRAINING_FEATURES, q, k, v, batch=2)
    gradients = backend.check_backward(
        q, k, v, d_out, cu_seqlens_q=offsets, cu_seqlens_k=offsets, **options
    )
    for name in ("d_q", "d_k", "d_v"):
        assert not gradients[name][:5].any()
        assert not gradients[name][250:].any()


def test_nan_stays_in_its_packed_sequence(backend):
    (q, k, v), packing = packed_inputs("bf16", [70, 100, 90])
    d_out, _ = random_upstream(q, v)
    options = {**packing, "causal": True, "deterministic": True}
    clean = backend.check_backward(q, k, v, d_out, **options)
    for array in (q, k, v, d_out):
        array[70:170] = np.nan
    for name, gradient in backend.run_backward(q, k, v, d_out, **options).items():
        clean[name][70:170] = np.nan
        np.testing.assert_array_equal(gradient.astype(float), clean[name].astype(float), name)


def test_offsets_beyond_the_tensors_are_clamped(hardware):
    inputs, _ = packed_inputs("bf16", [200])
    offsets = np.array([-7, 150, 2**32 + 5])
    hardware.check_backward(*inputs, cu_seqlens_q=offsets, cu_seqlens_k=offsets)


def test_nan_in_a_query_reaches_only_its_row_and_its_heads_keys(backend):
    q, k, v = random_inputs("bf16")
    q[1, 37, 0, 5] = np.nan
    gradients = backend.run_backward(q, k, v, random_upstream(q, v)[0])
    for name, rows in [("d_q", 37), ("d_k", slice(None)), ("d_v", slice(None))]:
        expected = np.zeros(gradients[name].shape, bool)
        expected[1, rows, 0] = True
        np.testing.assert_array_equal(np.isnan(gradients[name]), expected, name)


def amid_nan(array):
    batch, seq, heads, dim = array.shape
    return guarded((batch, seq + 130, heads, dim + 32), array.dtype)[:, 1 : seq + 1, :, :dim]


LAYOUTS = {
    "amid NaN": amid_nan,
    "transposed": lambda x: np.empty_like(x.swapaxes(1, 2), order="C").swapaxes(1, 2),
    "fused": lambda x: guarded((*x.shape[:2], 3, *x.shape[2:]), x.dtype)[:, :, 1],
    "off by one": lambda x: guarded(x.shape, x.dtype, shift=1),
    "spaced": lambda x: guarded((*x.shape, 2), x.dtype)[..., 0],
    "reversed": lambda x: np.empty_like(x)[:, ::-1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout):
    q, k, v = random_inputs("bf16")
    d_out, d_lse = random_upstream(q, v)
    views = [LAYOUTS[layout](array) for array in (q, k, v, d_out)]
    for view, array in zip(views, (q, k, v, d_out), strict=True):
        view[...] = array
    backend.check_backward(*views, d_lse=np.asfortranarray(d_lse), causal=True)


@pytest.mark.parametrize("axis", range(4))
def test_upstream_gradients_of_stride_zero(backend, axis):
    q, k, v = random_inputs("bf16")
    d_out, d_lse = random_upstream(q, v)
    d_out = np.broadcast_to(d_out.take([0], axis), d_out.shape)
    d_lse = np.broadcast_to(d_lse.take([0], axis % 3), d_lse.shape)
    backend.check_backward(q, k, v, d_out, d_lse=d_lse)


def test_keys_and_values_of_stride_zero(backend):
    q, k, v = random_inputs("bf16")
    k, v = (np.broadcast_to(array[:1, :, :1], array.shape) for array in (k, v))
    backend.check_backward(q, k, v)

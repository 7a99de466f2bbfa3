"""`attention` with up to 64 keys, which a GPU gives to the short family.

A kernel is compiled for each dtype, width, block of keys and set of features. So the emulated
cases share a few, most of them for 49 tokens of 32 columns in bf16.
"""

import ml_dtypes
import numpy as np
import pytest
from backends import (
    DeviceArrayBackend,
    attention_backward,
    forward_and_save,
    guarded,
    last_bank_conflicts,
    random_inputs,
    random_upstream,
)
from features import ALL_FEATURES, ALL_TRAINING_FEATURES, draw_options
from reference import judge, judge_gradients
from test_features import EACH_FEATURE

from tileattn import _core

KEYS = np.arange(49)
PADDING = np.stack([KEYS < 20, (KEYS >= 9) & (KEYS % 7 != 0), KEYS != 48])


def short_inputs(dtype="bf16", **shape):
    """Nine heads in all, which leave some warps of the last thread block idle."""
    return random_inputs(
        dtype, **{"batch": 3, "seq_q": 49, "seq_k": 49, "heads": 3, "dim": 32} | shape
    )


def with_first_kernel(function, *arguments, **options):
    results = []
    plans = _core.logged_plans(lambda: results.append(function(*arguments, **options)))
    return results[0], plans[0].kernels[0]


def on_short_kernel(function, *arguments, **options):
    """The function's result. Asserts that its forward pass ran in the short family."""
    result, kernel = with_first_kernel(function, *arguments, **options)
    assert kernel.startswith("tileattn_short_forward")
    return result


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"seq_k": 65}, {}),
        ({}, {"config": "ampere"}),
        ({}, {"batch_invariant": True, "bias": np.zeros((1, 1, 1, 1), np.float32)}),
    ],
)
def test_other_calls_stay_with_the_tiled_families(gpu, shape, options):
    inputs = short_inputs(dim=64, **shape)
    assert "short" not in with_first_kernel(gpu.run, *inputs, **options)[1]


def test_every_length(gpu, causal):
    for length in range(1, 65):
        inputs = short_inputs(batch=1, seq_q=length, seq_k=length, seed=length)
        on_short_kernel(gpu.check, *inputs, causal=causal)


@pytest.mark.parametrize(
    ("seq_q", "seq_k"), [(1, 64), (64, 1), (17, 48), (50, 16), (33, 31), (700, 50)]
)
def test_more_or_fewer_queries_than_keys(gpu, causal, seq_q, seq_k):
    on_short_kernel(gpu.check, *short_inputs(seq_q=seq_q, seq_k=seq_k), causal=causal)


@pytest.mark.parametrize(
    ("dim", "dim_v", "seq_k"),
    [(64, 64, 16), (59, 40, 16), (8, 64, 9), (96, 96, 40), (72, 80, 48), (128, 128, 64)],
)
def test_widths_and_groups(gpu, dim, dim_v, seq_k):
    shape = {"seq_q": 13, "seq_k": seq_k, "heads": 6, "kv_heads": 2, "dim": dim, "dim_v": dim_v}
    on_short_kernel(gpu.check, *short_inputs("fp16", **shape))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 96, 128])
@pytest.mark.parametrize("seq_k", [16, 30, 47, 64])
def test_every_kernel_on_a_full_gpu(cuda, dim, seq_k):
    inputs = short_inputs(batch=700, seq_q=16, seq_k=seq_k, heads=5, dim=dim)
    on_short_kernel(cuda.check, *inputs)


def test_strides(gpu):
    q, k, v = short_inputs(kv_heads=1)
    heads_first = q.swapaxes(1, 2).copy().swapaxes(1, 2)
    out = guarded((3, 49, 3, 48), q.dtype)[..., 8:40]
    on_short_kernel(gpu.check, heads_first, k[:, ::-1], np.broadcast_to(v[:1], v.shape), out=out)


@pytest.mark.parametrize("seed", range(8))
def test_all_features_together(gpu, seed):
    inputs = short_inputs("fp16", seq_q=64 - 7 * seed, seq_k=33 + 2 * seed, kv_heads=1, dim=64)
    options = draw_options(ALL_FEATURES, *inputs, seed=seed)
    options["mask"] = options["mask"] & ~np.eye(64 - 7 * seed, 33 + 2 * seed, dtype=bool)
    on_short_kernel(gpu.check, *inputs, **options)


@pytest.mark.gpu
@EACH_FEATURE
def test_a_feature(cuda, features):
    inputs = short_inputs()
    on_short_kernel(cuda.check, *inputs, **draw_options(features, *inputs, seed=1))


@pytest.mark.parametrize("length", [49, 64])
@pytest.mark.parametrize("key_axis", [2, 3])
def test_a_bias_that_the_batch_shares(gpu, length, key_axis):
    bias = np.random.default_rng(0).standard_normal((1, 3, length, length), np.float32)
    bias = bias.swapaxes(key_axis, 3)
    on_short_kernel(gpu.check, *short_inputs(seq_q=length, seq_k=length), bias=bias)


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_scale_that_is_not_positive(gpu, scale):
    on_short_kernel(gpu.check, *short_inputs(), causal=True, scale=scale)


@pytest.mark.parametrize("offset", [-60, -20, 100])
def test_rows_that_see_no_key_or_all(gpu, offset):
    on_short_kernel(gpu.check, *short_inputs(), causal=True, q_offset=offset)


def test_tied_huge_logits_get_equal_probabilities(gpu):
    q, k, v = short_inputs()
    q[...] = k[...] = 2**14
    out, _ = on_short_kernel(gpu.run, q, k, v)
    means = v.astype(float).mean(axis=1, keepdims=True)
    np.testing.assert_allclose(out.astype(float), np.broadcast_to(means, out.shape), atol=2e-3)


@pytest.mark.parametrize("size", [30, 1000])
def test_sharply_peaked_rows(gpu, size):
    q, k, v = short_inputs()
    on_short_kernel(gpu.check, (q * size).astype(q.dtype), k, v, extreme=True)


def test_nan_reaches_only_the_rows_that_use_it(gpu):
    q, k, v = short_inputs()
    q[0, 1, 2, 5] = k[1, 47, 0, 5] = np.nan
    out, lse = on_short_kernel(gpu.run, q, k, v, causal=True)
    judge(q, k, v, out, lse, causal=True)
    assert np.isnan(out).any(axis=-1).sum() == 1 + 2


def hiding(name):
    """Options that hide some keys from all 20 queries, and which keys they leave."""
    of_keys = PADDING[:, None, None]
    of_scores = of_keys & (np.random.default_rng(0).random((3, 3, 20, 49)) < 0.5)
    ranges = np.int32([[0, 30], [17, 49], [9, 9]])
    in_range = (ranges[:, :1] <= KEYS) & (ranges[:, 1:] > KEYS)
    in_window = np.broadcast_to((KEYS >= 6) & (KEYS < 33), PADDING.shape)
    return {
        "causal": ({"causal": True, "q_offset": 0}, np.broadcast_to(KEYS < 20, PADDING.shape)),
        "window": ({"window": (5, 2), "q_offset": np.int32([11] * 3)}, in_window),
        "key_range": ({"window": (60, None), "key_range": ranges}, in_range),
        "key mask": ({"mask": of_keys}, PADDING),
        "key bias": ({"bias": np.where(of_keys, 0, -np.inf).astype(np.float32)}, PADDING),
        "bias": ({"bias": np.where(of_scores, np.cos(KEYS), -np.inf).astype(np.float32)}, PADDING),
        "mask": ({"mask": of_scores}, PADDING),
    }[name]


@pytest.mark.parametrize(
    "name", ["causal", "window", "key_range", "key mask", "key bias", "bias", "mask"]
)
def test_keys_that_no_query_sees_may_hold_anything(gpu, name):
    q, k, v = short_inputs(seq_q=20, kv_heads=1)
    options, is_visible = hiding(name)
    clean = on_short_kernel(gpu.check, q, k, v, **options)
    for garbage in np.nan, np.inf, ml_dtypes.finfo(k.dtype).max:
        k[~is_visible] = v[~is_visible, :, 31] = garbage
        np.testing.assert_array_equal(gpu.run(q, k, v, **options)[0], clean)


@pytest.mark.parametrize("query", [0, 30, 48])
def test_a_key_that_one_query_sees_is_kept_whatever_it_holds(gpu, query):
    q, k, v = short_inputs(kv_heads=1)
    mask = np.broadcast_to(KEYS != 40, (3, 3, 49, 49)).copy()
    mask[:, 1, query] = KEYS == 40
    v[:, 40] = 2.0**70
    out, _ = on_short_kernel(gpu.run, q, k, v, mask=mask)
    np.testing.assert_array_equal(out[:, query, 1], v[:, 40, 0])


def test_a_sequence_has_the_same_bits_in_any_batch(gpu):
    q, k, v = short_inputs(batch=7)
    together = on_short_kernel(gpu.run, q, k, v)
    for result, alone in zip(together, gpu.run(q[4:5], k[4:5], v[4:5]), strict=True):
        np.testing.assert_array_equal(result[4:5], alone)


@pytest.mark.parametrize("seq_q", [5, 64])
def test_a_tiled_backward_after_its_forward(gpu, seq_q):
    q, k, v = short_inputs(seq_q=seq_q, dim=64)
    d_out, _ = random_upstream(q, v)
    *inputs, placed_d_out = map(gpu.place, (q, k, v, d_out))
    *results, saved = on_short_kernel(forward_and_save, *inputs)
    gradients = attention_backward(*inputs, *results, placed_d_out, saved=saved, config="ampere")
    downloaded = {name: gpu.download(getattr(gradients, name)) for name in ("d_q", "d_k", "d_v")}
    judge_gradients(q, k, v, d_out, downloaded)


def test_the_backward_with_all_features_and_dropout(gpu):
    inputs = short_inputs("fp16", seq_q=30, seq_k=29, kv_heads=1, dim=128)
    options = draw_options(ALL_TRAINING_FEATURES, *inputs, seed=2)
    on_short_kernel(gpu.check_backward, *inputs, **options)


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("dtype", "dim", "seq_k"),
    [("bf16", 32, 49), ("fp16", 64, 16), ("fp16", 96, 48), ("fp16", 128, 64)],
)
def test_there_is_no_bank_conflict(dtype, dim, seq_k):
    inputs = short_inputs(dtype, seq_q=32, seq_k=seq_k, dim=dim)
    on_short_kernel(DeviceArrayBackend().check, *inputs)
    assert last_bank_conflicts() == 0

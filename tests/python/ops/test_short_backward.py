"""The gradients of sequences with up to 64 keys, which a GPU gives to the short family.

As in test_short_sequences.py, the emulated cases share a few kernels.
"""

import ml_dtypes
import numpy as np
import pytest
import reference
from backends import (
    DeviceArrayBackend,
    attention_backward,
    forward_and_save,
    last_bank_conflicts,
    made_alike,
    random_upstream,
)
from features import ALL_TRAINING_FEATURES, draw_options
from test_backward import FEW_FEATURES, check_with_d_lse, joined
from test_backward_hard_inputs import LAYOUTS, assert_same
from test_backward_precision import LOWEST, check_no_worse_than_plain_attention, relative_errors
from test_short_sequences import hiding, short_inputs

from tileattn import _core


def with_last_kernels(function, *arguments, **options):
    results = []
    plans = _core.logged_plans(lambda: results.append(function(*arguments, **options)))
    return results[0], [name.removeprefix("tileattn_") for name in plans[-1].kernels]


def on_short_kernel(function, *arguments, **options):
    """The function's result. Asserts that its last backward pass ran in the short family."""
    result, (first, *others) = with_last_kernels(function, *arguments, **options)
    assert first.startswith("short_backward")
    assert all(name.startswith("sum_partials") for name in others)
    return result


def random_bias(shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(dtype)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ({"seq_k": 65}, {}),
        ({"batch": 1, "heads": 1, "seq_q": 2000}, {}),
        ({}, {"config": "ampere"}),
        ({}, {"batch_invariant": True}),
        ({}, {"bias": random_bias(49, ml_dtypes.bfloat16)}),
    ],
)
def test_other_calls_stay_with_the_tiled_families(gpu, shape, options):
    q, k, v = short_inputs(dim=64, **shape)
    _, kernels = with_last_kernels(gpu.run_backward, q, k, v, random_upstream(q, v)[0], **options)
    assert kernels[0].startswith("prepare_backward")


def test_every_length(gpu, causal):
    for length in range(1, 65):
        inputs = short_inputs(batch=1, seq_q=length, seq_k=length, seed=length)
        on_short_kernel(gpu.check_backward, *inputs, causal=causal, lucky=length < 4)


@pytest.mark.parametrize(
    ("seq_q", "seq_k"), [(1, 64), (40, 1), (17, 48), (50, 16), (33, 31), (130, 49)]
)
def test_more_or_fewer_queries_than_keys(gpu, causal, seq_q, seq_k):
    inputs = short_inputs(seq_q=seq_q, seq_k=seq_k)
    on_short_kernel(check_with_d_lse, gpu, inputs, causal=causal)


@pytest.mark.parametrize("seq_k", [9, 32, 40])
@pytest.mark.parametrize(("dim", "dim_v"), [(59, 40), (8, 64), (72, 96)])
def test_widths_and_groups(gpu, dim, dim_v, seq_k):
    inputs = short_inputs("fp16", seq_q=13, seq_k=seq_k, heads=4, kv_heads=2, dim=dim, dim_v=dim_v)
    on_short_kernel(gpu.check_backward, *inputs)


@pytest.mark.parametrize(("seq_q", "kv_heads"), [(49, 2), (49, 1), (70, 1)])
def test_a_block_takes_several_sequences(gpu, seq_q, kv_heads):
    batch = 4 * _core.Gpu.present(0).sm_count + 3
    inputs = short_inputs(batch=batch, seq_q=seq_q, heads=2, kv_heads=kv_heads)
    on_short_kernel(check_with_d_lse, gpu, inputs, sinks=np.float32([1, 4]))


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [32, 64, 96, 128])
@pytest.mark.parametrize("seq_k", [16, 30, 47, 64])
@pytest.mark.parametrize("has_bias", [False, True])
def test_every_kernel_on_a_full_gpu(cuda, has_bias, dim, seq_k):
    if dim * seq_k > 64 * 64 and _core.Gpu.present(0).architecture not in ("sm_80", "sm_90a"):
        pytest.skip("the tiles may not fit this GPU's shared memory")
    inputs = short_inputs(batch=700, seq_q=seq_k, seq_k=seq_k, heads=5, dim=dim)
    options = {"bias": random_bias((5, seq_k, seq_k))} if has_bias else {}
    gradients = on_short_kernel(cuda.check_backward, *inputs, **options)
    d_out, _ = random_upstream(inputs[0], inputs[2])
    assert_same(cuda.run_backward(*inputs, d_out, **options), gradients)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(gpu, layout):
    q, k, v = short_inputs()
    d_out, d_lse = random_upstream(q, v)
    views = [LAYOUTS[layout](array) for array in (q, k, v, d_out)]
    for view, array in zip(views, (q, k, v, d_out), strict=True):
        view[...] = array
    on_short_kernel(gpu.check_backward, *views, d_lse=np.asfortranarray(d_lse))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("kv_heads", [1, 2])
def test_all_features_together(gpu, kv_heads, seed):
    seq_q, seq_k = 64 - 7 * seed, 33 + 2 * seed
    inputs = short_inputs("fp16", seq_q=seq_q, seq_k=seq_k, heads=2, kv_heads=kv_heads, dim=64)
    options = draw_options(ALL_TRAINING_FEATURES, *inputs, seed=seed)
    options["mask"] = options["mask"] & ~np.eye(seq_q, seq_k, dtype=bool)
    options["bias"] = random_bias((3 if seed == 7 else 1, 1 + seed % 2, seq_q, seq_k), np.float16)
    on_short_kernel(check_with_d_lse, gpu, inputs, **options)


@pytest.mark.gpu
@pytest.mark.parametrize("features", FEW_FEATURES, ids="+".join)
def test_a_feature(cuda, features):
    inputs = short_inputs()
    options = draw_options(features, *inputs, seed=1)
    if "bias" in options:
        options["bias"] = random_bias((3, 49, 49), options["bias"].dtype)
    on_short_kernel(check_with_d_lse, cuda, inputs, **options)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("kv_heads", [1, 2])
@pytest.mark.parametrize("axes", [(1, 2), (1, 1), (21, 1), (21, 2)], ids=str)
def test_a_bias_gradient_is_summed_over_sequences_and_heads(gpu, axes, kv_heads, dtype):
    inputs = short_inputs(batch=21, heads=2, kv_heads=kv_heads)
    on_short_kernel(gpu.check_backward, *inputs, bias=random_bias((*axes, 49, 49), dtype))


@pytest.mark.parametrize("length", [49, 64])
def test_a_bias_that_is_transposed_or_expanded(gpu, length):
    inputs, bias = short_inputs(seq_q=length, seq_k=length), random_bias((3, length, length))
    for view in bias, bias.swapaxes(1, 2), np.broadcast_to(bias, (3, *bias.shape)):
        on_short_kernel(gpu.check_backward, *inputs, bias=view)


def test_one_sequence_needs_no_final_sum(gpu):
    inputs = short_inputs(batch=1, seq_q=16)
    options = {"bias": random_bias((3, 16, 49)), "sinks": np.float32([0, 1, 2])}
    assert len(with_last_kernels(gpu.check_backward, *inputs, **options)[1]) == 1


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_scale_that_is_not_positive(gpu, scale):
    on_short_kernel(gpu.check_backward, *short_inputs(), causal=True, scale=scale)


@pytest.mark.parametrize("offset", [-60, -20])
def test_rows_that_see_nothing(gpu, offset):
    gradients = on_short_kernel(check_with_d_lse, gpu, short_inputs(), causal=True, q_offset=offset)
    assert not gradients["d_q"][:, :-offset].any()


@pytest.mark.parametrize("sink", [-np.inf, -1e30, 200, 1e30])
def test_sinks_of_any_size(gpu, sink):
    options = {"causal": True, "q_offset": -9, "sinks": np.float32([sink, 1, 8])}
    on_short_kernel(check_with_d_lse, gpu, short_inputs(), **options)


@pytest.mark.parametrize("size", [32, 2**16])
def test_a_dominant_key_gets_all_the_probability(gpu, size):
    q, k, v = short_inputs(dim=64)
    q[...], k[...], k[:, 30] = size, -size * 17 / 16, -size
    # Sums of whole numbers are exact in any order, so that the true zeros can be met.
    d_out, v = np.rint(random_upstream(q, v)[0]), np.rint(v)
    gradients = on_short_kernel(gpu.check_backward, q, k, v, d_out, extreme=True)
    np.testing.assert_array_equal(gradients["d_v"][:, 30], d_out.astype(np.float32).sum(axis=1))


@pytest.mark.parametrize("size", [4, 1024, 1e15])
def test_tied_large_logits_share_the_gradient(gpu, causal, size):
    q, k, v = short_inputs()
    q[...] = k[...] = size
    d_out, _ = random_upstream(q, v)
    gradients = on_short_kernel(gpu.run_backward, q, k, v, d_out, causal=causal)
    uniform = reference.gradients(0 * q, 0 * k, v, d_out, causal=causal)
    assert relative_errors(gradients, {"d_v": uniform["d_v"]})["d_v"] < 5e-3
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


@pytest.mark.parametrize("fill", [-1e9, LOWEST])
def test_a_causal_mask_of_finite_numbers_with_left_padding(gpu, fill):
    is_token = np.arange(49) >= np.reshape([20, 7, 0], (3, 1, 1, 1))
    bias = np.where(np.tri(49, dtype=bool) & is_token, 0, fill).astype(np.float32)
    sinks = np.float32([fill, 0, -np.inf])
    on_short_kernel(gpu.check_backward, *short_inputs(), bias=bias, sinks=sinks)


@pytest.mark.parametrize("size", [30, 150])
def test_sharply_peaked_rows(gpu, size):
    q, k, v = short_inputs()
    on_short_kernel(gpu.check_backward, (q * size).astype(q.dtype), k, v, gaussian=False)


def test_alike_tokens(gpu, causal):
    on_short_kernel(check_no_worse_than_plain_attention, gpu, short_inputs(), causal=causal)


def test_nan_in_a_query_reaches_only_its_row_and_its_heads_keys_in_range(gpu):
    q, k, v = short_inputs(batch=9)
    q[1, 37, 0, 5] = np.nan
    options = {"window": (60, None), "key_range": np.int32([[17, 40]] * 9)}
    gradients = on_short_kernel(gpu.run_backward, q, k, v, random_upstream(q, v)[0], **options)
    for name, rows in [("d_q", 37), ("d_k", slice(17, 40)), ("d_v", slice(17, 40))]:
        is_nan = np.isnan(gradients[name])
        assert is_nan[1, rows, 0].all()
        assert is_nan.sum() == is_nan[1, rows, 0].size


@pytest.mark.parametrize("name", ["causal", "window", "key_range", "key mask", "bias", "mask"])
def test_keys_that_no_query_sees_may_hold_anything(gpu, name):
    q, k, v = short_inputs(seq_q=20, kv_heads=1)
    options, is_visible = hiding(name)
    clean = on_short_kernel(gpu.check_backward, q, k, v, **options)
    assert not clean["d_k"][~is_visible].any()
    assert not clean["d_v"][~is_visible].any()
    for garbage in np.nan, np.inf, ml_dtypes.finfo(k.dtype).max:
        k[~is_visible] = v[~is_visible, :, 31] = garbage
        assert_same(gpu.run_backward(q, k, v, random_upstream(q, v)[0], **options), clean)


@pytest.mark.parametrize("size", [1, 30, 2**16])
@pytest.mark.parametrize("options", [{}, {"q_offset": -9, "sinks": np.float32([-3, 1, 9])}])
def test_the_output_of_a_call_with_all_keys_is_not_read(gpu, options, size):
    """It would be if rounding made the probabilities look like a part of a merge, which is slow."""
    q, k, v = short_inputs(batch=20)
    d_out, _ = random_upstream(q, v)
    *inputs, d_out = map(gpu.place, ((q * size).astype(q.dtype), k, v, d_out))
    options = gpu.place_options(options | {"causal": True})
    _, lse, saved = forward_and_save(*inputs, **options)
    spoilt = gpu.place(np.full_like(q, np.nan))
    gradients = attention_backward(*inputs, spoilt, lse, d_out, saved=saved, **options)
    assert np.isfinite(gpu.download(gradients.d_q)).all()


def test_the_gradients_of_merged_parts_sum_to_the_whole(gpu, causal):
    q, k, v = short_inputs(seq_k=110)
    d_out, d_lse = random_upstream(q, v)
    out, lse = reference.attention(q, k, v, causal=causal)
    options = {"d_lse": d_lse, "causal": causal}
    merged = out.astype(q.dtype, order="C"), lse.astype(np.float32)
    parts = [
        on_short_kernel(
            gpu.run_backward, q, k[:, keys], v[:, keys], d_out,
            results=merged, q_offset=61 - keys.start, **options,
        )
        for keys in (slice(0, 61), slice(61, 110))
    ]  # fmt: skip
    reference.judge_gradients(q, k, v, d_out, joined(parts), **options)


def test_parts_that_are_given_the_saved_state_of_the_whole(gpu):
    """As in ring attention. Alike tokens show whether the residuals were used."""
    q, k, v = map(made_alike, short_inputs(seq_k=110, dim=64))
    d_out, _ = random_upstream(q, v)
    placed_q, placed_d_out, *keys = map(gpu.place, (q, d_out, k, v))
    *results, saved = forward_and_save(placed_q, *keys)

    def differentiate(rows):
        own = gpu.place(k[:, rows]), gpu.place(v[:, rows])
        d_q, d_k, d_v, *_ = attention_backward(placed_q, *own, *results, placed_d_out, saved=saved)
        return {"d_q": gpu.download(d_q), "d_k": gpu.download(d_k), "d_v": gpu.download(d_v)}

    parts = [on_short_kernel(differentiate, rows) for rows in (slice(0, 61), slice(61, 110))]
    expected = reference.gradients(q, k, v, d_out)
    del expected["d_q"]  # the parts are rounded before they cancel
    assert max(relative_errors(joined(parts), expected).values()) < 5e-3


@pytest.mark.emulated
@pytest.mark.parametrize(
    ("dtype", "dim", "seq_k"),
    [("bf16", 32, 49), ("fp16", 64, 16), ("fp16", 96, 48), ("fp16", 128, 32)],
)
def test_there_is_no_bank_conflict(dtype, dim, seq_k):
    inputs = short_inputs(dtype, seq_q=seq_k, seq_k=seq_k, dim=dim)
    on_short_kernel(DeviceArrayBackend().check_backward, *inputs)
    assert last_bank_conflicts() == 0

"""Attention on e4m3 inputs, against the reference on their dequantised values.

Cases on `backend` keep to a few kernels: bf16 or e4m3 queries, causal, and one set of all features.
"""

import dataclasses

import ml_dtypes
import numpy as np
import pytest
from backends import guarded, memory_of, packed_inputs, random_inputs
from caches import (
    check_paged,
    judge_paged,
    place_cache,
    random_cache,
    random_queries,
    run_paged,
)
from features import ALL_FEATURES, ALL_PACKED_FEATURES, draw_options, draw_scales
from reference import DTYPES, E4M3, judge, to_e4m3
from test_batch_invariance import assert_same_bits
from test_layouts import LAYOUTS

import tileattn

LENGTHS = [300, 77, 520]
STEPS = {"decode": 1, "draft": 4, "prefill": 70, "mixed": [1, 70, 3]}
FORMS = ["number", "scalar", "heads", "sequences"]
EACH_STEP = pytest.mark.parametrize("seq_q", STEPS.values(), ids=STEPS)
EACH_QUERY_DTYPE = pytest.mark.parametrize("q_dtype", ["bf16", "e4m3"])


def fp8_cache(lengths=LENGTHS, page_size=16, **shape):
    return random_cache(lengths, page_size, dtype="e4m3", **shape)


def scales_for(cache, q_dtype="bf16", form="sequences"):
    q, _ = random_queries(cache, 0, dtype=q_dtype)
    return draw_scales(q, len(cache.seqlens_k), cache.k.shape[2], form)


def check_cache(backend, cache, seq_q, q_dtype="bf16", form="sequences", **options):
    check_paged(backend, cache, seq_q, dtype=q_dtype, **scales_for(cache, q_dtype, form) | options)


def dense_case(q_dtype, form="sequences", **shape):
    inputs = random_inputs(q_dtype, kv_dtype="e4m3", heads=4, kv_heads=2, **shape)
    return inputs, draw_scales(inputs[0], 2, 2, form)


def packed_case(q_dtype, **shape):
    shape |= {"kv_dtype": "e4m3", "heads": 4, "kv_heads": 2}
    inputs, offsets = packed_inputs(q_dtype, [70, 0, 9, 130], [90, 5, 200, 130], **shape)
    return inputs, offsets | draw_scales(inputs[0], 4, 2, "sequences")


# A cache


@EACH_STEP
def test_16_bit_queries_on_a_cache(backend, seq_q):
    check_cache(backend, fp8_cache(), seq_q)


def test_e4m3_queries_on_a_cache(backend):
    check_cache(backend, fp8_cache(), STEPS["mixed"], "e4m3")


@EACH_STEP
@pytest.mark.parametrize("page_size", [None, 1, 7, 48, 256])
@EACH_QUERY_DTYPE
def test_page_sizes(hardware, q_dtype, page_size, seq_q):
    check_cache(hardware, fp8_cache(page_size=page_size), seq_q, q_dtype)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_scale(backend, form):
    check_cache(backend, fp8_cache(), STEPS["mixed"], form=form)


@pytest.mark.parametrize("shape", [(1,), (1, 1), (1, 2), (2, 1)], ids=str)
def test_a_scale_is_broadcast(backend, shape):
    scale = np.random.default_rng(0).uniform(0.5, 1.5, shape).astype(np.float32)
    inputs, _ = dense_case("bf16", seq_q=3, seq_k=40)
    given, whole = (
        backend.run(*inputs, k_scale=form, v_scale=form)
        for form in (scale, np.broadcast_to(scale, (2, 2)).copy())
    )
    assert_same_bits(given, whole, shape)


def test_the_default_scale_is_one(backend):
    check_paged(backend, fp8_cache(), STEPS["mixed"])


@pytest.mark.parametrize(
    ("dim", "dim_v"), [(16, 16), (80, 48), (96, 96), (128, 128), (192, 128), (256, 256), (512, 512)]
)
@pytest.mark.parametrize("q_dtype", ["fp16", "bf16", "e4m3"])
def test_head_dims(hardware, q_dtype, dim, dim_v):
    check_cache(hardware, fp8_cache(dim=dim, dim_v=dim_v), STEPS["mixed"], q_dtype)


@pytest.mark.parametrize("group", [1, 3, 8, 20])
@pytest.mark.parametrize("seq_q", [1, 4])
def test_long_requests_with_each_group(hardware, seq_q, group):
    check_cache(hardware, fp8_cache([5000, 1, 1500], dim=128, fused=True), seq_q, group=group)


def test_all_features_on_a_cache(backend):
    cache = fp8_cache(dim=128)
    q, _ = random_queries(cache, STEPS["mixed"], dtype="fp16")
    options = draw_options(ALL_PACKED_FEATURES, q, np.empty((sum(LENGTHS), 0, 0)), None, batch=3)
    check_cache(backend, cache, STEPS["mixed"], "fp16", causal=False, **options)


@pytest.mark.parametrize("feature", ["left", "softcap", "alibi", "sinks"])
@EACH_QUERY_DTYPE
def test_each_feature_on_a_cache(hardware, q_dtype, feature):
    cache = fp8_cache(dim=128)
    q, _ = random_queries(cache, STEPS["mixed"], dtype=q_dtype)
    options = draw_options([feature], q, np.empty((sum(LENGTHS), 0, 0)), None, batch=3)
    check_cache(hardware, cache, STEPS["mixed"], q_dtype, **options)


# Values


@pytest.mark.parametrize("seq_q", [1, 70])
def test_every_e4m3_value_is_widened_exactly(backend, seq_q):
    """A row that sees one key gives its value."""
    cache = fp8_cache([1, 1])
    numbers = np.arange(256, dtype=np.uint8).view(E4M3).reshape(2, 2, 64)
    cache.v[cache.page_table[:, 0], 0] = numbers
    q, _ = random_queries(cache, seq_q, group=4)
    out, _ = run_paged(backend, q, cache, causal=True)
    np.testing.assert_array_equal(np.float32(out[:, -1, ::4]), np.float32(numbers))


@pytest.mark.parametrize("q_dtype", ["fp16", "bf16", "e4m3"])
@pytest.mark.parametrize("largest", [448, 0.02], ids=["whole range", "subnormal"])
def test_scales_that_undo_the_size_of_the_stored_numbers(hardware, largest, q_dtype):
    cache = fp8_cache(dim=128)
    for array in (cache.k, cache.v):
        array[...] = to_e4m3(np.float32(array) * largest / 4)
    check_cache(hardware, cache, STEPS["mixed"], q_dtype, k_scale=4 / largest, v_scale=4 / largest)


@pytest.mark.parametrize("zero", [0.0, np.float32([0, 0.7])], ids=["number", "tensor"])
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_a_scale_of_zero(backend, name, zero):
    check_cache(backend, fp8_cache(), STEPS["mixed"], **{name: zero})


@pytest.mark.parametrize(
    "features", [["causal"], ["alibi"], ["softcap"], ["bias", "mask"]], ids=str
)
@pytest.mark.parametrize(("q_dtype", "name"), [("bf16", "k_scale"), ("e4m3", "q_scale")])
def test_a_scale_of_zero_leaves_masks_and_biases_in_force(hardware, q_dtype, name, features):
    inputs, scales = dense_case(q_dtype)
    scales[name][0, 1] = scales[name][1, 0] = 0
    hardware.check(*inputs, **scales, **draw_options(features, *inputs))


@pytest.mark.parametrize("scale", [-0.1, 0.0])
@EACH_QUERY_DTYPE
def test_a_softmax_scale_that_is_not_positive(hardware, q_dtype, scale):
    check_cache(hardware, fp8_cache(), STEPS["mixed"], q_dtype, scale=scale)


@EACH_QUERY_DTYPE
def test_bytes_in_unused_slots_change_no_bit(backend, q_dtype):
    cache = fp8_cache()
    q, options = random_queries(cache, STEPS["mixed"], dtype=q_dtype)
    options |= scales_for(cache, q_dtype) | {"causal": True}
    expected = run_paged(backend, q, cache, **options)
    assert np.isfinite(expected[0]).all()
    unused = [(x.view(np.uint8), np.isnan(x)) for x, _ in map(memory_of, (cache.k, cache.v))]
    for byte in (0x00, 0x7E, 0xFF):
        for memory, is_unused in unused:
            memory[is_unused] = byte
        assert_same_bits(run_paged(backend, q, cache, **options), expected, hex(byte))


@pytest.mark.parametrize("byte", [0x7F, 0xFF], ids=hex)
@pytest.mark.parametrize("name", ["k", "v"])
@EACH_QUERY_DTYPE
def test_nan_in_a_visible_token_reaches_the_rows_that_see_it(backend, q_dtype, name, byte):
    cache = fp8_cache()
    for request, column in enumerate([5, 18, 63]):
        getattr(cache, name).view(np.uint8)[(*cache.slot(request, 3), 1, column)] = byte
    check_cache(backend, cache, STEPS["mixed"], q_dtype)


@pytest.mark.parametrize("entry", [-1, np.inf, np.nan])
@pytest.mark.parametrize(
    ("q_dtype", "name"), [("bf16", "k_scale"), ("bf16", "v_scale"), ("e4m3", "q_scale")]
)
def test_a_bad_scale_entry_raises_or_gives_nan(backend, q_dtype, name, entry):
    cache = fp8_cache()
    q, options = random_queries(cache, STEPS["mixed"], dtype=q_dtype)
    options |= scales_for(cache, q_dtype) | {"causal": True}
    options[name][:2, 1] = entry
    with pytest.raises(ValueError, match=f"{name} is {entry} for sequence 0 and KV head 1"):
        run_paged(backend, q, cache, check=backend.on_gpu, **options)
    if backend.on_gpu:
        out, lse = run_paged(backend, q, cache, **options)
        is_spoilt = np.zeros(out.shape, bool)
        is_spoilt[:71, 4:] = True
        np.testing.assert_array_equal(np.isnan(out), is_spoilt)
        np.testing.assert_array_equal(np.isnan(lse), is_spoilt[..., 0].T)


def test_the_scales_of_a_request_without_queries_may_be_anything(backend):
    cache = fp8_cache()
    scales = scales_for(cache)
    scales["k_scale"][1] = scales["v_scale"][1] = np.nan
    check_cache(backend, cache, [1, 0, 70], **scales)


@EACH_QUERY_DTYPE
def test_batch_invariance_between_prefill_and_decode(hardware, q_dtype):
    cache = fp8_cache([2200, 90], dim=128)
    q, _ = random_queries(cache, 80, dtype=q_dtype)
    options = scales_for(cache, q_dtype, "heads") | {"causal": True, "batch_invariant": True}
    out, lse = run_paged(hardware, q, cache, **options)
    judge_paged(q, cache, out, lse, fp8_mma=hardware.may_use_fp8_mma(q), **options)

    for rows in (slice(79, 80), slice(0, 1), slice(30, 34), slice(5, 45)):
        step = dataclasses.replace(cache, seqlens_k=cache.seqlens_k - 80 + rows.stop)
        results = run_paged(hardware, q[:1, rows], step.of_requests([0]), **options)
        assert_same_bits(results, (out[:1, rows], lse[:1, :, rows]), rows)
    k, v, _ = cache.of_requests([0]).gathered()
    assert_same_bits(hardware.run(q[:1], k[None], v[None], **options), (out[:1], lse[:1]), "dense")


# Dense and packed inputs


@EACH_QUERY_DTYPE
def test_dense(backend, q_dtype):
    inputs, scales = dense_case(q_dtype, seq_q=150, seq_k=400)
    backend.check(*inputs, causal=True, **scales)


@pytest.mark.parametrize(("seq_q", "seq_k"), [(1, 3000), (5, 700), (40, 40), (70, 0), (300, 1100)])
@EACH_QUERY_DTYPE
def test_dense_shapes(hardware, q_dtype, seq_q, seq_k, causal):
    inputs, scales = dense_case(q_dtype, seq_q=seq_q, seq_k=seq_k, dim=128)
    hardware.check(*inputs, causal=causal, **scales)


@pytest.mark.parametrize(("dim", "dim_v"), [(64, 64), (128, 128), (192, 128), (256, 256)])
@EACH_QUERY_DTYPE
def test_packed(hardware, q_dtype, dim, dim_v, causal):
    inputs, options = packed_case(q_dtype, dim=dim, dim_v=dim_v)
    hardware.check(*inputs, causal=causal, **options)


@pytest.mark.parametrize("q_dtype", ["fp16", "bf16", "e4m3"])
def test_all_features_on_dense_inputs(hardware, q_dtype):
    inputs, scales = dense_case(q_dtype, dim=128)
    hardware.check(*inputs, **scales, **draw_options(ALL_FEATURES, *inputs))


def test_e4m3_queries_take_the_dtype_of_out(hardware):
    inputs, scales = dense_case("e4m3")
    logits = {"sinks": np.float16([3, -1, 0, 2]), "alibi_slopes": np.full(4, 0.01, DTYPES["bf16"])}
    out = guarded(inputs[0].shape, np.float16)
    assert hardware.check(*inputs, out=out, **scales, **logits).dtype == np.float16


def test_the_cpu_takes_fp32_queries_and_any_head_dim():
    (q, k, v), scales = dense_case("fp32", dim=59, dim_v=7)
    judge(q, k, v, *tileattn.attention(q, k, v, return_lse=True, **scales), **scales)


# Each kind of array


@pytest.mark.parametrize(("dim", "dim_v"), [(64, 64), (56, 59)])
@EACH_QUERY_DTYPE
def test_new_outputs(framework, q_dtype, dim, dim_v):
    inputs, scales = dense_case(q_dtype, dim=dim, dim_v=dim_v, seq_q=150, seq_k=400)
    placed = [*map(framework.place, inputs)], framework.place_options(scales)
    results = tileattn.attention(*placed[0], causal=True, return_lse=True, **placed[1])
    out, lse = map(framework.download, results)
    assert out.dtype == DTYPES["bf16"]
    judge(*inputs, out, lse, causal=True, fp8_mma=framework.may_use_fp8_mma(inputs[0]), **scales)


@pytest.mark.parametrize("layout", [name for name in LAYOUTS if name != "reversed"])
@EACH_QUERY_DTYPE
def test_layout_changes_no_bit(framework, q_dtype, layout):
    inputs, scales = dense_case(q_dtype, seq_q=150, seq_k=400)
    expected = framework.run(*inputs, causal=True, **scales)
    q, k, v, out = (LAYOUTS[layout](*x.shape, x.dtype) for x in (*inputs, expected[0]))
    q[...], k[...], v[...] = inputs
    strided = {name: np.asfortranarray(scale) for name, scale in scales.items()}
    assert_same_bits(framework.run(q, k, v, out=out, causal=True, **strided), expected, layout)


@pytest.mark.parametrize(
    ("shape", "message"), [((3, 16, 2, 72), "multiple of 16"), ((3, 16, 2, 64), "multiples of 16")]
)
def test_a_gpu_refuses_a_cache_whose_rows_do_not_start_on_16_bytes(gpu, shape, message):
    cache = fp8_cache([20])
    cache.k = cache.v = guarded((3, 16, 2, 72), E4M3)[..., : shape[-1]]
    with pytest.raises(ValueError, match=f"k_cache .* cannot be used in place: .*{message}"):
        check_paged(gpu, cache, 1)


def test_what_append_kv_quantised_is_read_back(framework):
    (q, k, v), cache = random_inputs("bf16", batch=3, seq_q=1, seq_k=77), fp8_cache([77] * 3)
    scales = {
        f"{name}_scale": np.abs(np.float32(x)).max(axis=(1, 3)) / 448
        for name, x in [("k", k), ("v", v)]
    }
    _, caches = place_cache(framework, cache)
    options = framework.place_options(cache.paging | scales)
    placed_q, *tokens = map(framework.place, (q, k, v))
    tileattn.append_kv(*caches, *tokens, **options)
    out = np.float32(framework.download(tileattn.attention_paged(placed_q, *caches, **options)))
    unquantised = np.float32(tileattn.attention(q, k, v))
    # Each of K and V is off by 2.7%, and their errors are independent.
    assert np.linalg.norm(out - unquantised) < 0.05 * np.linalg.norm(unquantised)


# Refusals

(Q, K, V), _ = dense_case("fp32")
ALL_FP8 = {"q": to_e4m3(Q)}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": np.float32(K)}, TypeError, "v has dtype e4m3, but k has fp32"),
        ({"v": np.float32(V)}, TypeError, "v has dtype fp32, but k has e4m3"),
        (ALL_FP8 | {"k": Q, "v": Q}, TypeError, "k has dtype fp32, but q has e4m3"),
        ({"k": K.view(np.uint8)}, TypeError, r"k has dtype uint8, .*\.view\(\)"),
        ({"v": V.view(np.int8)}, TypeError, r"v has dtype int8, .*\.view\(\)"),
        ({"k": K.view(ml_dtypes.float8_e5m2)}, TypeError, "float8_e5m2, .*no other FP8 format"),
        ({"q": K.view(ml_dtypes.float8_e4m3fnuz)}, TypeError, "q has dtype float8_e4m3fnuz"),
        ({"q_scale": 1.0}, ValueError, "q_scale is given, but q has dtype fp32"),
        ({"k": Q, "v": Q, "v_scale": 1}, ValueError, "v_scale is given, but v has dtype fp32"),
        ({"k_scale": -0.5}, ValueError, "k_scale is -0.5, but a scale must be 0 or more"),
        ({"k_scale": np.nan}, ValueError, "k_scale is nan"),
        ({"v_scale": 1e39}, ValueError, r"v_scale is 1e\+39"),
        ({"k_scale": True}, TypeError, "k_scale is True, but it must be a real number, a float32"),
        ({"k_scale": [1.0, 1.0]}, TypeError, r"k_scale is \[1.0, 1.0\]"),
        ({"k_scale": np.ones(2)}, TypeError, "k_scale has dtype float64, but it must be float32"),
        ({"k_scale": np.ones((3, 1), "f")}, ValueError, r"k_scale has shape \(3, 1\)"),
        ({"k_scale": np.ones((1, 1, 1), "f")}, ValueError, r"k_scale has shape \(1, 1, 1\)"),
        (ALL_FP8 | {"q_scale": np.ones(4, "f")}, ValueError, r"kv_heads\) = \(2, 2\)"),
        (
            {"v_scale": np.float32([1, -1])},
            ValueError,
            "v_scale is -1 for sequence 0 and KV head 1",
        ),
        ({"dropout": 0.1}, ValueError, "dropout is given, but k has dtype e4m3"),
        ({"out": np.empty(Q.shape, np.float16)}, TypeError, "out has dtype fp16, but q has fp32"),
        (ALL_FP8 | {"out": Q.copy()}, TypeError, "out has dtype fp32, but it must be fp16 or bf16"),
        (ALL_FP8 | {"out": to_e4m3(Q)}, TypeError, "out has dtype float8_e4m3fn"),
        (ALL_FP8 | {"config": tileattn.Config(d_head=64)}, ValueError, "e4m3 and out has bf16"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        tileattn.attention(**{"q": Q, "k": K, "v": V} | change)


@pytest.mark.parametrize("kind", [np.float32, ml_dtypes.bfloat16])
def test_a_numpy_scalar_is_a_number(kind):
    expected = tileattn.attention(Q, K, V, k_scale=0.5, v_scale=2)
    actual = tileattn.attention(Q, K, V, k_scale=kind(0.5), v_scale=np.int64(2))
    np.testing.assert_array_equal(actual, expected)

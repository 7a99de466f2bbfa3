"""GQA folding and split-KV in the Hopper forward. The cost model chooses them, so the shapes here
grow with the GPU, and each case checks that it reached the kernels."""

import numpy as np
import pytest
import reference
from backends import newest_family, packed_inputs, random_inputs, random_upstream
from caches import check_paged, judge_paged, normal, random_cache, random_queries, run_paged
from features import ALL_PACKED_TRAINING_FEATURES, ALL_TRAINING_FEATURES, draw_options

from tileattn import _core


@pytest.fixture
def sms(gpu):
    if newest_family() != "hopper":
        pytest.skip("needs a Hopper GPU")
    gpu.of_family("hopper")  # or the decode kernel would take the smallest cases
    return _core.Gpu.present(0).sm_count


def through(kernels, function, *arguments, **options):
    """Calls the function, whose first call must run a folded kernel and, or not, its combine."""
    results = []
    plan = _core.logged_plans(lambda: results.append(function(*arguments, **options)))[0]
    names = " ".join(plan.kernels)
    assert "folded" in names
    assert ("hopper_combine" in names) == (kernels == "split")
    return results[0]


@pytest.mark.parametrize(
    ("seq_q", "group"), [(9, 8), (16, 2), (17, 3), (30, 4), (16, 7), (40, 8), (12, 20)]
)
def test_a_group_shares_its_tiles(gpu, sms, seq_q, group):
    inputs = random_inputs(
        "bf16", batch=2 * sms, seq_q=seq_q, seq_k=300, heads=2 * group, kv_heads=2
    )
    through("folded", gpu.check, *inputs, causal=True)


@pytest.mark.parametrize(
    ("seq_q", "seq_k", "group", "dim_v"),
    [
        (9, 4000, 1, 64),
        (128, 4096, 1, 64),
        (20, 5001, 3, 40),
        (16, 6000, 8, 8),
        (9, 40000, 1, 64),
        (70, 9000, 2, 256),
    ],
)
def test_few_tiles_split_their_keys(gpu, sms, seq_q, seq_k, group, dim_v):
    inputs = random_inputs(
        "bf16", batch=1, seq_q=seq_q, seq_k=seq_k, heads=group, kv_heads=1, dim_v=dim_v
    )
    through("split", gpu.check, *inputs, causal=True)


@pytest.mark.parametrize("seed", range(12))
def test_a_warp_may_have_rows_of_several_heads(gpu, sms, seed, request):
    if seed >= 6 and request.node.get_closest_marker("emulated"):
        pytest.skip("the emulator is slow, and the first six have every kernel")
    random = np.random.default_rng(seed)
    group, seq_q = int(random.choice([3, 5, 6, 7, 12, 23, 48, 130])), int(random.integers(9, 45))
    kernels, sizes = "folded", {"batch": 3 * sms, "seq_k": 270}
    if seed % 2:
        kernels, sizes = "split", {"batch": 1, "seq_k": 9000}
        seq_q = min(seq_q, 256 // group)
    inputs = random_inputs(
        "fp16", **sizes, seq_q=seq_q, heads=group, kv_heads=1, dim=(32, 64, 128)[seed % 3]
    )
    options = {"window": (sizes["seq_k"] - 20, seed % 3), "sinks": normal(np.float32, group) * 4}
    through(kernels, gpu.check_backward, *inputs, **options)


@pytest.mark.parametrize("is_paged", [False, True])
def test_three_warpgroups_share_a_folded_tile(gpu, sms, is_paged):
    keys = 10_000 + 1200 * sms

    def check():
        if is_paged:
            return check_paged(gpu, random_cache([keys], kv_heads=1), 37, 5)
        inputs = random_inputs("bf16", batch=1, seq_q=37, seq_k=keys, heads=5, kv_heads=1)
        return gpu.check(*inputs, causal=True)

    plan = _core.logged_plans(check)[0]
    assert "folded" in plan.kernels[0]
    assert "_64_192_" in plan.kernels[0]


def long_row():
    return random_inputs("bf16", batch=1, seq_q=20, seq_k=6000, heads=4, kv_heads=1)


@pytest.mark.parametrize("q_offset", [-30, -10, 100, 3000])
def test_rows_that_see_few_keys_or_none(gpu, sms, q_offset):
    through("split", gpu.check, *long_row(), causal=True, q_offset=q_offset)


@pytest.mark.parametrize("is_paged", [False, True])
def test_idle_sms_take_the_remainders_of_a_long_chunk(gpu, sms, is_paged):
    seq_q = 16 * (sms * 3 // 4)
    if is_paged:
        through("split", check_paged, gpu, random_cache([8000], kv_heads=1), seq_q, 8)
    else:
        inputs = random_inputs("bf16", batch=1, seq_q=seq_q, seq_k=8000, heads=8, kv_heads=1)
        through("split", gpu.check, *inputs, causal=True)


def test_keys_outside_the_range_are_never_used(gpu, sms):
    q, k, v = long_row()
    options = {"causal": True, "key_range": np.array([[777, 5001]], np.int32)}
    clean = through("split", gpu.check, q, k, v, **options)
    for array in (k, v):
        array[:, :777] = array[:, 5001:] = np.nan
    np.testing.assert_array_equal(gpu.run(q, k, v, **options)[0], clean)


def test_tied_huge_logits_count_alike_in_all_splits(gpu, sms):
    q, k, v = long_row()
    q[...], k[...] = 300, 300
    through("split", gpu.check, q, k, v, causal=True, extreme=True)


def test_sharp_rows(gpu, sms):
    q, k, v = long_row()
    through("split", gpu.check, (q * 20).astype(q.dtype), k, v, causal=True, gaussian=False)


@pytest.mark.parametrize("seed", range(6))
def test_all_features_on_packed_sequences(gpu, sms, seed):
    kernels, lengths = (
        "folded",
        np.random.default_rng(seed).integers(0, [[30], [300]], (2, 8 * sms)),
    )
    if seed % 2:
        kernels, lengths = "split", [[15, 3], [12000, 200]]
    inputs, packing = packed_inputs("fp16", *lengths, heads=6, kv_heads=1, dim=128, seed=seed)
    options = draw_options(ALL_PACKED_TRAINING_FEATURES, *inputs, batch=len(lengths[0]), seed=seed)
    options["window"] = (10000, options["window"][1])
    packing["cu_seqlens_q"][[0, -1]] += [min(lengths[0][0], 1), -min(lengths[0][-1], 1)]
    through(kernels, gpu.check, *inputs, **packing, **options)


def test_alibi_without_a_causal_mask(gpu, sms):
    slopes = np.float32([0.5, 0.01, 0.001, 0])
    through("split", gpu.check, *long_row(), alibi_slopes=slopes, q_offset=2500)


def test_the_backward_follows_a_folded_forward(gpu, sms):
    q, k, v = random_inputs("bf16", batch=4 * sms, seq_q=20, seq_k=150, heads=3, kv_heads=1)
    through("folded", gpu.check_backward, q, k, v, random_upstream(q, v)[0], causal=True)


@pytest.mark.parametrize(("seq_q", "group", "dim_v"), [(64, 1, 64), (20, 3, 40), (1, 8, 8)])
@pytest.mark.parametrize("sharpness", [1, 6])
def test_the_backward_follows_a_split_forward(gpu, sms, seq_q, group, dim_v, sharpness):
    q, k, v = random_inputs(
        "bf16", batch=1, seq_q=seq_q, seq_k=5000, heads=group, kv_heads=1, dim_v=dim_v
    )
    q = (q * sharpness).astype(q.dtype)
    through("split", gpu.check_backward, q, k, v, causal=True, gaussian=sharpness == 1)


@pytest.mark.parametrize("sharpness", [1, 8])
def test_a_split_forward_saves_what_rounding_drops(gpu, sms, sharpness):
    """Values that share an offset magnify the rounding of the output, and of a dominant P."""
    q, k, v = long_row()
    q, v = (q * sharpness).astype(q.dtype), (v + 30).astype(v.dtype)
    inputs = (q, k, v, random_upstream(q, v)[0])
    split = through("split", gpu.run_backward, *inputs, causal=True)
    whole = gpu.run_backward(*inputs, causal=True, config="ampere")
    exact = reference.gradients(*inputs, causal=True)
    for name in ("d_q", "d_k"):
        errors = [np.linalg.norm(each[name].astype(float) - exact[name]) for each in (split, whole)]
        assert errors[0] < 1.5 * errors[1]


def test_a_split_forward_saves_huge_maxima_exactly(gpu, sms):
    q, k, v = long_row()
    q[...], k[...] = 300, 300
    through("split", gpu.check_backward, q, k, v, causal=True, extreme=True)


@pytest.mark.parametrize("seed", range(6))
def test_all_features_in_training(gpu, sms, seed):
    kernels, sizes = "folded", {"batch": 4 * sms, "seq_q": 14, "seq_k": 150}
    if seed % 2:
        kernels, sizes = "split", {"batch": 1, "seq_q": 19, "seq_k": 9000}
    inputs = random_inputs("bf16", **sizes, heads=6, kv_heads=1, dim=128, seed=seed)
    options = draw_options(ALL_TRAINING_FEATURES, *inputs, seed=seed)
    if seed % 2:
        options |= {"window": (8000, 8000), "key_range": np.int32([[77, 8800]])}
    through(kernels, gpu.check_backward, *inputs, **options)


@pytest.mark.parametrize("name", ["mask", "bias"])
@pytest.mark.parametrize("kernels", ["folded", "split"])
def test_keys_that_an_operand_hides_may_hold_anything(gpu, sms, name, kernels):
    batch, seq_k = (1, 6000) if kernels == "split" else (6 * sms, 200)
    q, k, v = random_inputs("bf16", batch=batch, seq_q=20, seq_k=seq_k, heads=3, kv_heads=1)
    random = np.random.default_rng(0)
    is_visible = (random.random((batch, seq_k)) < 0.8) & (np.arange(seq_k) < 0.6 * seq_k)
    keeps = is_visible[:, None, None] & (random.random((batch, 3, 20, seq_k)) < 0.1)
    options = {name: keeps if name == "mask" else np.where(keeps, 0, -np.inf).astype(q.dtype)}
    clean = through(kernels, gpu.check, q, k, v, **options)
    k[~is_visible], v[~is_visible] = np.nan, np.inf
    np.testing.assert_array_equal(gpu.run(q, k, v, **options)[0], clean)


def test_a_retry_keeps_a_key_that_only_the_last_head_sees(gpu, sms):
    q, k, v = long_row()
    mask = np.broadcast_to(np.arange(6000) != 2345, (1, 4, 20, 6000)).copy()
    mask[0, 3, 7, 2345] = True
    v[0, 2345] = np.nan
    out, _ = through("split", gpu.run, q, k, v, mask=mask)
    assert np.isnan(out[0, 7, 3].astype(np.float32)).all()


@pytest.mark.parametrize("page_size", [None, 1, 16, 24, 64])
def test_a_chunk_on_a_cache(gpu, sms, page_size):
    cache = random_cache([9001, 70], page_size, kv_heads=1)
    through("split", check_paged, gpu, cache, 24, 4)


@pytest.mark.parametrize("place", [0, 33, 69])
def test_one_long_request_is_split_among_more_short_ones_than_a_warp_has_lanes(gpu, sms, place):
    lengths = [request % 5 * 9 for request in range(70)]
    lengths[place] = 32_000
    for _ in range(2):  # the second call needs the counter that the first has cleared
        through("split", check_paged, gpu, random_cache(lengths, kv_heads=1), 9, 4)


# Naming the family keeps the decode kernel in a batch that is too small to need it.
@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("page_size", [16, 3])
def test_chunks_beside_decodes_are_folded_and_split(gpu, sms, page_size, is_named):
    gpu = gpu.of_family("hopper") if is_named else gpu
    cache = random_cache([70, 9001, 0, 300, 5000, 20, 41], page_size, kv_heads=1)
    offsets = np.cumsum([3, 1, 20, 0, 4, 5, 1, 8], dtype=np.int32)
    q = normal(cache.k.dtype, offsets[-1] + 2, 4, 64)
    options = {"causal": True, "cu_seqlens_q": offsets, "sinks": np.float32([3, -1, 0, 9])}
    judge_paged(q, cache, *through("split", run_paged, gpu, q, cache, **options), **options)


@pytest.mark.parametrize("decoded_keys", [1, 900, 5000, 40000])
def test_a_chunk_and_decodes_share_the_gpu_in_any_ratio(gpu, decoded_keys):
    cache = random_cache([decoded_keys, 6000, decoded_keys // 3, *[2] * 20], kv_heads=1)
    named = gpu.of_family("hopper")
    (plan,) = _core.logged_plans(lambda: check_paged(named, cache, [1, 24, *[1] * 21], 4))
    assert "decode" in plan.kernels[0]
    assert "hopper_combine" in plan.kernels[2]


@pytest.mark.parametrize("decoded_keys", [0, 1, 5000])
def test_folded_tiles_take_the_decodes_of_a_small_batch(gpu, decoded_keys):
    context = min(6000, 250 * _core.Gpu.present(0).sm_count)  # small for the GPU at hand
    decoded_keys = min(decoded_keys, context)
    cache = random_cache([decoded_keys, context, decoded_keys // 3, *[2] * 20], kv_heads=1)
    (plan,) = _core.logged_plans(lambda: check_paged(gpu, cache, [1, 24, *[1] * 21], 4))
    assert "folded" in plan.kernels[0]


def test_packed_draft_tokens_of_a_large_group_are_folded(gpu, sms):
    cache = random_cache([5, 0, 700, 16000], kv_heads=1)
    through("split", check_paged, gpu, cache, [8, 1, 3, 8], 8)


def test_a_missing_page_makes_a_split_request_nan(gpu, sms):
    cache = random_cache([9001, 70], kv_heads=1)
    cache.page_table[0, 300] = -1
    out, lse = through("split", run_paged, gpu, random_queries(cache, 24)[0], cache, causal=True)
    assert np.isnan(out[0].astype(np.float32)).all()
    assert np.isnan(lse[0]).all()
    assert np.isfinite(out[1].astype(np.float32)).all()

"""GQA folding and split-KV in the Hopper forward. The cost model chooses them, so the shapes here
grow with the GPU, and each case checks that it reached the kernels."""

import numpy as np
import pytest
from backends import newest_family, packed_inputs, random_inputs, random_upstream
from caches import check_paged, random_cache, random_queries, run_paged
from features import ALL_PACKED_TRAINING_FEATURES, draw_options

from tileattn import _core


@pytest.fixture
def sms(gpu):
    if newest_family() != "hopper":
        pytest.skip("needs a Hopper GPU")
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
    [(9, 4000, 1, 64), (128, 4096, 1, 64), (20, 5001, 3, 40), (16, 6000, 8, 8)],
)
def test_few_tiles_split_their_keys(gpu, sms, seq_q, seq_k, group, dim_v):
    inputs = random_inputs(
        "bf16", batch=1, seq_q=seq_q, seq_k=seq_k, heads=group, kv_heads=1, dim_v=dim_v
    )
    through("split", gpu.check, *inputs, causal=True)


def long_row():
    return random_inputs("bf16", batch=1, seq_q=20, seq_k=6000, heads=4, kv_heads=1)


@pytest.mark.parametrize("q_offset", [-30, -10, 100, 3000])
def test_rows_that_see_few_keys_or_none(gpu, sms, q_offset):
    through("split", gpu.check, *long_row(), causal=True, q_offset=q_offset)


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


def test_batch_invariance_keeps_plain_tiles(gpu, sms):
    (plan,) = _core.logged_plans(lambda: gpu.check(*long_row(), causal=True, batch_invariant=True))
    assert "folded" not in " ".join(plan.kernels)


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


def test_alibi_without_a_causal_mask_starts_each_split_near_the_diagonal(gpu, sms):
    slopes = np.float32([0.5, 0.01, 0.001, 0])
    through("split", gpu.check, *long_row(), alibi_slopes=slopes, q_offset=2500)


def test_the_backward_follows_a_folded_forward(gpu, sms):
    q, k, v = random_inputs("bf16", batch=4 * sms, seq_q=20, seq_k=150, heads=3, kv_heads=1)
    through("folded", gpu.check_backward, q, k, v, random_upstream(q, v)[0], causal=True)


@pytest.mark.parametrize("page_size", [None, 16, 64])
def test_a_chunk_on_a_cache(gpu, sms, page_size):
    cache = random_cache([9001, 70], page_size, kv_heads=1)
    through("split", check_paged, gpu, cache, 24, 4)


def test_draft_tokens_of_a_large_group_leave_the_decode_kernel(gpu, sms):
    cache = random_cache([5, 0, 700, 16000], kv_heads=1)
    names = " ".join(_core.logged_plans(lambda: check_paged(gpu, cache, 8, 8))[0].kernels)
    assert "folded" in names


def test_a_missing_page_makes_a_split_request_nan(gpu, sms):
    cache = random_cache([9001, 70], kv_heads=1)
    cache.page_table[0, 300] = -1
    out, lse = through("split", run_paged, gpu, random_queries(cache, 24)[0], cache, causal=True)
    assert np.isnan(out[0].astype(np.float32)).all()
    assert np.isnan(lse[0]).all()
    assert np.isfinite(out[1].astype(np.float32)).all()

"""What only some FP8 calls reach on Hopper: long rows on the FP8 GEMMs, and widening beforehand."""

from dataclasses import replace

import numpy as np
import pytest
import reference
from backends import newest_family, packed_inputs, random_inputs
from caches import check_paged, random_cache, random_queries, run_paged
from reference import to_e4m3
from test_batch_invariance import assert_same_bits

from tileattn import _core

E4M3_ROUNDING = 0.0266  # relative RMS, of numbers spread evenly over their logarithm
SCALES = {"k_scale": np.float32([0.7, 1.3]), "v_scale": 0.3}


@pytest.fixture
def hopper(gpu):
    if newest_family() != "hopper":
        pytest.skip("needs a Hopper GPU")
    return gpu


def kernels_of(work):
    return [name for plan in _core.logged_plans(work) for name in plan.kernels]


def error_of_whole_rows(hopper, q, k, v):
    """A full config keeps the rows from being split."""
    dim = q.shape[-1]
    config = f"hopper (E4M3, {dim}, 128, {min(128, 24576 // dim)}): pingpong+persistent+2_stages"
    out, _ = hopper.run(q, k, v, config=config)
    exact, _ = reference.attention(q, k, v)
    return np.linalg.norm(out.astype(float) - exact) / np.linalg.norm(exact)


def long_rows(keys, dim=64):
    return random_inputs("e4m3", batch=1, seq_q=64, seq_k=keys, heads=1, dim=dim)


def test_values_with_a_mean_lose_little_to_the_truncation_of_sums(hopper):
    """In one chain they would lose 6%."""
    q, k, v = long_rows(4200)
    assert error_of_whole_rows(hopper, q, k, to_e4m3(np.float32(v) + 1)) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("mean", [0, 1])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_the_error_does_not_grow_up_to_256k_keys(cuda, dim, mean):
    if newest_family() != "hopper":
        pytest.skip("needs a Hopper GPU")
    q, k, v = long_rows(2**18, dim)
    sampling = 1.03  # of an RMS over a few thousand outputs
    error = error_of_whole_rows(cuda, q, k, to_e4m3(np.float32(v) + mean))
    assert error < sampling * E4M3_ROUNDING


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_flat_rows_have_less_error_than_rounding_every_p_would_give(hopper, dim):
    """The output's own norm would not do, since it depends on the chance mean of the values."""
    q, k, v = random_inputs("e4m3", batch=1, seq_q=256, seq_k=6144, heads=1, dim=dim)
    exact, lse = reference.attention(q, k, v)
    _, lse_of_squares = reference.attention(q, k, v, scale=2 / dim**0.5)
    norm_of_terms = np.sqrt(np.exp(lse_of_squares - 2 * lse).sum() * dim) * np.float32(v).std()
    error = error_of_whole_rows(hopper, q, k, v) * np.linalg.norm(exact)
    assert error < 0.99 * E4M3_ROUNDING * norm_of_terms


@pytest.mark.parametrize("needle", [4199, 3500], ids=["last", "among flat keys"])
def test_keys_far_below_an_earlier_max_still_count(hopper, needle):
    """Beside the needle each P would round to 0, and keys are walked backwards."""
    q, k, v = (np.float32(each) for each in long_rows(4200))
    q[..., 0], k[..., 0] = 8, 0
    k[:, needle, :, 0] = 16
    v[:, 2000:] = 0
    assert error_of_whole_rows(hopper, *map(to_e4m3, (q, k, v))) < 0.03


def test_flat_rows_whose_scores_are_all_negative(hopper):
    q, k, v = (np.float32(each) for each in long_rows(2500))
    q[..., 0], k[..., 0] = 16, -4
    assert error_of_whole_rows(hopper, *map(to_e4m3, (q, k, v))) < 0.03


def test_rows_that_grow_sharp_after_a_flat_start(hopper):
    q, k, v = long_rows(2500)
    growth = np.clip((1500 - np.arange(2500, dtype=np.float32)) / 150, 1, None)
    assert error_of_whole_rows(hopper, q, to_e4m3(np.float32(k) * growth[:, None, None]), v) < 0.03


@pytest.mark.parametrize(("seq_q", "page_size"), [(100, 16), ([1, 290, 9], 7)], ids=str)
def test_many_queries_widen_a_cache_once(hopper, seq_q, page_size):
    cache = random_cache([330, 400, 120], page_size, dtype="e4m3")
    kernels = kernels_of(lambda: check_paged(hopper, cache, seq_q, 8, window=(200, 0), **SCALES))
    assert "widen" in kernels[0]


def test_a_mixed_batch_widens_its_long_requests_whatever_the_capacity(hopper):
    lengths, queries = [3] * 70, [1] * 70
    lengths[2], lengths[40], lengths[41], lengths[69] = 300, 129, 200, 500
    queries[2], queries[40], queries[41], queries[69] = 100, 129, 30, 96
    cache = random_cache(lengths, dtype="e4m3")
    cache.page_table = np.pad(cache.page_table, ((0, 0), (0, 8192)), constant_values=-1)
    assert "widen" in kernels_of(lambda: check_paged(hopper, cache, queries, 8, **SCALES))[0]


def test_a_missing_page_spoils_only_its_request_after_widening(hopper):
    cache = random_cache([130, 130], dtype="e4m3")
    cache.page_table[1, 2] = -1
    out, _ = run_paged(
        hopper, random_queries(cache, 100, 8)[0], cache, causal=True, window=(200, 0)
    )
    assert np.isnan(out[1]).all()
    assert not np.isnan(out[0]).any()


def test_many_queries_widen_dense_and_packed_keys_once(hopper):
    shape = {"kv_dtype": "e4m3", "heads": 16, "kv_heads": 2, "dim": 48, "dim_v": 32}
    dense = random_inputs("bf16", seq_q=100, seq_k=150, **shape)
    assert "widen" in kernels_of(lambda: hopper.check(*dense, **SCALES))[0]
    packed, offsets = packed_inputs("bf16", [150, 50], [90, 200], **shape)
    assert "widen" in kernels_of(lambda: hopper.check(*packed, **offsets, **SCALES))[0]


def test_widening_beforehand_changes_no_batch_invariant_bit(hopper):
    cache = random_cache([300], dtype="e4m3")
    q, _ = random_queries(cache, 100, 8)
    options = {"causal": True, "batch_invariant": True, **SCALES}
    out, lse = run_paged(hopper, q, cache, **options)
    for rows in (20, 1):
        part = run_paged(hopper, q[:, -rows:].copy(), cache, **options)
        assert_same_bits(part, (out[:, -rows:], lse[..., -rows:]), f"the last {rows} rows")


@pytest.mark.gpu
def test_keys_that_do_not_fit_the_pool_give_the_same_bits(cuda):
    """The pool holds 524,288: all keys of one request, most of the next, none of the last."""
    cache = random_cache([1024], dtype="e4m3")
    pages = np.random.default_rng(0).choice(cache.page_table[0, :64], (1, 20_000))
    alone = replace(cache, seqlens_k=np.int32([300_007]), page_table=pages)
    thrice = replace(cache, seqlens_k=alone.seqlens_k.repeat(3), page_table=pages.repeat(3, 0))
    q, _ = random_queries(alone, 100, 8)
    options = {"causal": True, "batch_invariant": True, **SCALES}
    expected = [each.repeat(3, 0) for each in run_paged(cuda, q, alone, **options)]
    assert_same_bits(run_paged(cuda, q.repeat(3, 0), thrice, **options), expected, "a batch")

"""attention_paged with lengths, pages and offsets that are out of range."""

import numpy as np
import pytest
from backends import NumPyBackend
from caches import check_paged, judge_paged, normal, random_cache, random_queries, run_paged
from test_paged import EACH_KERNEL

import tileattn


@EACH_KERNEL
def test_a_negative_length_is_an_empty_request(backend, seq_q):
    cache = random_cache([96] * 3, kv_heads=1)
    cache.seqlens_k = np.int64([-5, 96, -(2**40)])
    check_paged(backend, cache, seq_q)


def check_that_only_one_request_is_bad(backend, cache, spoil, seq_q, message):
    """`spoil` changes the second of three requests."""
    q, packing = random_queries(cache, seq_q)
    expected = [x.astype(float) for x in run_paged(backend, q, cache, causal=True, **packing)]
    spoil()
    if isinstance(backend, NumPyBackend):
        out = np.zeros_like(q)
        with pytest.raises(ValueError, match=message):
            tileattn.attention_paged(q, cache.k, cache.v, **cache.paging, **packing, out=out)
        assert not out.any()
        return
    out, lse = (x.astype(float) for x in run_paged(backend, q, cache, causal=True, **packing))
    rows = slice(*packing["cu_seqlens_q"][1:3]) if packing else 1
    expected[0][rows] = expected[1][(slice(None), rows) if packing else rows] = np.nan
    # A length moves the KV splits of the other requests.
    np.testing.assert_allclose(out, expected[0], atol=0.01)
    np.testing.assert_allclose(lse, expected[1], atol=1e-5)


QUERY_SHAPES = pytest.mark.parametrize("seq_q", [1, 5, 140, [1, 140, 3], [20, 2, 1]], ids=str)


@QUERY_SHAPES
@pytest.mark.parametrize(("page_size", "length"), [(None, 2**32 + 3), (16, 289)])
def test_a_length_beyond_the_cache(backend, seq_q, page_size, length):
    cache = random_cache([150, 287, 190], page_size, kv_heads=1)
    cache.seqlens_k = cache.seqlens_k.astype(np.int64)

    def spoil():
        cache.seqlens_k[1] = length

    check_that_only_one_request_is_bad(backend, cache, spoil, seq_q, rf"seqlens_k\[1\] is {length}")


@QUERY_SHAPES
@pytest.mark.parametrize(
    ("page_size", "column", "page"), [(16, 0, -1), (16, 17, 2**32 + 1), (5, 30, 10**6)]
)
def test_a_needed_page_that_does_not_exist(backend, seq_q, page_size, column, page):
    cache = random_cache([150, 287, 190], page_size, kv_heads=1)
    cache.page_table = cache.page_table.astype(np.int64)

    def spoil():
        cache.page_table[1, column] = page

    check_that_only_one_request_is_bad(backend, cache, spoil, seq_q, rf"page_table\[1, {column}\]")


@QUERY_SHAPES
@pytest.mark.parametrize("page_size", [None, 16, 64, 5])
def test_keys_and_pages_that_no_query_sees_may_hold_anything(backend, seq_q, page_size):
    cache = random_cache([450, 287, 330], page_size, kv_heads=1)
    q, options = random_queries(cache, seq_q)
    queries = np.broadcast_to(seq_q, 3)
    offsets = np.int32(cache.seqlens_k - queries - [0, 37, 3])
    options |= {"causal": True, "window": (70, None), "q_offset": offsets}
    clean = run_paged(backend, q, cache, **options)
    judge_paged(q, cache, *clean, **options)
    for request, (begin, end) in enumerate(zip(offsets - 70, offsets + queries, strict=True)):
        for position in [*range(begin), *range(end, cache.seqlens_k[request])]:
            slot = cache.slot(request, position)
            cache.k[slot] = cache.v[slot] = np.nan
        if page_size is not None:
            cache.page_table[request, : begin // page_size] = -1
            cache.page_table[request, -(-end // page_size) :] = 2**31 - 1
    for result, expected in zip(
        run_paged(backend, q, cache, **options, check=True), clean, strict=True
    ):
        np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("tail", [[0, 0], [-1] * 600], ids=len)
def test_an_unused_tail_of_offsets_is_empty_requests(backend, tail):
    cache = random_cache([50, 90, 20], kv_heads=1)
    cache.seqlens_k = np.pad(cache.seqlens_k, (0, len(tail)), constant_values=999)
    cache.page_table = np.pad(cache.page_table, [(0, len(tail)), (0, 0)], constant_values=-1)
    q, offsets = normal(cache.k.dtype, 50, 4, 64), np.int32([0, 1, 41, 44, *tail])
    results = run_paged(backend, q, cache, causal=True, cu_seqlens_q=offsets, check=True)
    judge_paged(q, cache.of_requests(slice(3)), *results, causal=True, cu_seqlens_q=offsets[:4])


def test_offsets_out_of_range_are_clamped(backend):
    cache = random_cache([50, 90, 20], kv_heads=1)
    q = normal(cache.k.dtype, 30, 4, 64)
    options = {"causal": True, "cu_seqlens_q": np.int64([-7, 2, 2**32 + 5, 2**40])}
    judge_paged(q, cache, *run_paged(backend, q, cache, **options), **options)


@pytest.mark.parametrize(
    ("name", "entry", "value", "message"),
    [
        ("seqlens_k", 1, -3, r"seqlens_k\[1\] is -3"),
        ("seqlens_k", 0, 999, r"seqlens_k\[0\] is 999"),
        ("page_table", (1, 2), 77, r"page_table\[1, 2\] is 77"),
        ("page_table", (0, 0), -1, r"page_table\[0, 0\] is -1"),
        ("cu_seqlens_q", 2, 50, r"cu_seqlens_q\[2\] is 50"),
    ],
)
def test_check_names_the_entry(backend, name, entry, value, message):
    cache = random_cache([20, 40], kv_heads=1)
    q, packing = random_queries(cache, [1, 2])
    results = run_paged(backend, q, cache, causal=True, check=True, **packing)
    judge_paged(q, cache, *results, causal=True, **packing)
    (cache.paging | packing)[name][entry] = value
    with pytest.raises(ValueError, match=message):
        run_paged(backend, q, cache, causal=True, check=True, **packing)


@pytest.mark.parametrize("column", [0, 4, 9])
def test_any_warp_of_a_block_can_meet_the_missing_page(gpu, column):
    cache = random_cache([150, 150], kv_heads=1)
    cache.page_table[0, column] = -1
    out, _ = run_paged(gpu, random_queries(cache, 1)[0], cache, causal=True)
    assert np.isnan(out[0].astype(np.float32)).all()
    assert np.isfinite(out[1].astype(np.float32)).all()


def test_a_missing_page_reaches_all_warps_that_share_it(gpu):
    cache = random_cache([300, 70], kv_heads=1)
    cache.page_table[0, 5] = -1
    out, _ = run_paged(gpu, random_queries(cache, 1, 48)[0], cache, causal=True, window=(900, 0))
    assert np.isnan(out[0].astype(np.float32)).all()
    assert np.isfinite(out[1].astype(np.float32)).all()


@pytest.mark.parametrize(
    "seq_q", [70, [1, 70, 70], [*[1] * 20, 70, 70]], ids=["chunks", "packed", "mixed"]
)
@pytest.mark.parametrize("column", [0, 130, 700, 1499])
def test_a_missing_page_is_found_anywhere_in_a_long_table(gpu, seq_q, column):
    """Several thread blocks share that search."""
    others = len(seq_q) - 2 if isinstance(seq_q, list) else 1
    cache = random_cache([*[80] * others, 1500, 90], page_size=1, kv_heads=1)
    cache.page_table[-2, column] = -1
    q, packing = random_queries(cache, seq_q, 1)
    out, _ = run_paged(gpu, q, cache, causal=True, **packing)
    rows = out.astype(np.float32).reshape(-1, out.shape[-1])
    assert np.isnan(rows[-140:-70]).all()
    assert np.isfinite(np.delete(rows, np.s_[-140:-70], 0)).all()

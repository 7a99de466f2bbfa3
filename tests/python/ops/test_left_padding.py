"""attention_paged with key_starts. The padding is NaN, and its whole pages do not exist."""

import dataclasses

import numpy as np
import pytest
from backends import NumPyBackend
from caches import check_paged, latent_cache, random_cache, random_queries, run_paged
from mods import Mod

import tileattn

LENGTHS, STARTS = [300, 90, 81, 200], [37, 90, 0, 150]
EACH_KERNEL = pytest.mark.parametrize("seq_q", [1, 70], ids=["decode", "chunk"])


def padded_cache(page_size=16, starts=STARTS, **shape):
    return random_cache(LENGTHS, page_size, kv_heads=1, **shape).left_padded(starts)


@pytest.mark.parametrize("seq_q", [1, 70, [70, 2, 1, 0]], ids=["one", "chunk", "packed"])
@pytest.mark.parametrize("page_size", [None, 16, 304], ids=["contiguous", "pages", "one page"])
def test_query_shapes(backend, page_size, seq_q):
    check_paged(backend, padded_cache(page_size), seq_q)


def test_a_start_is_clamped_to_the_length(backend):
    check_paged(backend, padded_cache(starts=[-5, 91, 2**40, 1]), 1)


def test_starts_that_fall_do_not_end_a_large_packed_batch(hardware):
    cache = random_cache([40] * 1100, kv_heads=1).left_padded(np.arange(1100)[::-1] % 37)
    check_paged(hardware, cache, [1] * 1099 + [20], group=1)


@EACH_KERNEL
def test_positions_count_from_the_start(hardware, seq_q):
    first_keys = Mod(lambda b, h, p, j: (j < 4) | (p - j < 20))
    check_paged(hardware, padded_cache(), seq_q, q_offset=30, mask_mod=first_keys)


def test_key_indices_count_from_the_start(hardware):
    indices = np.tile(np.int32([0, 49, -1, 7]), (4, 2, 1))
    check_paged(hardware, padded_cache(starts=[37, 40, 0, 150]), 2, key_indices=indices)


@pytest.mark.parametrize("page_size", [None, 64, 320])
def test_a_latent_cache(hardware, page_size):
    check_paged(hardware, latent_cache(LENGTHS, page_size).left_padded(STARTS), 2, group=16)


def test_a_long_chunk_on_an_fp8_cache(hardware):
    check_paged(hardware, padded_cache(dtype="e4m3"), 200)


@EACH_KERNEL
def test_padding_changes_no_batch_invariant_bit(hardware, seq_q):
    padded = padded_cache(None)
    k, v = (
        np.stack([np.roll(rows, -start, 0) for rows, start in zip(x, STARTS, strict=True)])
        for x in (padded.k, padded.v)
    )
    plain = dataclasses.replace(
        padded, k=k, v=v, seqlens_k=padded.seqlens_k - np.int32(STARTS), key_starts=None
    )
    q, _ = random_queries(padded, seq_q)
    (out, lse), (expected, expected_lse) = (
        run_paged(hardware, q, cache, causal=True, batch_invariant=True)
        for cache in (padded, plain)
    )
    np.testing.assert_array_equal(out.view("u2"), expected.view("u2"))
    np.testing.assert_array_equal(lse, expected_lse)


@pytest.mark.parametrize("seq_q", [1, 70, [70, 2, 1, 0]], ids=["one", "chunk", "packed"])
def test_a_missing_page_behind_the_padding_is_noticed(backend, seq_q):
    cache = padded_cache()
    cache.page_table[0, 18] = -1
    q, packing = random_queries(cache, seq_q)
    if not backend.on_gpu:
        with pytest.raises(ValueError, match=r"page_table\[0, 18\] is -1"):
            run_paged(backend, q, cache, causal=True, **packing)
        return
    out, _ = run_paged(backend, q, cache, causal=True, **packing)
    rows = np.isnan(out.astype("f")).reshape(-1, 4 * 64)
    own = seq_q if isinstance(seq_q, int) else seq_q[0]
    assert rows[:own].all()
    assert not rows[own:].any()


def test_check_refuses_a_start_beyond_the_length(backend):
    cache = padded_cache(starts=[0, 91, 0, 0])
    with pytest.raises(ValueError, match=r"key_starts\[1\] is 91, but it must be from 0 to 90"):
        run_paged(backend, random_queries(cache, 1)[0], cache, check=True)


@pytest.mark.parametrize(
    ("starts", "error", "text"),
    [
        (np.int32([1, 2]), ValueError, r"key_starts has shape \(2,\)"),
        (np.float32(STARTS), TypeError, "key_starts has dtype float32"),
        (STARTS, TypeError, "key_starts is a list"),
    ],
)
def test_refusals(starts, error, text):
    cache = random_cache(LENGTHS)
    q = NumPyBackend().place(random_queries(cache, 1)[0])
    with pytest.raises(error, match=text):
        tileattn.attention_paged(q, cache.k, cache.v, **cache.paging, key_starts=starts)

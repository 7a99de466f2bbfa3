"""append_kv. Every case compares the caches' whole allocations, guard zones included."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from backends import NumPyBackend, memory_of
from caches import normal, place_cache, random_cache, random_queries, run_paged
from reference import without_tail

import tileattn


def random_tokens(cache, seq):
    """(k, v), dense or, for a list of lengths, packed; and the options for that."""
    rows = (len(cache.seqlens_k), seq) if isinstance(seq, int) else (sum(seq),)
    arrays = enumerate((cache.k, cache.v), start=3)
    tokens = [normal(x.dtype, *rows, *x.shape[2:], seed=seed) for seed, x in arrays]
    return tokens, {} if isinstance(seq, int) else {"cu_seqlens": np.cumsum([0, *seq], dtype="i")}


def rotary_tables(positions, pairs, dtype=np.float32):
    angles = np.outer(np.arange(positions), 100 ** -np.linspace(0, 1, pairs))
    return {"rotary_cos": np.cos(angles).astype(dtype), "rotary_sin": np.sin(angles).astype(dtype)}


def turned(key, position, rotary_cos=None, rotary_sin=None, rotary_interleaved=False):
    if rotary_cos is None:
        return key
    key, cos, sin = (x.astype(np.float64) for x in (key, rotary_cos, rotary_sin))
    pairs = np.arange(cos.shape[1])
    first, second = (
        (2 * pairs, 2 * pairs + 1) if rotary_interleaved else (pairs, pairs + len(pairs))
    )
    points = (key[:, first] + 1j * key[:, second]) * (cos[position] + 1j * sin[position])
    key[:, first], key[:, second] = points.real, points.imag
    return key


def append_in_numpy(cache, k, v, cu_seqlens=None, check=False, **rotary):
    if cu_seqlens is not None:
        spans = [slice(*ends) for ends in pairwise(without_tail(cu_seqlens)[0].clip(0, len(k)))]
        k, v = ([tokens[span] for span in spans] for tokens in (k, v))
    for request, length in enumerate(cache.seqlens_k.tolist()):
        tokens = zip(k[request], v[request], strict=True)
        for position, (key, value) in enumerate(tokens, start=length - len(k[request])):
            if (slot := cache.slot(request, position)) is not None:
                has_angles = "rotary_cos" not in rotary or length <= len(rotary["rotary_cos"])
                cache.k[slot] = turned(key, position, **rotary) if has_angles else np.nan
                cache.v[slot] = value


def check_append(backend, cache, k, v, **options):
    memories, caches = place_cache(backend, cache)
    tokens, placed = [*map(backend.place, (k, v))], backend.place_options(cache.paging | options)
    assert tileattn.append_kv(*caches, *tokens, **placed) is None

    append_in_numpy(cache, k, v, **options)
    # A key is turned in float32, and so may round to the neighbour of float64's result.
    step = float(ml_dtypes.finfo(k.dtype).eps)
    limits = {"rtol": step, "atol": 1e-6} if "rotary_cos" in options else {"rtol": 0}
    for memory, array in zip(memories, (cache.k, cache.v), strict=False):
        actual, expected = (x.astype("d") for x in (backend.download(memory), memory_of(array)[0]))
        np.testing.assert_allclose(actual, expected, **limits)
        limits = {"rtol": 0}  # values are only moved


def check_random(backend, cache, seq, **options):
    tokens, packing = random_tokens(cache, seq)
    check_append(backend, cache, *tokens, **packing, **options)


@pytest.mark.parametrize("seq", [1, 4, 40, [40, 0, 1, 17]], ids=str)
@pytest.mark.parametrize("page_size", [None, 1, 5, 16, 48, 256])
def test_tokens_land_at_each_requests_end(backend, page_size, seq):
    check_random(backend, random_cache([300, 40, 81, 64], page_size), seq)


def test_k_and_v_in_one_allocation_with_heads_before_tokens(backend):
    check_random(backend, random_cache([50, 20], fused=True), 19)


@pytest.mark.parametrize(("dim", "dim_v"), [(40, 40), (192, 128), (64, 256), (512, 512)])
def test_head_dims(backend, dim, dim_v):
    check_random(backend, random_cache([50, 20], kv_heads=3, dim=dim, dim_v=dim_v), 3)


def test_the_cpu_takes_any_head_dim():
    check_random(NumPyBackend(), random_cache([50, 20], dim=59), 3, **rotary_tables(64, 29))


@pytest.mark.parametrize(("lengths", "seq"), [([], 1), ([5], 0), ([5, 9], [0, 0])])
def test_nothing_to_do(backend, lengths, seq):
    check_random(backend, random_cache(lengths), seq)


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize("pairs", [32, 16, 10])
def test_rotary(backend, pairs, interleaved):
    tables = rotary_tables(96, pairs)
    cache = random_cache([90, 20, 7])
    check_random(backend, cache, [1, 20, 3], rotary_interleaved=interleaved, **tables)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_rotary_tables_in_the_caches_dtype_and_one_allocation(hardware, dtype):
    cache = random_cache([90, 20], None, dtype=dtype)
    both = np.concatenate([*rotary_tables(96, 32, cache.k.dtype).values()], axis=1)
    check_random(hardware, cache, 5, rotary_cos=both[:, :32], rotary_sin=both[:, 32:])


@pytest.mark.parametrize("page_size", [None, 16])
def test_tokens_before_a_requests_start_are_left_out(backend, page_size):
    cache = random_cache([31] * 3, page_size)
    cache.seqlens_k = np.int64([2, 0, -(2**63)])
    check_random(backend, cache, 4)


def check_bad(backend, cache, seq, message, **options):
    """The CPU refuses. A GPU writes what has a place, and attention then gives NaN."""
    tokens, _ = random_tokens(cache, seq)
    if isinstance(backend, NumPyBackend):
        before = cache.k.copy(), cache.v.copy()
        with pytest.raises(ValueError, match=message):
            tileattn.append_kv(cache.k, cache.v, *tokens, **cache.paging, **options)
        np.testing.assert_array_equal(np.float32([cache.k, cache.v]), np.float32(before))
        return
    check_append(backend, cache, *tokens, **options)
    out, _ = run_paged(backend, random_queries(cache, seq)[0], cache, causal=True)
    assert np.isfinite(out[0]).all()
    assert np.isnan(out[1:]).all()


@pytest.mark.parametrize("page_size", [None, 16])
def test_a_length_beyond_the_cache(backend, page_size):
    cache = random_cache([31] * 4, page_size)
    assert cache.capacity == 32
    cache.seqlens_k = np.int64([31, 34, 36, 2**32 + 8])
    check_bad(backend, cache, 4, r"seqlens_k\[1\] is 34")


def test_a_position_beyond_the_rotary_tables(backend):
    check_bad(backend, random_cache([48, 50, 90]), 4, "only 48 positions", **rotary_tables(48, 32))


def test_a_page_that_does_not_exist(backend):
    cache = random_cache([20, 70, 40])
    cache.page_table = cache.page_table.astype(np.int64)
    cache.page_table[1, 4], cache.page_table[2, 2] = len(cache.k), 2**32 + 1
    check_bad(backend, cache, 8, r"page_table\[1, 4\]")


def test_pages_before_the_new_tokens_need_not_exist(backend):
    cache = random_cache([70, 40])
    cache.page_table[:, :2] = -1
    check_random(backend, cache, 8, check=True)


@pytest.mark.parametrize(("lengths", "row"), [([20, 20], 0), ([23, 20], 3)])
def test_check_names_two_requests_that_append_to_one_row(backend, lengths, row):
    cache = random_cache(lengths)
    page = cache.page_table[1, 1] = cache.page_table[0, 1]
    with pytest.raises(
        ValueError, match=f"requests . and . both append to row {row} of page {page}"
    ):
        check_random(backend, cache, 4, check=True)
    cache.seqlens_k[0] = 24
    check_random(backend, cache, 4, check=True)


@pytest.mark.parametrize(
    "offsets",
    [[3, 5, 5, 20], [-7, 2, 2**32 + 5, 2**40], [0, 9, 20, 0], [0, 9, -1, 20], [7, 0, 0, 0]],
    ids=str,
)
def test_rows_outside_every_request_and_offsets_out_of_range(backend, offsets):
    cache = random_cache([50, 40, 30])
    tokens, _ = random_tokens(cache, [25])
    check_append(backend, cache, *tokens, cu_seqlens=np.int64(offsets))


@pytest.mark.parametrize(
    ("name", "entry", "value", "message"),
    [
        ("seqlens_k", 0, 999, r"seqlens_k\[0\] is 999"),
        ("seqlens_k", 1, 1, r"seqlens_k\[1\] is 1"),
        ("page_table", (1, 2), 77, r"page_table\[1, 2\] is 77"),
        ("cu_seqlens", 2, 50, r"cu_seqlens\[2\] is 50"),
    ],
)
def test_check_names_the_entry(backend, name, entry, value, message):
    cache = random_cache([20, 40])
    tokens, packing = random_tokens(cache, [1, 2])
    check_append(backend, cache, *tokens, check=True, **packing)
    (cache.paging | packing)[name][entry] = value
    with pytest.raises(ValueError, match=message):
        check_append(backend, cache, *tokens, check=True, **packing)


@pytest.mark.parametrize("columns", [np.s_[:64], np.s_[1:65], np.s_[::2]], ids=str)
def test_each_framework_with_tokens_in_any_layout(framework, columns):
    cache = random_cache([50, 20])
    fused = normal(cache.k.dtype, 2, 3, 4, 128)[..., columns]
    check_append(framework, cache, fused[:, :, :2], fused[:, :, 2:], **rotary_tables(64, 32))


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_cache_is_never_copied(framework, name):
    cache = random_cache([20])
    setattr(cache, name, getattr(cache, name).repeat(2, axis=-1)[..., ::2])
    with pytest.raises(ValueError, match=f"{name}_cache"):
        check_random(framework, cache, 1)


CACHE = random_cache([20, 40], dtype="fp32")
(K, V), _ = random_tokens(CACHE, 1)
TABLES = rotary_tables(48, 32)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k_cache": [1.0]}, TypeError, "k_cache is a list"),
        ({"v_cache": np.broadcast_to(CACHE.v, CACHE.v.shape)}, ValueError, "v_cache is read-only"),
        ({"v_cache": CACHE.k}, ValueError, "_cache overlaps"),
        ({"k": None}, TypeError, "k is a NoneType, but it must be a numpy.ndarray like k_cache"),
        ({"k": K[0]}, ValueError, "k must have the 4 axes"),
        ({"k": K[..., ::2]}, ValueError, "k has shape"),
        ({"v": V.astype(np.float16)}, TypeError, "v has dtype fp16"),
        ({"seqlens_k": np.ones(2, "f")}, TypeError, "seqlens_k has dtype float32"),
        ({"cu_seqlens": np.int32([0, 1, 2])}, ValueError, "k must have the 3 axes"),
        ({"rotary_cos": TABLES["rotary_cos"]}, ValueError, "only one of rotary_cos and rotary_sin"),
        (rotary_tables(48, 33), ValueError, "rotary_cos"),
        (rotary_tables(48, 32, np.float64), TypeError, "rotary_cos has dtype float64"),
        (TABLES | {"rotary_sin": TABLES["rotary_sin"][1:]}, ValueError, "rotary_sin"),
        ({"rotary_interleaved": 1}, TypeError, "rotary_interleaved is 1"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    before = CACHE.k.copy(), CACHE.v.copy()
    arguments = {"k_cache": CACHE.k, "v_cache": CACHE.v, "k": K, "v": V, **CACHE.paging}
    with pytest.raises(error, match=message):
        tileattn.append_kv(**arguments | change)
    np.testing.assert_array_equal((CACHE.k, CACHE.v), before)

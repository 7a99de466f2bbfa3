"""append_kv. Every case compares the caches' whole allocations, guard zones included."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from backends import NumPyBackend, guarded, memory_of
from caches import Cache, normal, place_cache, random_cache, random_queries, run_paged
from features import draw_scales
from reference import DTYPES, E4M3, INPUT_DTYPES, to_e4m3, without_tail

import tileattn


def random_tokens(cache, seq, dtype=None):
    """(k, v), dense or, for a list of lengths, packed; and the options for that."""
    rows = (len(cache.seqlens_k), seq) if isinstance(seq, int) else (sum(seq),)
    arrays = enumerate((cache.k, cache.v), start=3)
    tokens = [normal(dtype or x.dtype, *rows, *x.shape[2:], seed=seed) for seed, x in arrays]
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


def stored(token, cache, scale, request=0):
    if cache.dtype != E4M3:
        return token
    scale = np.float32(1 if scale is None else scale)
    by_head = np.reshape(scale[request] if scale.ndim == 2 else scale, (-1, 1))
    return to_e4m3(np.float32(token) / by_head)


def append_in_numpy(
    cache, k, v, cu_seqlens=None, check=False, slots=None, k_scale=None, v_scale=None, **rotary
):
    if slots is not None:
        for slot, key, value in zip(slots.tolist(), k, v, strict=True):
            if 0 <= slot < len(cache.k) * cache.page_size:
                place = divmod(slot, cache.page_size)
                cache.k[place] = stored(key, cache.k, k_scale)
                cache.v[place] = stored(value, cache.v, v_scale)
        return
    if cu_seqlens is not None:
        spans = [slice(*ends) for ends in pairwise(without_tail(cu_seqlens)[0].clip(0, len(k)))]
        k, v = ([tokens[span] for span in spans] for tokens in (k, v))
    for request, length in enumerate(cache.seqlens_k.tolist()):
        tokens = zip(k[request], v[request], strict=True)
        for position, (key, value) in enumerate(tokens, start=length - len(k[request])):
            if (slot := cache.slot(request, position)) is not None:
                has_angles = "rotary_cos" not in rotary or length <= len(rotary["rotary_cos"])
                key = turned(key, position, **rotary) if has_angles else np.nan
                cache.k[slot] = stored(key, cache.k, k_scale, request)
                cache.v[slot] = stored(value, cache.v, v_scale, request)


def check_append(backend, cache, k, v, **options):
    memories, caches = place_cache(backend, cache)
    paging = {} if "slots" in options else cache.paging
    tokens, placed = [*map(backend.place, (k, v))], backend.place_options(paging | options)
    assert tileattn.append_kv(*caches, *tokens, **placed) is None

    append_in_numpy(cache, k, v, **options)
    # A key is turned in float32, and so may round to the neighbour of float64's result.
    step = float(ml_dtypes.finfo(cache.k.dtype).eps)
    limits = {"rtol": step, "atol": 1e-6} if "rotary_cos" in options else {"rtol": 0}
    for memory, array in zip(memories, (cache.k, cache.v), strict=False):
        actual, expected = (x.astype("d") for x in (backend.download(memory), memory_of(array)[0]))
        np.testing.assert_allclose(actual, expected, **limits)
        if cache.k.dtype == E4M3:  # whose steps are so coarse that such a neighbour is rare
            assert np.count_nonzero(np.nan_to_num(actual - expected)) <= 1 + k.size // 1000
        limits = {"rtol": 0}  # values are not turned


def check_random(backend, cache, seq, dtype=None, **options):
    tokens, packing = random_tokens(cache, seq, INPUT_DTYPES.get(dtype))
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


@pytest.mark.parametrize("seq", [3, [40, 0, 1]], ids=str)
@pytest.mark.parametrize("form", ["number", "scalar", "heads", "sequences"])
def test_an_e4m3_cache_gets_tokens_divided_by_their_scale(backend, form, seq):
    cache = random_cache([70, 40, 21], 5, dtype="e4m3", dim=80, dim_v=48)
    scales = draw_scales(np.zeros(0), 3, 2, form)
    check_random(backend, cache, seq, "bf16", **scales)


@pytest.mark.parametrize("scale", [None, 0.75, 2.0**-20, 1e30])
def test_every_16_bit_number_is_rounded_to_nearest_and_saturated(backend, dtype, scale):
    numbers = np.arange(2**16, dtype=np.uint16).view(DTYPES["bf16" if dtype == "fp32" else dtype])
    with np.errstate(all="ignore"):
        k = numbers.astype(DTYPES[dtype]).reshape(1, 64, 2, 512)
        cache = random_cache([64], dtype="e4m3", dim=512)
        check_append(backend, cache, k, k[:, ::-1].copy(), k_scale=scale, v_scale=scale)


@pytest.mark.parametrize("scale", [0.0, np.zeros(2, np.float32)], ids=["number", "tensor"])
def test_zeros_with_a_scale_of_zero_are_stored_as_zeros(backend, scale):
    cache = random_cache([4], None, dtype="e4m3")
    _, caches = place_cache(backend, cache)
    zeros = backend.place(np.zeros((1, 4, 2, 64), DTYPES["bf16"]))
    options = backend.place_options(cache.paging | {"k_scale": scale, "v_scale": scale})
    tileattn.append_kv(*caches, zeros, zeros, **options)
    for written in map(backend.download, caches):
        np.testing.assert_array_equal(np.float32(written[0, :4]), 0)


@pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
@pytest.mark.parametrize(("pairs", "table_dtype"), [(32, "fp32"), (10, "bf16")])
def test_rope_comes_before_quantising(backend, pairs, table_dtype, interleaved):
    tables = rotary_tables(96, pairs, DTYPES[table_dtype]) | {"rotary_interleaved": interleaved}
    cache = random_cache([90, 20, 7], dtype="e4m3")
    check_random(backend, cache, [1, 20, 3], "bf16", k_scale=0.01, v_scale=0.02, **tables)


def test_e4m3_tokens_are_copied(backend):
    k = np.arange(256, dtype=np.uint8).view(E4M3).reshape(2, 1, 2, 64).copy()
    check_append(backend, random_cache([20, 7], dtype="e4m3", fused=True), k, k[::-1].copy())


def random_slots(cache, count, dtype=np.int64):
    """Distinct ones, with the cache's first and last and two that are padding."""
    last = len(cache.k) * cache.page_size - 1
    others = np.random.default_rng(0).permutation(np.arange(1, last))[: count - 4]
    return np.array([last, -1, *others, 0, np.iinfo(dtype).min], dtype)


@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("page_size", [None, 1, 5, 16])
def test_slots(backend, page_size, index_dtype):
    cache = random_cache([70, 40], page_size)
    tokens, _ = random_tokens(cache, [45])
    check_append(backend, cache, *tokens, slots=random_slots(cache, 45, index_dtype), check=True)


@pytest.mark.parametrize("dtype", ["bf16", "e4m3"])
def test_slots_of_an_e4m3_cache_whose_rows_hold_keys_and_values(framework, dtype):
    """As vLLM lays it out, with its slots strided."""
    rows = guarded((9, 2, 16, 128), E4M3).swapaxes(1, 2)
    cache = Cache(rows[..., :64], rows[..., 64:], None, None)
    tokens, _ = random_tokens(cache, [45], INPUT_DTYPES[dtype])
    scales = {"k_scale": np.array(0.3, "f"), "v_scale": np.float32([0.1, 3])}
    slots = random_slots(cache, 45).repeat(2)[::2]
    check_append(framework, cache, *tokens, slots=slots, **scales if dtype == "bf16" else {})


def test_no_slots(backend):
    cache = random_cache([20])
    check_append(backend, cache, *random_tokens(cache, [0])[0], slots=np.int64([]))


@pytest.mark.parametrize("beyond", [0, 2**32 - 48, 2**62])
def test_a_slot_beyond_the_cache(backend, beyond):
    cache = random_cache([20])
    (k, v), _ = random_tokens(cache, [3])
    slots = np.int64([5, 48 + beyond, 47])
    if backend.on_gpu:
        check_append(backend, cache, k, v, slots=slots)
    _, caches = place_cache(backend, cache)
    arguments = backend.place_options({"k": k + k, "v": v, "slots": slots})
    with pytest.raises(ValueError, match=rf"slots\[1\] is {slots[1]}, but k_cache has only 48"):
        tileattn.append_kv(*caches, **arguments, check=backend.on_gpu)
    np.testing.assert_array_equal(np.float32(backend.download(caches[0])), np.float32(cache.k))


def test_check_names_two_tokens_with_one_slot(backend):
    cache = random_cache([20])
    tokens, _ = random_tokens(cache, [5])
    with pytest.raises(ValueError, match="slots gives tokens 1 and 4 both the slot 7"):
        check_append(backend, cache, *tokens, slots=np.int32([-1, 7, -1, 3, 7]), check=True)


def test_a_bad_scale_entry_is_named(backend):
    cache = random_cache([20, 9], dtype="e4m3")
    scale = np.float32([[1, 1], [1, -2]])
    with pytest.raises(ValueError, match="v_scale is -2 for sequence 1 and KV head 1"):
        check_random(backend, cache, 1, "bf16", v_scale=scale, check=backend.on_gpu)


@pytest.mark.parametrize("entry", [-2, np.inf, np.nan])
def test_a_gpu_stores_nan_for_a_bad_scale_entry(gpu, entry):
    cache = random_cache([4], None, dtype="e4m3")
    _, caches = place_cache(gpu, cache)
    ones = gpu.place(np.ones((1, 4, 2, 64), DTYPES["bf16"]))
    scale = np.float32([0.5, entry])
    options = gpu.place_options(cache.paging | {"k_scale": scale, "v_scale": scale})
    tileattn.append_kv(*caches, ones, ones, **options)
    for written in map(gpu.download, caches):
        np.testing.assert_array_equal(np.float32(written[0, :4, :, 0]), [[2, np.nan]] * 4)


CACHE = random_cache([20, 40], dtype="fp32")
(K, V), _ = random_tokens(CACHE, 1)
TABLES = rotary_tables(48, 32)
FP8_CACHE = {"k_cache": to_e4m3(CACHE.k), "v_cache": to_e4m3(CACHE.v)}
FP8_TOKENS = {"k": to_e4m3(K), "v": to_e4m3(V)}
SLOTS = {"k": K[:, 0], "v": V[:, 0], "slots": np.int64([0, 1])} | dict.fromkeys(CACHE.paging)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k_cache": [1.0]}, TypeError, "k_cache is a list"),
        ({"v_cache": np.broadcast_to(CACHE.v, CACHE.v.shape)}, ValueError, "v_cache is read-only"),
        ({"v_cache": CACHE.k}, ValueError, "v_cache begins where k_cache does"),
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
        ({"seqlens_k": None}, TypeError, "seqlens_k is None, but it or slots must be given"),
        ({"k_scale": 1.0}, ValueError, "k_scale is given, but k_cache has dtype fp32"),
        (
            {"k_cache": FP8_CACHE["k_cache"]},
            TypeError,
            "v_cache has dtype fp32, but k_cache has e4m3",
        ),
        (
            {"k_cache": FP8_CACHE["k_cache"].view("u1")},
            TypeError,
            r"k_cache has dtype uint8.*\.view",
        ),
        (FP8_TOKENS, TypeError, "k has dtype e4m3, but k_cache has fp32"),
        (FP8_CACHE | {"v": V.astype("e")}, TypeError, "v has dtype fp16, but k has fp32"),
        (FP8_CACHE | {"v_scale": -1}, ValueError, "v_scale is -1"),
        (FP8_CACHE | {"k_scale": "1"}, TypeError, "k_scale is '1'"),
        (FP8_CACHE | {"k_scale": np.ones(2)}, TypeError, "k_scale has dtype float64"),
        (FP8_CACHE | rotary_tables(48, 32, np.float16), TypeError, "fp32 or the dtype of k, fp32"),
        (FP8_CACHE | FP8_TOKENS | {"v_scale": 1.0}, ValueError, "v_scale is given.*only copied"),
        (FP8_CACHE | FP8_TOKENS | TABLES, ValueError, "rotary_cos is given.*only copied"),
        (SLOTS | {"seqlens_k": CACHE.seqlens_k}, ValueError, "seqlens_k is given, but slots"),
        (SLOTS | {"page_table": CACHE.page_table}, ValueError, "page_table is given, but slots"),
        (SLOTS | {"cu_seqlens": np.int32([0, 2])}, ValueError, "cu_seqlens is given, but slots"),
        (SLOTS | TABLES, ValueError, "rotary_cos is given, but slots"),
        (SLOTS | {"k": K}, ValueError, "k must have the 3 axes"),
        (SLOTS | {"slots": np.int64([0])}, ValueError, r"slots has shape \(1,\)"),
        (SLOTS | {"slots": np.zeros(2, "f")}, TypeError, "slots has dtype float32"),
        (SLOTS | {"slots": [0, 1]}, TypeError, "slots is a list"),
        (SLOTS | FP8_CACHE | {"k_scale": np.ones((2, 2), "f")}, ValueError, "slots have no batch"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    before = CACHE.k.copy(), CACHE.v.copy()
    arguments = {"k_cache": CACHE.k, "v_cache": CACHE.v, "k": K, "v": V, **CACHE.paging}
    with pytest.raises(error, match=message):
        tileattn.append_kv(**arguments | change)
    np.testing.assert_array_equal((CACHE.k, CACHE.v), before)

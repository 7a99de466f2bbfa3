"""attention_paged.

Cases on `backend` keep to causal bf16 at d = 64 and to one set of all features, because the
emulator compiles each kernel anew. Up to 8 queries take the decode kernel, and more the forward's.
"""

import numpy as np
import pytest
from backends import NumPyBackend, guarded
from caches import (
    check_paged,
    judge_paged,
    normal,
    random_cache,
    random_queries,
    run_paged,
)

import tileattn
from tileattn import _core

LENGTHS = [300, 0, 81, 1]
EACH_KERNEL = pytest.mark.parametrize("seq_q", [1, 70], ids=["decode", "chunk"])
EACH_QUERY_SHAPE = pytest.mark.parametrize(
    "seq_q", [1, 4, 70, [70, 2, 0, 1]], ids=["one", "four", "chunk", "packed"]
)


def all_features(heads, batch):
    return {
        "causal": False,
        "window": (100, 2),
        "scale": 0.11,
        "softcap": 3.0,
        "alibi_slopes": np.linspace(0.005, 0.05, batch * heads, dtype="f").reshape(batch, heads),
        "sinks": np.linspace(-1, 6, heads, dtype="f"),
    }


def bits(array):
    return array.view(f"u{array.itemsize}")


def decode_kernels(gpu, cache, *arguments, **options):
    (plan,) = _core.logged_plans(lambda: check_paged(gpu, cache, *arguments, **options))
    return [name.split("_")[1] for name in plan.kernels]


@EACH_QUERY_SHAPE
@pytest.mark.parametrize("page_size", [None, 16])
def test_query_shapes(backend, page_size, seq_q):
    check_paged(backend, random_cache(LENGTHS, page_size, kv_heads=1), seq_q)


@pytest.mark.parametrize("page_size", [1, 5, 48, 256])
def test_page_sizes(backend, page_size):
    check_paged(backend, random_cache(LENGTHS, page_size, kv_heads=1), [3, 1, 40, 1])


@EACH_KERNEL
@pytest.mark.parametrize(("dim", "dim_v"), [(32, 32), (72, 72), (192, 128), (256, 256)])
def test_pages_of_one_token(hardware, seq_q, dim, dim_v):
    check_paged(hardware, random_cache([1300, 0, 33], 1, kv_heads=1, dim=dim, dim_v=dim_v), seq_q)


@EACH_KERNEL
def test_k_and_v_in_one_allocation_with_heads_before_tokens(backend, seq_q):
    check_paged(backend, random_cache([150, 77], fused=True), seq_q)


@EACH_KERNEL
def test_shared_pages(backend, seq_q):
    cache = random_cache([150, 90, 70], kv_heads=1)
    cache.page_table[1:, :4] = cache.page_table[0, :4]
    cache.page_table[0, 6] = cache.page_table[0, 5]
    check_paged(backend, cache, seq_q)


def test_a_packed_mix_with_empty_requests_and_rows_outside_every_request(backend):
    cache = random_cache([200, 33, 0, 140, 0, 64, 9, 5], kv_heads=1)
    offsets = np.cumsum([3, 1, 0, 0, 130, 2, 8, 9, 7], dtype=np.int32)
    q = normal(cache.k.dtype, offsets[-1] + 5, 4, 64)
    options = {"causal": True, "cu_seqlens_q": offsets}
    judge_paged(q, cache, *run_paged(backend, q, cache, **options), **options)


@pytest.mark.parametrize(
    "lengths", [[0] + [1] * 40, [2, 1, 23, 0, 2, 9] + [0] * 35], ids=["decodes", "others"]
)
@pytest.mark.parametrize("sinks", [None, np.float32([3, -1, 0, 9])], ids=["plain", "sinks"])
def test_as_many_packed_queries_as_requests(backend, lengths, sinks):
    cache = random_cache([200, 933, 0, 140, 5] * 8, kv_heads=1)
    q = normal(cache.k.dtype, 40, 4, 64)
    options = {"causal": True, "cu_seqlens_q": np.cumsum(lengths, dtype=np.int32), "sinks": sinks}
    judge_paged(q, cache, *run_paged(backend, q, cache, **options), **options)


def test_packed_decodes_launch_no_idle_kernel(gpu):
    assert decode_kernels(gpu, random_cache(LENGTHS), [1, 1, 1, 1]) == ["decode", "combine"]


@pytest.mark.parametrize("has_features", [False, True])
@pytest.mark.parametrize(("seq_q", "page_size"), [(1, 16), (3, 5)])
def test_a_block_takes_a_short_request_whole(gpu, has_features, seq_q, page_size):
    """Its warps divide the keys, and some get none."""
    dtype, dim = ("fp16", 128) if has_features else ("bf16", 64)
    options = all_features(4, 4) if has_features else {}
    cache = random_cache([150, 0, 33, 1], page_size, dtype=dtype, kv_heads=1, dim=dim)
    assert decode_kernels(gpu, cache, seq_q, 4, **options) == ["decode"]


def test_short_requests_whose_blocks_share_an_sm(gpu):
    """Those blocks have three warps."""
    lengths = np.resize([500, 0, 33, 1, 290, 64], _core.Gpu.present(0).sm_count * 3 // 2)
    assert decode_kernels(gpu, random_cache(lengths.tolist(), kv_heads=1), 1, 4) == ["decode"]


@pytest.mark.parametrize(("seq_q", "group"), [(1, 4), (1, 48), (4, 4), (3, 8)])
def test_a_large_batch_of_short_requests_is_never_split(gpu, seq_q, group):
    """They have more tiles than the GPU holds at once."""
    lengths = np.resize([60, 0, 33, 1, 63, 17, 48], 10 * _core.Gpu.present(0).sm_count + 1)
    cache = random_cache(lengths.tolist(), kv_heads=1)
    assert decode_kernels(gpu, cache, seq_q, group) == ["decode"]


@pytest.mark.parametrize("lengths", [[30000], [9000, 9100], [20, 25000, 0]])
def test_few_long_requests_are_split_within_blocks_and_among_them(gpu, lengths):
    cache = random_cache(lengths, kv_heads=1)
    assert decode_kernels(gpu, cache, 2, 8) == ["decode", "combine"]


@pytest.mark.parametrize("group", [1, 3, 20])
def test_groups(backend, group):
    check_paged(backend, random_cache([130, 17, 40]), [1, 8, 12], group)


@EACH_QUERY_SHAPE
@pytest.mark.parametrize("group", [1, 3, 4, 16, 20])
def test_groups_with_each_query_shape(hardware, group, seq_q):
    check_paged(hardware, random_cache(LENGTHS), seq_q, group)


@pytest.mark.parametrize(
    ("seq_q", "group", "page_size", "dim"),
    [
        (1, 48, 16, 64),
        (7, 6, 1, 128),
        (3, 8, 5, 64),
        (2, 80, 16, 32),
        (29, 1, 16, 64),
        (4, 8, 16, 256),
    ],
)
def test_warps_that_share_their_keys(gpu, seq_q, group, page_size, dim):
    cache = random_cache([1300, 0, 33, 5], page_size, kv_heads=1, dim=dim)
    if seq_q <= 8:
        # That family leaves such requests to the decode kernel, whatever the cost.
        gpu.of_family("ampere")
    (plan,) = _core.logged_plans(lambda: check_paged(gpu, cache, seq_q, group, window=(900, 0)))
    assert "decode" in plan.kernels[0]


def test_very_uneven_lengths(backend):
    check_paged(backend, random_cache([0, 1, 2500, 2, 0, 15, 16, 17, 700, 0], kv_heads=1), 1)


@pytest.mark.parametrize("seq_q", [1, 3])
def test_one_long_request_among_hundreds(hardware, seq_q):
    lengths = [request % 7 for request in range(300)]
    lengths[111] = 20_000
    check_paged(hardware, random_cache(lengths, kv_heads=1), seq_q)


@pytest.mark.parametrize(("lengths", "seq_q"), [([], 1), ([5], 0), ([0, 0], 1), ([5, 9], [0, 0])])
def test_nothing_to_do(backend, lengths, seq_q):
    check_paged(backend, random_cache(lengths), seq_q)


@EACH_QUERY_SHAPE
def test_all_features_at_once(backend, seq_q):
    cache = random_cache(LENGTHS, dtype="fp16", kv_heads=1, dim=128)
    check_paged(backend, cache, seq_q, **all_features(4, len(LENGTHS)))


@pytest.mark.parametrize(
    "options",
    [
        {"causal": False},
        {"window": (0, 0)},
        {"window": (37, None)},
        {"causal": False, "window": (None, 1)},
        {"softcap": 2.0},
        {"scale": 0.0},
        {"scale": -0.2},
        {"alibi_slopes": np.linspace(0.005, 0.05, 8, dtype="f")},
        {"sinks": np.linspace(-1, 6, 8, dtype="f")},
        {"q_offset": 20},
        {"q_offset": np.int64([150, 3, -2, 0])},
    ],
    ids=lambda options: "-".join(options),
)
def test_each_option(hardware, options):
    check_paged(hardware, random_cache(LENGTHS), [4, 2, 70, 1], **options)


@pytest.mark.parametrize(
    ("dtype", "dim", "dim_v"),
    [
        ("fp16", 40, 40),
        ("fp32", 64, 64),
        ("bf16", 72, 72),
        ("fp16", 96, 96),
        ("bf16", 128, 128),
        ("bf16", 192, 128),
        ("fp16", 256, 256),
        ("bf16", 512, 512),
    ],
)
def test_head_dims(hardware, dtype, dim, dim_v):
    if dtype not in hardware.dtypes:
        pytest.skip("only the CPU takes fp32")
    cache = random_cache(LENGTHS, dtype=dtype, dim=dim, dim_v=dim_v)
    check_paged(hardware, cache, [1, 2, 70, 1])


def test_a_head_dim_below_the_kernels_width(backend):
    check_paged(backend, random_cache([90, 150], kv_heads=1, dim=40), [20, 2])


def test_nan_in_a_query_reaches_its_row_only(backend):
    cache = random_cache([300, 81], kv_heads=1)
    q, _ = random_queries(cache, 2)
    q[0, 1, 2, 5] = np.nan
    judge_paged(q, cache, *run_paged(backend, q, cache, causal=True), causal=True)


@pytest.mark.parametrize("seq_q", [1, 4, 40])
def test_batch_invariance(backend, seq_q):
    cache = random_cache([1100, 70, 0, 600], kv_heads=1)
    q, _ = random_queries(cache, seq_q)
    options = {"causal": True, "batch_invariant": True}
    out, lse = run_paged(backend, q, cache, **options)
    judge_paged(q, cache, out, lse, causal=True)

    def assert_same(request, own_out, own_lse):
        np.testing.assert_array_equal(bits(own_out), bits(out[request]))
        np.testing.assert_array_equal(bits(own_lse), bits(lse[request]))

    for request in (0, 3):
        alone = cache.of_requests([request])
        alone.page_table = alone.page_table[:, : -(-alone.seqlens_k[0] // 16)]
        (own_out,), (own_lse,) = run_paged(backend, q[[request]], alone, **options)
        assert_same(request, own_out, own_lse)

    packed = np.concatenate([normal(q.dtype, 30, 4, 64), q[0], q[3, :1]])
    offsets = np.cumsum([0, 30, seq_q, 1], dtype=np.int32)
    mix = run_paged(backend, packed, cache.of_requests([1, 0, 3]), cu_seqlens_q=offsets, **options)
    assert_same(0, mix[0][30:-1], mix[1][:, 30:-1])


@pytest.mark.parametrize("dim", [64, 256])
def test_batch_invariance_between_whole_and_shared_requests(hardware, dim):
    """Alone a request is split over the GPU; in a large batch most are not split at all."""
    lengths = np.random.default_rng(0).integers(1, 200, 100)
    cache = random_cache(lengths, kv_heads=8, dim=dim)
    q, _ = random_queries(cache, 1)
    options = {"causal": True, "batch_invariant": True}
    together = run_paged(hardware, q, cache, **options)
    for request in range(0, 100, 19):
        alone = run_paged(hardware, q[[request]], cache.of_requests([request]), **options)
        for own, of_all in zip(alone, together, strict=True):
            np.testing.assert_array_equal(bits(own[0]), bits(of_all[request]))


def test_chunks_among_more_decodes_than_a_warp_has_lanes(backend):
    lengths_q = [1] * 33 + [150] + [0, 2] * 17 + [9, 1]
    check_paged(
        backend, random_cache([200 if n > 8 else 20 for n in lengths_q], kv_heads=1), lengths_q
    )


def test_each_framework_allocates_the_results(framework):
    cache = random_cache([130, 17], kv_heads=1)
    q, _ = random_queries(cache, 2)
    inputs, paging = (
        [*map(framework.place, (q, cache.k, cache.v))],
        framework.place_options(cache.paging),
    )
    out, lse = tileattn.attention_paged(*inputs, causal=True, return_lse=True, **paging)
    judge_paged(q, cache, framework.download(out), framework.download(lse), causal=True)
    alone = tileattn.attention_paged(*inputs, causal=True, **paging)
    np.testing.assert_array_equal(bits(framework.download(alone)), bits(framework.download(out)))


def test_awkward_layouts_of_all_but_the_cache(framework):
    cache = random_cache([130, 17], kv_heads=1)
    cache.seqlens_k = cache.seqlens_k.repeat(2)[::2]
    cache.page_table = np.asfortranarray(cache.page_table)
    q = normal(cache.k.dtype, 2, 2, 4, 128)[..., 1::2]
    out = guarded((2, 2, 64, 4), q.dtype, shift=1).swapaxes(-1, -2)
    judge_paged(q, cache, *run_paged(framework, q, cache, out=out, causal=True), causal=True)


@pytest.mark.parametrize("name", ["k", "v"])
def test_a_cache_is_never_copied(framework, name):
    cache = random_cache([20])
    setattr(cache, name, getattr(cache, name).repeat(2, axis=-1)[..., ::2])
    with pytest.raises(ValueError, match=f"{name}_cache"):
        check_paged(framework, cache, 1)


def test_a_gpu_refuses_a_cache_of_an_odd_head_dim(gpu):
    with pytest.raises(ValueError, match="k_cache"):
        check_paged(gpu, random_cache([20], dim=59), 1)


def test_the_cpu_takes_any_head_dim():
    check_paged(NumPyBackend(), random_cache([20, 50], dim=59), 3)


CACHE = random_cache([20, 40], dtype="fp32")
Q, _ = random_queries(CACHE, 1)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": [1.0]}, TypeError, "q is a list"),
        ({"q": Q[0]}, ValueError, "q must have the 4 axes"),
        ({"k_cache": None}, TypeError, "k_cache is a NoneType"),
        ({"k_cache": CACHE.k[0]}, ValueError, "k_cache must have the 4 axes"),
        ({"k_cache": CACHE.k.astype(">f4")}, ValueError, "k_cache is byte-swapped"),
        ({"v_cache": CACHE.v.astype(np.float16)}, TypeError, "v_cache has dtype fp16"),
        ({"v_cache": CACHE.v[1:]}, ValueError, "v_cache has shape"),
        ({"seqlens_k": None}, TypeError, "seqlens_k is a NoneType"),
        ({"seqlens_k": [20, 40]}, TypeError, "seqlens_k is a list"),
        ({"seqlens_k": np.ones(2, "f")}, TypeError, "seqlens_k has dtype float32"),
        ({"seqlens_k": np.int32([20])}, ValueError, "seqlens_k"),
        ({"page_table": CACHE.page_table[0]}, ValueError, "page_table"),
        ({"page_table": CACHE.page_table.astype("i2")}, TypeError, "page_table has dtype int16"),
        ({"page_table": None}, ValueError, "k_cache"),
        ({"cu_seqlens_q": np.int32([0, 1, 2])}, ValueError, "q must have the 3 axes"),
        ({"batch_invariant": 1}, TypeError, "batch_invariant is 1"),
        ({"check": "yes"}, TypeError, "check is 'yes'"),
        ({"window": (-1, 0)}, ValueError, "window"),
        ({"out": np.zeros((2, 1, 8, 64), "f")[..., ::2]}, ValueError, "out has shape"),
        ({"out": Q}, ValueError, "out overlaps q"),
        ({"out": np.broadcast_to(Q.copy(), Q.shape)}, ValueError, "out is read-only"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    out = np.zeros_like(Q)
    arguments = {"q": Q, "k_cache": CACHE.k, "v_cache": CACHE.v, "out": out, **CACHE.paging}
    with pytest.raises(error, match=message):
        tileattn.attention_paged(**arguments | change)
    assert not out.any()

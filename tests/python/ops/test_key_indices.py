"""Top-k attention, in which each query names the keys that it may see."""

import numpy as np
import pytest
from backends import attention_backward, packed_inputs, random_inputs
from caches import check_paged, latent_cache, random_cache, random_queries, run_paged
from test_batch_invariance import assert_same_bits

import tileattn

# The Hopper family takes the widest heads, and the sparse family all others.
DIMS = [(64, 64), (576, 512)]
each_width = pytest.mark.parametrize(("dim", "dim_v"), DIMS)


def random_indices(lengths, top_k, seed=0):
    """For queries whose sequences have these lengths. A fifth of the entries are negative."""
    random, lengths = np.random.default_rng(seed), np.asarray(lengths)
    indices = random.integers(np.maximum(lengths, 1)[..., None], size=(*lengths.shape, top_k))
    is_skipped = (random.random(indices.shape) < 0.2) | (lengths[..., None] == 0)
    return np.where(is_skipped, -1 - indices, indices).astype(np.int32)


def sparse_inputs(dim, dim_v, top_k=150, dtype="bf16", **shape):
    shape = {"seq_q": 3, "seq_k": 300, "heads": 20, "kv_heads": 1} | shape
    q, k, v = random_inputs(dtype, dim=dim, dim_v=dim_v, **shape)
    indices = random_indices(np.full(q.shape[:2], k.shape[1]), top_k)
    return (q, k, k[..., :dim_v] if dim > 256 else v), indices


@pytest.mark.parametrize(
    ("dtype", "dim", "dim_v"),
    [
        ("bf16", 40, 40),
        ("fp16", 128, 128),
        ("bf16", 192, 128),
        ("fp16", 512, 512),
        ("bf16", 576, 512),
    ],
)
def test_head_dims(backend, dtype, dim, dim_v):
    inputs, indices = sparse_inputs(dim, dim_v, dtype=dtype)
    backend.check(*inputs, key_indices=indices)


@each_width
@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (6, 2), (128, 1)])
def test_heads(backend, dim, dim_v, heads, kv_heads):
    inputs, indices = sparse_inputs(dim, dim_v, heads=heads, kv_heads=kv_heads, seq_q=2)
    backend.check(*inputs, key_indices=indices.astype(np.int64))


@each_width
@pytest.mark.parametrize("top_k", [0, 1, 64, 700])
def test_any_number_of_entries(backend, dim, dim_v, top_k):
    inputs, indices = sparse_inputs(dim, dim_v, top_k, batch=1, seq_q=1, seq_k=50)
    backend.check(*inputs, key_indices=indices)


def test_wide_values_of_their_own(backend):
    inputs = random_inputs("bf16", seq_q=2, seq_k=200, heads=4, kv_heads=2, dim=512)
    backend.check(*inputs, key_indices=random_indices(np.full((2, 2), 200), 140))


@each_width
def test_positions_still_apply_and_other_keys_are_never_read(backend, dim, dim_v):
    (q, k, v), indices = sparse_inputs(dim, dim_v)
    options = {"causal": True, "window": (120, 0), "q_offset": np.int32([150, 297])}
    options |= {
        "key_range": np.int32([[70, 300], [0, 250]]),
        "key_indices": indices[..., ::-1].copy(),
    }
    expected = backend.check(q, k, v, **options)
    is_read = np.zeros((2, 301), bool)
    for batch, (first, end) in enumerate([(70, 153), (177, 250)]):
        is_read[batch, indices[batch].clip(-1)] = True
        is_read[batch, :first] = is_read[batch, end:] = False
    k[~is_read[:, :-1]] = v[~is_read[:, :-1]] = np.nan
    np.testing.assert_array_equal(backend.run(q, k, v, **options)[0], expected)


@each_width
def test_softcap_and_sinks(backend, dim, dim_v):
    inputs, indices = sparse_inputs(dim, dim_v)
    indices[1, 1] = -1
    sinks = np.linspace(-3, 5, 20, dtype=np.float32)
    backend.check(*inputs, key_indices=indices, softcap=2.0, sinks=sinks)


@each_width
def test_alibi_a_bias_and_a_mask(backend, dim, dim_v):
    (q, k, v), indices = sparse_inputs(dim, dim_v)
    random = np.random.default_rng(1)
    options = {
        "key_indices": indices,
        "alibi_slopes": np.linspace(0, 0.02, 20, dtype=np.float32),
        "bias": random.standard_normal((20, 3, 300), np.float32),
        "mask": (random.random((2, 20, 1, 300)) < 0.7) & (np.arange(300) % 5 != 0),
    }
    expected = backend.check(q, k, v, **options)
    k[:, ::5] = v[:, ::5] = np.nan
    np.testing.assert_array_equal(backend.run(q, k, v, **options)[0], expected)


@each_width
def test_packed(backend, dim, dim_v):
    queries, keys = [3, 0, 2, 4], [200, 9, 0, 31]
    shape = {"heads": 4, "kv_heads": 1, "dim": dim, "dim_v": dim_v}
    (q, k, v), offsets = packed_inputs("bf16", queries, keys, **shape)
    q = np.concatenate([q, q[:1]])  # a row outside the sequences, whose entries are never read
    indices = random_indices([*np.repeat(keys, queries), 10**6], 70)
    backend.check(q, k, v, key_indices=indices, causal=True, **offsets)


@pytest.mark.parametrize(("page_size", "dtype"), [(1, "bf16"), (64, "bf16"), (16, "e4m3")])
@pytest.mark.parametrize("make_cache", [random_cache, latent_cache])
def test_paged(backend, make_cache, page_size, dtype):
    cache = make_cache([500, 2, 77], page_size, dtype=dtype)
    check_paged(
        backend, cache, 2, 8, key_indices=random_indices(cache.seqlens_k[:, None].repeat(2, 1), 300)
    )


@pytest.mark.parametrize("make_cache", [random_cache, latent_cache])
def test_a_mixed_batch(backend, make_cache):
    cache, queries = make_cache([300, 40, 77], 16), [1, 6, 2]
    check_paged(
        backend, cache, queries, 8, key_indices=random_indices(cache.seqlens_k.repeat(queries), 90)
    )


@each_width
def test_a_row_has_the_same_bits_in_any_batch(backend, dim, dim_v):
    (q, k, v), indices = sparse_inputs(dim, dim_v, 2048 + 130, batch=1, seq_q=4)
    out, lse = backend.run(q, k, v, key_indices=indices, batch_invariant=True)
    alone = backend.run(q[:, 2:3], k, v, key_indices=indices[:, 2:3], batch_invariant=True)
    assert_same_bits(alone, (out[:, 2:3], lse[..., 2:3]), "one query")


@pytest.mark.parametrize("make_cache", [random_cache, latent_cache])
@pytest.mark.parametrize("fault", ["index", "huge index", "page", "length"])
def test_an_entry_that_is_out_of_range(backend, make_cache, fault):
    cache = make_cache([100, 100], 16)
    q, _ = random_queries(cache, 2, 4)
    indices = np.tile(np.arange(80), (2, 2, 1))
    cache.page_table[0, 6] = -1  # which no entry names
    is_bad = np.array([[False, False], [fault == "length", True]])
    if fault == "length":
        cache.seqlens_k[1] = 10**6
    else:
        indices[1, 1, 70] = {"index": 100, "huge index": 2**32 + 5, "page": 97}[fault]
        cache.page_table[1, 6] = -1
    message = {"page": r"page_table\[1, 6\]", "length": r"seqlens_k\[1\]"}.get(
        fault, r"key_indices\[1, 1, 70\] is \d+, but sequence 1 has only 100 keys"
    )
    with pytest.raises(ValueError, match=message):
        run_paged(backend, q, cache, key_indices=indices, check=backend.on_gpu)
    if backend.on_gpu:
        out, lse = run_paged(backend, q, cache, key_indices=indices)
        np.testing.assert_array_equal(
            np.isnan(out), np.broadcast_to(is_bad[..., None, None], out.shape)
        )
        np.testing.assert_array_equal(np.isnan(lse), np.broadcast_to(is_bad[:, None], lse.shape))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key_indices": np.zeros((2, 20, 3, 5), np.int32)}, ValueError, r"\(2, 3, top_k\)"),
        ({"key_indices": np.zeros((2, 3, 5), np.float32)}, TypeError, "key_indices has dtype"),
        ({"key_indices": np.full((2, 3, 5), 300)}, ValueError, "has only 300 keys"),
        ({"dropout": 0.1}, ValueError, "key_indices is for inference only"),
    ],
)
def test_refusals(change, error, message):
    inputs, indices = sparse_inputs(64, 64)
    with pytest.raises(error, match=message):
        tileattn.attention(*inputs, **{"key_indices": indices} | change)


def test_it_has_no_backward():
    inputs, indices = sparse_inputs(64, 64)
    out, lse = tileattn.attention(*inputs, key_indices=indices, return_lse=True)
    with pytest.raises(ValueError, match="inference only"):
        attention_backward(*inputs, out, lse, out, key_indices=indices)


@pytest.mark.parametrize("compiles", [False, True])
def test_torch(compiles):
    torch = pytest.importorskip("torch")
    inputs, indices = sparse_inputs(64, 64, dtype="fp32")
    attend = tileattn.attention
    if compiles:
        attend = torch.compile(attend, fullgraph=True, backend="aot_eager")
    *tensors, entries = map(torch.from_numpy, (*inputs, indices))
    expected = tileattn.attention(*inputs, key_indices=indices)
    np.testing.assert_array_equal(attend(*tensors, key_indices=entries), expected)
    with pytest.raises(ValueError, match="attention with key_indices is for inference only"):
        tileattn.attention(tensors[0].requires_grad_(), *tensors[1:], key_indices=entries)

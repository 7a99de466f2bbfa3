"""Mask and score functions and block masks, on every back end.

Each function is a kernel of its own, so cases on `backend` keep to MASK and SCORE together, in bf16
at d = 64. They may vary the numbers and arrays.
"""

import numpy as np
import pytest
import reference
from backends import packed_inputs, random_inputs, random_upstream
from caches import check_paged, random_cache
from features import draw_options
from mods import Mod, index_grid

import tileattn

LONGEST = 600
REACH = 20


def documents(*starts):
    def is_kept(b, h, p, j, ids):
        return (ids[p] == ids[j]) & (j <= p + 3 * h + b)

    return Mod(is_kept, np.searchsorted(starts, np.arange(LONGEST), "right").astype(np.int32))


def distance(p, j):
    return np.clip(j - p, -REACH, REACH) + REACH


def relative_bias(cap):
    def biased(score, b, h, p, j, table):
        return cap * np.tanh(score / cap) + table[h, distance(p, j)]

    return Mod(biased, np.random.default_rng(0).standard_normal((8, 2 * REACH + 1), np.float32))


MASK, SCORE = documents(30, 128), relative_bias(3.0)
BOTH = {"mask_mod": MASK, "score_mod": SCORE}


def long_inputs(dtype="bf16", **shape):
    """MASK hides some of their blocks, keeps one whole, and cuts through others."""
    return random_inputs(dtype, **{"batch": 1, "seq_q": 300, "seq_k": 330} | shape)


@pytest.mark.parametrize(("starts", "cap"), [((30, 128), 3.0), ((129,), 0.5)])
def test_forward(backend, starts, cap):
    backend.check(*long_inputs(), mask_mod=documents(*starts), score_mod=relative_bias(cap))


def test_backward_with_the_gradient_of_a_table(backend):
    q, k, v = long_inputs(kv_heads=1)
    d_out, d_lse = random_upstream(q, v)
    actual = backend.run_backward(q, k, v, d_out, d_lse=d_lse, wants_d_captured=[True], **BOTH)
    d_table = actual.pop("d_captured[0]")
    reference.judge_gradients(q, k, v, d_out, actual, d_lse=d_lse, **BOTH)

    # The table's entries are a bias that follows the cap.
    grid, (table,) = index_grid(q, k), SCORE.arrays
    entries = tuple(np.broadcast_arrays(grid[0], grid[1], distance(*grid[2:]))[1:])
    options = {"softcap": 3.0, "bias": table[entries], "mask": MASK(*grid)}
    terms = reference.gradients(q, k, v, d_out, d_lse, **options)["d_bias"]
    expected = np.zeros(table.shape)
    np.add.at(expected, entries, terms)
    assert not d_table[q.shape[2] :].any()
    limit = 2 * reference.NORM_LIMITS[q.dtype.type]
    assert np.linalg.norm(d_table - expected) <= limit * np.linalg.norm(expected)


@pytest.mark.parametrize("name", list(BOTH))
def test_one_function_alone(hardware, name):
    inputs = long_inputs("fp16", dim=128)
    hardware.check(*inputs, **{name: BOTH[name]})
    hardware.check_backward(*inputs, **{name: BOTH[name]})


def test_with_the_other_options(hardware):
    inputs = random_inputs("bf16", seq_q=140, seq_k=200, heads=4, kv_heads=2)
    features = ["left", "softcap", "alibi", "sinks", "bias", "mask", "key_range", "dropout"]
    options = draw_options([*features, "deterministic"], *inputs) | BOTH
    options["q_offset"] = np.int32([60, 17])
    hardware.check(*inputs, **options)
    hardware.check_backward(*inputs, **options)


def test_packed_sequences_count_from_their_own_start(hardware):
    inputs, offsets = packed_inputs("bf16", [140, 0, 33], [150, 9, 200])
    hardware.check(*inputs, **offsets, **BOTH)
    hardware.check_backward(*inputs, **offsets, **BOTH)


@pytest.mark.parametrize("seq_q", [1, [130, 1, 3]], ids=["decode", "mixed"])
def test_a_cache_gives_the_query_its_position(hardware, seq_q):
    check_paged(hardware, random_cache([400, 35, 131]), seq_q, causal=False, **BOTH)


def test_a_row_whose_keys_are_all_hidden_gives_zero(hardware):
    out = hardware.check(*long_inputs(), mask_mod=Mod(lambda b, h, p, j: (p > 200) & (j % 2 == 0)))
    assert not out[:, :171].any()


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float64", "float8_e4m3fn"]
)
def test_a_captured_array_may_have_any_dtype_and_strides(place, dtype):
    steps = np.random.default_rng(0).integers(0, 4, (90, 4)).astype(dtype)
    score_mod = Mod(lambda score, b, h, p, j, table: score + table[h, j], steps[:, ::2].T)
    place.check(*random_inputs("fp16"), score_mod=score_mod)


def test_each_kind_of_array_can_be_captured(framework):
    (table,), (ids,) = SCORE.arrays, MASK.arrays
    options = {
        "score_mod": Mod(SCORE.function, table.astype(np.float64)),
        "mask_mod": Mod(MASK.function, ids.astype(np.uint8)),
    }
    framework.check(*long_inputs(), **options)


def kept_blocks(kept):
    """Whether each block of 128 has any kept score, and whether it has only such."""
    rows, columns = (np.arange(0, size, 128) for size in kept.shape[2:])
    return [
        join.reduceat(join.reduceat(kept, rows, axis=2), columns, axis=3)
        for join in (np.logical_or, np.logical_and)
    ]


@pytest.mark.parametrize("q_offset", [None, 100])
def test_a_block_mask_has_exactly_the_blocks_of_its_function(framework, q_offset):
    q, k, _ = long_inputs(batch=2)
    placed = MASK.placed(framework)
    mask = tileattn.block_mask(placed, 2, 2, 300, 330, like=framework.place(q), q_offset=q_offset)
    keep, full = kept_blocks(MASK(*index_grid(q, k, q_offset)))
    assert full.any()
    np.testing.assert_array_equal(framework.download(mask.keep), keep)
    np.testing.assert_array_equal(framework.download(mask.full), full)


def check_with_blocks(backend, inputs, block_mask, **equivalent):
    d_out, _ = random_upstream(inputs[0], inputs[2])
    offsets = {name: x for name, x in equivalent.items() if name.startswith("cu_seqlens")}
    reference.judge(*inputs, *backend.run(*inputs, block_mask=block_mask, **offsets), **equivalent)
    actual = backend.run_backward(*inputs, d_out, block_mask=block_mask, **offsets)
    reference.judge_gradients(*inputs, d_out, actual, **equivalent)


def test_a_block_mask_stands_for_its_function(hardware):
    inputs = long_inputs()
    like = hardware.place(inputs[0])
    mask = tileattn.block_mask(MASK.placed(hardware), None, 2, 300, 330, like=like)
    check_with_blocks(hardware, inputs, mask, mask_mod=MASK)


@pytest.mark.parametrize("size", [64, (128, 48)])
def test_a_table_of_blocks(hardware, size):
    rows, columns = np.broadcast_to(size, 2)
    keep = np.random.default_rng(0).random((1, 2, -(-300 // rows), -(-330 // columns))) < 0.4
    mask = tileattn.BlockMask.from_blocks(hardware.place(keep), size)
    kept = keep.repeat(rows, 2).repeat(columns, 3)[..., :300, :330]
    check_with_blocks(hardware, long_inputs(), mask, mask=kept)


def test_a_table_of_blocks_for_packed_sequences(hardware):
    inputs, offsets = packed_inputs("bf16", [150, 70])
    keep = np.random.default_rng(1).random((2, 2, 3, 3)) < 0.6
    mask = tileattn.BlockMask.from_blocks(hardware.place(keep), 64)
    equivalent = Mod(lambda b, h, p, j: keep[b, h, p // 64, j // 64])
    check_with_blocks(hardware, inputs, mask, mask_mod=equivalent, **offsets)


def is_causal(b, h, p, j):
    return j <= p


X = np.zeros((1, 256, 1, 8), np.float32)


def test_a_block_mask_describes_itself():
    mask = tileattn.block_mask(is_causal, None, None, 384, 384, like=X)
    assert (mask.shape, mask.mask_mod) == ((1, 1, 384, 384), is_causal)
    np.testing.assert_array_equal(mask.to_dense()[0, 0], np.tri(3, dtype=np.int32), strict=True)
    title = "BlockMask(shape=(1, 1, 384, 384), sparsity=33.3%)"
    assert str(mask).splitlines() == [title, "░░· ·", "██░░·", "████░░"]
    large = tileattn.BlockMask.from_blocks(np.tri(100, dtype=bool)[None, None], 64)
    assert str(large).splitlines()[-1] == "██" * 14 + "░░"


def test_a_block_mask_is_only_for_its_own_lengths_and_offset():
    mask = tileattn.block_mask(is_causal, None, None, 256, 256, like=X)
    with pytest.raises(ValueError, match=r"for \(seq_q, seq_k\) = \(256, 256\), .* \(200, 256\)"):
        tileattn.attention(X[:, :200], X, X, block_mask=mask)
    with pytest.raises(ValueError, match="q_offset of 0, but the call's is 5"):
        tileattn.attention(X, X, X, block_mask=mask, q_offset=5)
    with pytest.raises(ValueError, match="known only on the device"):
        tileattn.attention(X, X, X, block_mask=mask, q_offset=np.int32([0]))


def test_ragged_sequences_may_outgrow_the_blocks_of_a_function():
    early = Mod(lambda b, h, p, j: (j < 290) & (j <= p))
    mask = tileattn.block_mask(early, None, None, 100, 100, like=X)
    inputs, offsets = packed_inputs("fp32", [300, 20], [310, 40])
    out = tileattn.attention_varlen(*inputs, **offsets, block_mask=mask)
    reference.judge(*inputs, out, **offsets, mask_mod=early)


@pytest.mark.parametrize(("lengths_q", "lengths_k"), [([9, 257], [9, 256]), ([9, 256], [9, 257])])
def test_but_not_blocks_that_were_given(lengths_q, lengths_k):
    inputs, offsets = packed_inputs("fp32", lengths_q, lengths_k)
    message = (
        rf"covers 256 queries and 256 keys, but sequence 1 has {lengths_q[1]} and {lengths_k[1]}"
    )
    with pytest.raises(ValueError, match=message):
        tileattn.attention_varlen(*inputs, **offsets, block_mask=one_block())
    cache = random_cache([257])
    with pytest.raises(ValueError, match="covers 256 queries and 256 keys"):
        tileattn.attention_paged(
            cache.k[:1, :1], cache.k, cache.v, **cache.paging, block_mask=one_block()
        )


def one_block(shape=(1, 1, 1, 1), dtype=bool, size=256):
    return tileattn.BlockMask.from_blocks(np.ones(shape, dtype), size)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: one_block(dtype=np.uint8), TypeError, "keep has dtype uint8"),
        (lambda: one_block((1, 1)), ValueError, r"keep has shape \(1, 1\)"),
        (lambda: one_block(size=0), ValueError, "block_size is 0"),
        (lambda: tileattn.attention(X, X, X, block_mask=one_block(size=64)), ValueError, "needs"),
        (lambda: tileattn.attention(X, X, X, block_mask=is_causal), TypeError, "a tileattn.Block"),
        (
            lambda: tileattn.attention(X, X, X, mask_mod=one_block()),
            TypeError,
            "must be a function",
        ),
        (
            lambda: tileattn.attention(X, X, X, block_mask=one_block(), mask_mod=is_causal),
            ValueError,
            "takes its place",
        ),
        (lambda: tileattn.block_mask(is_causal, -1, 1, 8, 8, like=X), ValueError, "batch is -1"),
        (lambda: tileattn.block_mask(is_causal, 1, 1, 8.0, 8, like=X), TypeError, "seq_q is 8.0"),
        (
            lambda: tileattn.block_mask(is_causal, 1, 1, 8, 8, like="cpu"),
            TypeError,
            "like is a str",
        ),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call()

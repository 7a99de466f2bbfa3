"""Packed sequences, on every back end."""

import numpy as np
import pytest
from backends import packed_inputs

LENGTHS = [130, 1, 70, 260], [200, 77, 5, 260]


@pytest.mark.parametrize(
    ("lengths_q", "lengths_k"),
    [
        LENGTHS,
        ([300], [200]),
        ([127, 128, 129, 64, 1], [129, 128, 127, 65, 256]),
        ([0, 0, 900], [0, 1, 2000]),
        ([70, 0, 140, 0], [0, 300, 90, 0]),
        ([1] * 40 + [700] + [1] * 40, None),
    ],
    ids=["mixed", "alone", "tile edges", "empty first", "empty sides", "skewed"],
)
def test_lengths(backend, causal, lengths_q, lengths_k):
    inputs, packing = packed_inputs("bf16", lengths_q, lengths_k, heads=1)
    backend.check(*inputs, **packing, causal=causal)


@pytest.mark.parametrize(
    ("lengths_q", "lengths_k"),
    [([], []), ([0, 0], [0, 0]), ([0, 0], [3, 4]), ([70, 90], [0, 0])],
    ids=str,
)
def test_no_tokens(backend, lengths_q, lengths_k):
    inputs, packing = packed_inputs("bf16", lengths_q, lengths_k)
    assert not backend.check(*inputs, **packing).any()


def test_dim_192_with_values_of_128(hardware, causal):
    inputs, packing = packed_inputs("bf16", *LENGTHS, heads=4, kv_heads=2, dim=192, dim_v=128)
    hardware.check(*inputs, **packing, causal=causal)


@pytest.mark.parametrize(("max_seqlen_q", "max_seqlen_k"), [(260, 260), (1, 1), (66, 10**6)])
def test_hints_decide_nothing(backend, max_seqlen_q, max_seqlen_k):
    inputs, packing = packed_inputs("bf16", *LENGTHS)
    hints = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    backend.check(*inputs, **packing, **hints, causal=True)


def test_int64_and_strided_offsets_change_no_bit(backend):
    inputs, packing = packed_inputs("bf16", *LENGTHS)
    expected = backend.check(*inputs, **packing)
    wide = {name: offsets.astype(np.int64) for name, offsets in packing.items()}
    strided = {name: offsets.repeat(3)[::3] for name, offsets in packing.items()}
    for others in (wide, strided):
        np.testing.assert_array_equal(backend.check(*inputs, **others), expected)


def test_slices_of_a_fused_qkv(backend):
    inputs, packing = packed_inputs("bf16", LENGTHS[0])
    backend.check(*np.stack(inputs, axis=1).swapaxes(0, 1), **packing, causal=True)


def test_garbage_outside_the_sequences_changes_no_bit(backend, causal):
    (q, k, v), _ = packed_inputs("bf16", [600])
    packing = {"cu_seqlens_q": np.int32([140, 210, 301]), "cu_seqlens_k": np.int32([9, 150, 333])}
    clean = backend.check(q, k, v, **packing, causal=causal)
    q[:140] = q[301:] = k[:9] = k[333:] = v[:9] = v[333:] = np.nan
    np.testing.assert_array_equal(backend.check(q, k, v, **packing, causal=causal), clean)


@pytest.mark.parametrize("offsets", [[140, 210, 301], [250, 250], [250]], ids=str)
def test_rows_outside_the_sequences_have_only_their_sink(backend, offsets):
    inputs, _ = packed_inputs("bf16", [450], dim=128)
    options = {"window": (50, 50), "softcap": 3.0, "alibi_slopes": np.float32([0.01, 0.02])}
    packing = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], np.int32(offsets))
    backend.check(*inputs, **packing, **options, sinks=np.float32([-3, 2]))


@pytest.mark.parametrize("spoiled", range(3), ids=list("qkv"))
def test_nan_in_one_sequence_leaves_the_others_alone(backend, causal, spoiled):
    inputs, packing = packed_inputs("bf16", [100, 70, 140])
    clean = backend.check(*inputs, **packing, causal=causal)
    inputs[spoiled][100:170] = clean[100:170] = np.nan
    result = backend.check(*inputs, **packing, causal=causal)
    np.testing.assert_array_equal(result.astype(np.float32), clean.astype(np.float32))


@pytest.mark.parametrize(
    ("offsets_q", "offsets_k"),
    [
        ([-50, 100, 999], [-1, 200, 301]),
        ([0, 100, 300], [200, 50, 280]),
        ([0, 400, 500], [0, 2**31 - 1, -(2**31)]),
        ([-(2**32) + 5, 100, 2**32 + 150], [-(2**63), 2**32 + 5, 2**63 - 1]),
    ],
    ids=["outside", "falling keys", "int32 limits", "beyond int32"],
)
def test_wrong_offsets_are_clamped(backend, causal, offsets_q, offsets_k):
    inputs, _ = packed_inputs("bf16", [300])
    index = np.int64 if max(offsets_q) > 2**31 else np.int32
    packing = {"cu_seqlens_q": index(offsets_q), "cu_seqlens_k": index(offsets_k)}
    backend.check(*inputs, **packing, causal=causal)


TAILS = [[0, 0], [-1, -1, -1], [17, 60, 200], [0] * 40]


@pytest.mark.parametrize("tail", TAILS, ids=lambda tail: str(tail[:3]))
def test_an_unused_tail_of_offsets_is_empty_sequences(backend, tail):
    inputs, _ = packed_inputs("bf16", [200])
    offsets, whole = np.int32([0, 0, 40, 170, *tail]), np.int32([0, 0, 40, 170])
    shared = {"causal": True, "batch_invariant": True}
    options = shared | {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets}
    out = backend.check(*inputs, **options)
    expected, _ = backend.run(*inputs, **shared, cu_seqlens_q=whole, cu_seqlens_k=whole)
    np.testing.assert_array_equal(out, expected)
    backend.check_backward(*inputs, **options, deterministic=True)


@pytest.mark.parametrize("offsets_q", [[0, 300, 0, 300], [200, 50, 280, 10]], ids=str)
def test_the_batch_ends_where_either_offsets_fall(backend, offsets_q):
    inputs, packing = packed_inputs("bf16", [100] * 3)
    for name in packing:
        options = packing | {name: np.int32(offsets_q), "causal": True}
        backend.check(*inputs, **options)
        backend.check_backward(*inputs, **options, deterministic=True)


def test_an_unused_tail_after_hundreds_of_sequences(backend):
    inputs, packing = packed_inputs("bf16", [0] * 510 + [9, 1, 0, 30], heads=1)
    options = {name: np.pad(offsets, (0, 9)) for name, offsets in packing.items()}
    backend.check(*inputs, **options, causal=True)
    backend.check_backward(*inputs, **options, causal=True, deterministic=True)


@pytest.mark.parametrize(
    "hints", [{}, {"max_seqlen_q": 9, "max_seqlen_k": 9}], ids=["none", "wrong"]
)
def test_batch_invariance_needs_no_hints(backend, hints):
    inputs, packing = packed_inputs("bf16", [300] * 4, heads=1)
    options = {"causal": True, "batch_invariant": True}
    out, _ = backend.run(*inputs, **packing, **options, **hints)
    first = {name: offsets[:2] for name, offsets in packing.items()}
    alone, _ = backend.run(*(x[:300].copy() for x in inputs), **first, **options)
    np.testing.assert_array_equal(alone, out[:300])


@pytest.mark.parametrize("seq_q", [1, 20])
def test_batch_invariance(backend, seq_q):
    (q, k, v), packing = packed_inputs("bf16", [70, seq_q], [90, 1500], kv_heads=1)
    hints = {"max_seqlen_q": 70, "max_seqlen_k": 1500, "batch_invariant": True}
    out, lse = backend.run(q, k, v, **packing, **hints)
    alone = {"cu_seqlens_q": np.int32([0, seq_q]), "cu_seqlens_k": np.int32([0, 1500])}
    own_out, own_lse = backend.run(q[70:].copy(), k[90:].copy(), v[90:].copy(), **alone, **hints)
    np.testing.assert_array_equal(own_out, out[70:])
    np.testing.assert_array_equal(own_lse, lse[:, 70:])

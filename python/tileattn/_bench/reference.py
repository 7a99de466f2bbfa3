"""Attention and its gradients in float64, which the benchmark and the tests compare with."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_LARGEST_OFFSET = 2**30


class Reference:
    """One call of `tileattn.attention`, with its options. All but `out` has the heads first.

    Where `q` holds only some rows, `positions` says where they stand among the keys. Dropout
    counts the batch from `first_sequence`.
    """

    precision: Any = np.float64

    @np.errstate(all="ignore")
    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        *,
        scale: float | None = None,
        causal: bool = False,
        window: tuple[int | None, int | None] | None = None,
        q_offset: int | Array | None = None,
        key_range: Array | None = None,
        mask: Array | None = None,
        bias: Array | None = None,
        softcap: float | None = None,
        alibi_slopes: Array | None = None,
        sinks: Array | None = None,
        key_indices: Array | None = None,
        dropout: float = 0,
        seed: Array | None = None,
        positions: Array | None = None,
        first_sequence: int = 0,
    ) -> None:
        precision = self.precision
        (_, seq_q, heads, dim), (_, seq_k, self._kv_heads, _) = q.shape, k.shape
        self._group = heads // max(self._kv_heads, 1)
        q = self.heads_first(q)
        k, v = (self.heads_first(each).repeat(self._group, axis=1) for each in (k, v))

        if positions is None:
            offsets = np.reshape(seq_k - seq_q if q_offset is None else q_offset, (-1, 1, 1))
            positions = np.arange(seq_q) + offsets.clip(-_LARGEST_OFFSET, _LARGEST_OFFSET)
        keys = np.arange(seq_k)
        ahead = keys - positions[..., None]
        left, right = (np.inf if side is None else side for side in window or (None, None))
        self.visible = (-left <= ahead) & (ahead <= (0 if causal else right))
        if mask is not None:
            self.visible = self.visible & mask
        if key_range is not None:
            in_range = ((key_range[:, :1] <= keys) & (keys < key_range[:, 1:]))[:, None, None]
            self.visible = self.visible & in_range
            k, v = (np.where(in_range.swapaxes(2, 3), each, 0) for each in (k, v))
        counts = None if key_indices is None else _times_named(key_indices, seq_k)[:, None]
        if counts is not None:
            self.visible = self.visible & (counts > 0)
        self.q, self.k, self.v = q, k, v

        self.scale = precision(dim**-0.5 if scale is None else scale)
        scores = self.scale * (q @ k.swapaxes(2, 3))
        self._softcap_slope = 1
        if softcap is not None:
            tanh = np.tanh(scores / precision(softcap))
            scores, self._softcap_slope = precision(softcap) * tanh, 1 - tanh**2
        if alibi_slopes is not None:
            scores -= alibi_slopes.astype(precision)[..., None, None] * np.abs(ahead)
        if bias is not None:
            scores += bias.astype(precision)
            # A finite stand-in for -inf swallows the score, as it does in float32.
            scores = np.where(np.abs(bias.astype(float)) >= 1e8, scores.astype(np.float32), scores)
        scores = np.where(self.visible, self._stored_scores(scores), -np.inf)
        self.max_scores = scores.max(axis=-1, initial=-np.inf)
        if counts is not None:
            scores += np.log(counts, dtype=precision)

        sink = -np.inf if sinks is None else sinks.astype(precision)[:, None, None]
        row_max = scores.max(axis=-1, keepdims=True, initial=-np.inf)
        self._sees_no_key = row_max == -np.inf
        row_max = np.maximum(row_max, sink)
        shift = np.where(row_max == -np.inf, 0, row_max)
        p, sink_p = np.exp(scores - shift), np.exp(sink - shift)
        total = p.sum(axis=-1, keepdims=True) + sink_p
        self.lse = (row_max + np.log(total))[..., 0]
        total = np.where(total == 0, 1, total)
        self.p, self._sink_p = p / total, sink_p / total

        self._dropout_gain = 1
        if dropout and seed is not None:
            keeps = dropout_keeps(seed, dropout, scores.shape, first_sequence)
            self._dropout_gain = keeps * precision(1 / (1 - dropout) if dropout < 1 else 0)
        self.kept_p = self._stored(self.p * self._dropout_gain)
        self.o = np.where(self._sees_no_key, 0, self._stored(self.kept_p @ v))
        self.out = self.o.swapaxes(1, 2)

    def heads_first(self, array: Array) -> Array:
        return array.astype(self.precision, copy=False).swapaxes(1, 2)

    def gradients(self, d_out: Array, d_lse: Array | None = None) -> dict[str, Array]:
        """By name. d_bias has a term for each score, and d_sinks one for each query and head."""
        d_o = np.where(self._sees_no_key, 0, self.heads_first(d_out))
        d_p = d_o @ self.v.swapaxes(2, 3) * self._dropout_gain
        d_s, delta = self._softmax_backward(d_p, d_o, 0 if d_lse is None else d_lse[..., None])
        return {
            **self.input_gradients(self._stored(d_s * self._softcap_slope), self.kept_p, d_o),
            "d_bias": self._stored(d_s),
            "d_sinks": (-self._sink_p * delta)[..., 0].swapaxes(1, 2),
        }

    def input_gradients(self, d_s: Array, p: Array, d_o: Array) -> dict[str, Array]:
        def by_kv_head(terms: Array) -> Array:
            groups = terms.reshape(len(terms), self._kv_heads, self._group, *terms.shape[2:])
            return np.asarray(groups.sum(axis=2)).swapaxes(1, 2)

        return {
            "d_q": self.scale * (d_s @ self.k).swapaxes(1, 2),
            "d_k": self.scale * by_kv_head(d_s.swapaxes(2, 3) @ self.q),
            "d_v": by_kv_head(p.swapaxes(2, 3) @ d_o),
        }

    # A subclass overrides these to round as a framework would.

    def _softmax_backward(self, d_p: Array, d_o: Array, d_lse: Array | int) -> tuple[Array, Array]:
        delta = (d_o * self.o).sum(axis=-1, keepdims=True) - d_lse
        return self.p * (d_p - delta), delta

    def _stored_scores(self, scores: Array) -> Array:
        return scores

    def _stored(self, values: Array) -> Array:
        return values


def _times_named(key_indices: Array, seq_k: int) -> Array:
    """(batch, seq_q, seq_k)"""
    batch, seq_q, _ = key_indices.shape
    counts = np.zeros((batch, seq_q, seq_k + 1), np.int32)
    sequence, query, _ = np.ix_(range(batch), range(seq_q), [0])
    np.add.at(counts, (sequence, query, key_indices.clip(-1)), 1)
    return counts[..., :-1]


def dropout_keeps(
    seed: Array,
    dropout: float,
    shape: tuple[int, ...],
    first_sequence: int = 0,
    first_query: int = 0,
) -> Array:
    """Which of the (batch, heads, seq_q, seq_k) probabilities are kept. It mirrors dropout.hpp."""
    u32, u64 = np.uint32, np.uint64

    def scrambled(bits: Any) -> Any:
        bits = bits + u64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> u64(30)) * u64(0xBF58476D1CE4E5B9)
        bits = (bits ^ bits >> u64(27)) * u64(0x94D049BB133111EB)
        return bits ^ bits >> u64(31)

    def halves(bits: Any) -> tuple[Any, Any]:
        return (bits >> u64(32)).astype(u32), bits.astype(u32)

    sequence, head, query, key = np.ix_(*(np.arange(size, dtype=u32) for size in shape))
    place = (sequence.astype(u64) + u64(first_sequence)) << u64(32) | head
    second, first = halves(scrambled(scrambled(seed.reshape(1).astype(u64)) + place))
    left, right = query + u32(first_query) + first, key
    for step in range(6):
        high, low = halves(left.astype(u64) * u64(0xD256D193))
        left, right = high ^ right ^ (second + u32(step * 0x9E3779B9 % 2**32)), low
    return np.asarray((left >= min(int(dropout * 2**32), 2**32 - 1)) & (dropout < 1))

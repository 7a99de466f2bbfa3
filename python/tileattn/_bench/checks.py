"""Compares samples of a contender's results with the float64 reference."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tileattn._bench.harness import Arguments, Harness, Inputs
from tileattn._bench.reference import Array, Reference
from tileattn._bench.workloads import Workload

ERROR_LIMITS = {"fp16": 2e-3, "bf16": 1e-2, "fp32": 1e-5}
_FP8_ERROR_LIMIT = 4e-2  # FP8 tensor cores round P to e4m3, which costs about 2.6e-2
_QUANTISED_QUERIES_ERROR_LIMIT = 6e-2  # rounding q to e4m3 costs as much again

_SAMPLED_HEADS = 4
_SAMPLED_ROWS = 8
# A decode's head has a single row, so a cache gets as many heads as can be checked quickly.
_MOST_SAMPLED_HEADS = 32
_SAMPLED_KEYS = 2**18

_SCORES_OF_A_KV_HEAD = 2**22
_ROWS_IN_A_RUN = 32
_SMALLEST_SIZE = 1e-3  # fp16 has too few digits for less


def error_limit(workload: Workload, *, quantises_queries: bool) -> float:
    if quantises_queries:
        return _QUANTISED_QUERIES_ERROR_LIMIT
    return _FP8_ERROR_LIMIT if "q" in workload.scales else ERROR_LIMITS[workload.shape.dtype]


class OutputCheck:
    """Of a few rows of a few heads, among them the first and the last."""

    def __init__(
        self, workload: Workload, harness: Harness, inputs: Inputs, arguments: Arguments
    ) -> None:
        shape, random = workload.shape, np.random.default_rng(1)

        def sample(size: int, count: int) -> list[int]:
            return [0, size - 1, *map(int, random.integers(size, size=count - 2))]

        head_count, row_count = _SAMPLED_HEADS, _SAMPLED_ROWS
        if workload.features.page_size:
            head_count = min(max(2, _SAMPLED_KEYS // shape.seq_k), _MOST_SAMPLED_HEADS)
            row_count = min(shape.seq_q + 1, row_count)
        sampler = _Sampler(workload, harness, inputs, arguments)
        self._harness = harness
        self._samples = []
        for number in sample(shape.batch * shape.heads, head_count):
            batch, head = divmod(number, shape.heads)
            rows, heads = sample(workload.seqlens_q[batch], row_count), slice(head, head + 1)
            reference = sampler.reference(batch, rows, heads)
            # An average over many keys is small, so each row's error is set against its own size.
            sizes = np.linalg.norm(reference.p, axis=-1)[0].T[..., None]
            index = sampler.queries(batch, rows, heads)
            self._samples.append((index, reference.out[0], np.where(sizes > 0, sizes, 1)))

    def error_of(self, out: Any) -> float:
        """The root mean square of the relative error; NaN if a sampled row holds one."""
        read = self._harness.reader(out)
        errors = [(read(index) - expected) / sizes for index, expected, sizes in self._samples]
        return float(np.sqrt(np.mean(np.square(errors))))


class GradientCheck:
    """Of every row of the first and of the last KV head, and of their query heads.

    A key's gradient has a term for each query, and a long sequence has too many for NumPy. So the
    gradients must be of a `d_out` that is 0 outside `rows`, which are spread over the sequence.
    """

    def __init__(
        self, workload: Workload, harness: Harness, inputs: Inputs, arguments: Arguments, d_out: Any
    ) -> None:
        shape = workload.shape
        group = shape.heads // shape.kv_heads
        count = min(max(_SCORES_OF_A_KV_HEAD // (group * shape.seq_k), 2), shape.seq_q)
        edges = np.arange(count + 1) * shape.seq_q // count
        self.rows = np.random.default_rng(1).integers(edges[:-1], edges[1:]).tolist()
        self.rows[0], self.rows[-1] = 0, shape.seq_q - 1

        sampler = _Sampler(workload, harness, inputs, arguments)
        self._harness = harness
        self._samples: list[tuple[int, Any, Array, Array]] = []
        for batch, kv_head in {(0, 0), (shape.batch - 1, shape.kv_heads - 1)}:
            heads = slice(group * kv_head, group * (kv_head + 1))
            reference = sampler.reference(batch, self.rows, heads)
            d_rows = harness.reader(d_out)(sampler.queries(batch, self.rows, heads))
            expected = reference.gradients(d_rows[None])

            # These are the variances that unit-normal inputs give to the gradients' elements.
            squares, ratio = reference.p[0] ** 2, workload.dim_v / shape.dim
            of_keys = squares.sum(axis=(0, 1))[:, None]
            of_queries = np.zeros((shape.seq_q, group))
            d_q = np.zeros((shape.seq_q, group, shape.dim))
            of_queries[self.rows], d_q[self.rows] = squares.sum(axis=2).T, expected["d_q"][0]
            keys = sampler.keys(batch, kv_head)
            self._samples += [
                (0, sampler.queries(batch, slice(None), heads), d_q, ratio * of_queries),
                (1, keys, expected["d_k"][0], ratio * of_keys),
                (2, keys, expected["d_v"][0], of_keys),
            ]
        if workload.features.learned:
            self._add_bias_sample(workload, sampler, d_out)

    def _add_bias_sample(self, workload: Workload, sampler: _Sampler, d_out: Any) -> None:
        """The first head's gradient, which has a term for every sequence."""
        head, read = slice(0, 1), self._harness.reader(d_out)
        expected, squares = np.zeros((2, len(self.rows), workload.shape.seq_k))
        for batch in range(workload.shape.batch):
            reference = sampler.reference(batch, self.rows, head)
            d_rows = read(sampler.queries(batch, self.rows, head))
            expected += reference.gradients(d_rows[None])["d_bias"][0, 0]
            squares += reference.p[0, 0] ** 2
        variances = workload.dim_v * squares.mean(axis=-1)
        self._samples.append((3, (0, 0, self.rows), expected, variances))

    def error_of(self, gradients: Sequence[Any]) -> float:
        """The largest root mean square of the relative error in any run of rows; else NaN."""
        worst = []
        for which, index, expected, variances in self._samples:
            errors = self._harness.reader(gradients[which])(index) - expected
            squares = np.square(errors).mean(axis=-1) / variances.clip(_SMALLEST_SIZE**2)
            length = min(_ROWS_IN_A_RUN, len(squares))
            runs = np.lib.stride_tricks.sliding_window_view(squares, length, axis=0)
            worst.append(runs.mean(axis=-1).max())
        return float(np.sqrt(np.max(worst)))


class _Sampler:
    """Finds some rows and heads of one sequence in a workload's arrays, whatever their layout."""

    def __init__(
        self, workload: Workload, harness: Harness, inputs: Inputs, arguments: Arguments
    ) -> None:
        self._workload, self._arguments = workload, arguments
        self._q, self._k, self._v = map(harness.reader, inputs)
        names = arguments.keys() & {
            "alibi_slopes",
            "sinks",
            "key_range",
            "key_indices",
            "bias",
            "mask",
        }
        self._readers = {name: harness.reader(arguments[name]) for name in names}

    def queries(self, batch: int, rows: list[int] | slice, heads: slice) -> Any:
        features = self._workload.features
        if features.seqlens_q:
            start = sum(features.seqlens_q[:batch])
            return np.arange(start, start + features.seqlens_q[batch])[rows].tolist(), heads
        return (rows, heads) if features.packed else (batch, rows, heads)

    def keys(self, batch: int, kv_head: int) -> Any:
        workload, index = self._workload, (slice(None), slice(kv_head, kv_head + 1))
        if workload.features.page_size:
            return workload.page_table()[batch, : workload.page_counts[batch]].tolist(), *index
        return index if workload.features.packed else (batch, *index)

    def reference(self, batch: int, rows: list[int], heads: slice) -> Reference:
        """The heads must share a KV head."""
        workload, shape, features = self._workload, self._workload.shape, self._workload.features
        seq_q, seq_k = workload.seqlens_q[batch], workload.seqlens_k[batch]
        q = self._q(self.queries(batch, rows, heads))[None]
        keys = self.keys(batch, heads.start * shape.kv_heads // shape.heads)
        k = self._k(keys).reshape(1, -1, 1, shape.dim)[:, :seq_k]
        v = self._v(keys).reshape(1, -1, 1, workload.dim_v)[:, :seq_k]

        q, k, v = (x * workload.scales.get(name, 1) for name, x in {"q": q, "k": k, "v": v}.items())

        options: Arguments = {name: self._part(name, batch, rows, heads) for name in self._readers}
        if features.packed:
            sequence_of = np.repeat(range(len(features.packed)), features.packed)
            options["mask"] = sequence_of[rows, None] == sequence_of
        options |= {"causal": shape.causal, "window": features.window, "softcap": features.softcap}
        return Reference(q, k, v, positions=np.add(rows, seq_k - seq_q), **options)

    def _part(self, name: str, batch: int, rows: list[int], heads: slice) -> Array:
        read = self._readers[name]
        if name == "key_range":
            return read([batch])
        if name == "key_indices":
            return read((batch, rows))[None].astype(np.int64)
        if name in ("alibi_slopes", "sinks"):
            return read(heads)
        sizes = self._arguments[name].shape  # each is the whole size, or 1 to broadcast
        heads = heads if sizes[1] > 1 else slice(None)
        batch %= sizes[0]
        part = read((slice(batch, batch + 1), heads, [row % sizes[2] for row in rows]))
        return part != 0 if name == "mask" else part

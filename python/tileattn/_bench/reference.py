"""The right answer, in float64, for a sample of the output's rows."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tileattn._bench.arguments import Arguments
from tileattn._bench.pages import page_table
from tileattn._bench.rigs import Index, Inputs, Rig
from tileattn._bench.workloads import Workload

ERROR_LIMITS = {"fp16": 2e-3, "bf16": 1e-2, "fp32": 1e-5}

_SAMPLED_HEADS = 4
_SAMPLED_ROWS = 8
# A decode's head has a single row, so a cache gets as many heads as can be checked quickly.
_MOST_SAMPLED_HEADS = 32
_SAMPLED_KEYS = 2**18

_Floats = NDArray[np.float64]


class Reference:
    """Its arrays are (sampled heads, sampled rows, ...). Only those parts leave the device."""

    def __init__(self, workload: Workload, rig: Rig, inputs: Inputs, arguments: Arguments) -> None:
        shape, random = workload.shape, np.random.default_rng(1)

        def sample(size: int, count: int) -> list[int]:
            return [0, size - 1, *map(int, random.integers(size, size=count - 2))]

        head_count, row_count = _SAMPLED_HEADS, _SAMPLED_ROWS
        if workload.features.page_size:
            head_count = min(max(2, _SAMPLED_KEYS // shape.seq_k), _MOST_SAMPLED_HEADS)
            row_count = min(shape.seq_q + 1, row_count)
        heads = [divmod(n, shape.heads) for n in sample(shape.batch * shape.heads, head_count)]
        self._rig = rig
        self._samples = [(b, h, sample(workload.lengths(b)[0], row_count)) for b, h in heads]
        self._places = [_place_of_rows(workload, b, rows, h) for b, h, rows in self._samples]
        group = shape.heads // shape.kv_heads
        keys = _places_of_keys(workload, [(b, h // group) for b, h in heads])
        q = rig.gather(inputs[0], self._places)
        k, v = (
            rig.gather(array, keys).reshape(len(keys), -1, array.shape[-1])[:, : shape.seq_k]
            for array in inputs[1:]
        )

        scores = self._modified(q @ k.swapaxes(1, 2) / shape.dim**0.5, workload, arguments)
        sinks = self._per_head(arguments["sinks"]) if "sinks" in arguments else -np.inf
        weights = _softmax(scores, sinks)
        self._expected = weights @ v
        # An average over many keys is small, so each row's error is set against its own size.
        sizes = np.linalg.norm(weights, axis=-1, keepdims=True)
        self._sizes = np.where(sizes > 0, sizes, 1)

    def error_of(self, out: Any) -> float:
        """The root mean square of the relative error; NaN if a sampled row holds one."""
        errors = (self._rig.gather(out, self._places) - self._expected) / self._sizes
        return float(np.sqrt(np.mean(errors**2)))

    def _modified(self, scores: _Floats, workload: Workload, arguments: Arguments) -> _Floats:
        """A hidden key's score becomes -inf."""
        sights = [np.array(workload.sight(b))[:, rows] for b, _, rows in self._samples]
        position, first, end = np.stack(sights, axis=1)[..., None]
        keys = np.arange(workload.shape.seq_k)
        seen = (first <= keys) & (keys < end)
        if softcap := arguments.get("softcap"):
            scores = softcap * np.tanh(scores / softcap)
        if "alibi_slopes" in arguments:
            scores = scores - self._per_head(arguments["alibi_slopes"]) * np.abs(position - keys)
        if "bias" in arguments:
            scores = scores + self._per_score(arguments["bias"])
        if "mask" in arguments:
            seen &= self._per_score(arguments["mask"]) != 0
        return np.where(seen, scores, -np.inf)

    def _per_head(self, array: Any) -> _Floats:
        return self._rig.gather(array, [(h,) for _, h, _ in self._samples])[:, None, None]

    def _per_score(self, array: Any) -> _Floats:
        batch, heads, seq_q, _ = array.shape  # each is the whole size, or 1 to broadcast
        places: list[Index] = [
            (b % batch, h % heads, [row % seq_q for row in rows]) for b, h, rows in self._samples
        ]
        return self._rig.gather(array, places)


def _place_of_rows(workload: Workload, batch: int, rows: list[int], head: int) -> Index:
    features = workload.features
    if features.packed or features.seqlens_q:
        start = sum(features.seqlens_q[:batch])
        return [start + row for row in rows], head
    return batch, rows, head


def _places_of_keys(workload: Workload, kv_heads: list[tuple[int, int]]) -> list[Index]:
    """Each is as long as the longest request, so that they can be stacked."""
    every = slice(None)
    if workload.features.page_size:
        table = page_table(workload)
        return [(table[b].tolist(), every, h) for b, h in kv_heads]
    return [(every, h) if workload.features.packed else (b, every, h) for b, h in kv_heads]


def _softmax(scores: _Floats, sinks: _Floats | float) -> _Floats:
    """A row that sees no key has no weight."""
    log_totals = np.logaddexp(np.logaddexp.reduce(scores, axis=-1, keepdims=True), sinks)
    return np.asarray(np.exp(scores - np.where(np.isfinite(log_totals), log_totals, 0)))

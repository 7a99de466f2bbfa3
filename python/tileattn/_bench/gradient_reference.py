"""The right gradients, in float64, for the first and the last KV head and their query heads.

A key's gradient takes every score of its heads, so this runs on the device of the inputs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from tileattn._bench.arguments import Arguments
from tileattn._bench.rigs import Inputs
from tileattn._bench.workloads import Workload

_SCORES_AT_A_TIME = 1 << 24
_ROWS_IN_A_RUN = 32
_SMALLEST_SIZE = 1e-3  # fp16 has too few digits for less


class GradientReference:
    def __init__(
        self, workload: Workload, inputs: Inputs, d_out: Tensor, arguments: Arguments
    ) -> None:
        shape = workload.shape
        self._heads = [
            _KvHead(workload, arguments, sample, kv_head)
            for sample, kv_head in {(0, 0), (shape.batch - 1, shape.kv_heads - 1)}
        ]
        self._expected = [head.gradients(inputs, d_out) for head in self._heads]

    def error_of(self, gradients: Sequence[Tensor]) -> float:
        """The largest root mean square of the relative error in any run of rows; else NaN."""
        worst = []
        for head, expected in zip(self._heads, self._expected, strict=True):
            for found, (right, sizes) in zip(head.parts_of(gradients), expected, strict=True):
                squares = ((found - right) / sizes.clamp(min=_SMALLEST_SIZE)).square().mean(dim=-1)
                runs = squares.unfold(-1, min(_ROWS_IN_A_RUN, squares.shape[-1]), 1)
                worst.append(runs.mean(dim=-1).max())
        return float(torch.stack(worst).max().sqrt())


class _KvHead:
    """Of one sample. Its tensors are (heads, rows, ...), with one head for keys and values."""

    def __init__(self, workload: Workload, arguments: Arguments, sample: int, kv_head: int) -> None:
        group = workload.shape.heads // workload.shape.kv_heads
        self._workload, self._arguments, self._sample = workload, arguments, sample
        self._kv_head = slice(kv_head, kv_head + 1)
        self._heads = slice(group * kv_head, group * (kv_head + 1))

    def parts_of(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Of q, k and v, or of their gradients."""
        return list(map(self._part, tensors, (self._heads, self._kv_head, self._kv_head)))

    def gradients(self, inputs: Inputs, d_out: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Each with the size that unit-normal inputs lead one to expect of its rows' elements."""
        q, k, v = leaves = [part.requires_grad_() for part in self.parts_of(inputs)]
        d_out, shape = self._part(d_out, self._heads), self._workload.shape
        query_squares, key_squares = q.new_zeros(q.shape[:2]), k.new_zeros(k.shape[:2])
        step = max(_SCORES_AT_A_TIME // (len(q) * shape.seq_k), 1)
        for first in range(0, shape.seq_q, step):
            rows = slice(first, first + step)
            weights = self._weights(q[:, rows] @ k.mT / shape.dim**0.5, rows)
            torch.autograd.backward(weights @ v, d_out[:, rows])
            squares = weights.detach().square()
            query_squares[:, rows] = squares.sum(dim=2)
            key_squares += squares.sum(dim=(0, 1))

        ratio = self._workload.dim_v / shape.dim
        variances = (ratio * query_squares, ratio * key_squares, key_squares)
        return [
            (cast(Tensor, leaf.grad), variance.sqrt().unsqueeze(-1))
            for leaf, variance in zip(leaves, variances, strict=True)
        ]

    def _part(self, tensor: Tensor, heads: slice) -> Tensor:
        rows = tensor if self._workload.features.packed else tensor[self._sample]
        return rows[:, heads].transpose(0, 1).double()

    def _weights(self, scores: Tensor, rows: slice) -> Tensor:
        """A row that sees no key has none."""
        arguments, device = self._arguments, scores.device
        position, first, end = (
            torch.as_tensor(each[rows, None], device=device) for each in self._workload.sight()
        )
        keys = torch.arange(scores.shape[-1], device=device)
        seen = (first <= keys) & (keys < end)
        if softcap := arguments.get("softcap"):
            scores = softcap * (scores / softcap).tanh()
        if "alibi_slopes" in arguments:
            scores = scores - self._per_head("alibi_slopes") * (position - keys).abs()
        if "bias" in arguments:
            scores = scores + self._per_score("bias", rows)
        if "mask" in arguments:
            seen = seen & self._per_score("mask", rows)
        # A finite score keeps NaN out of the gradients of such a row.
        scores = scores.masked_fill(~seen, torch.finfo(scores.dtype).min)
        log_totals = scores.logsumexp(dim=-1, keepdim=True)
        if "sinks" in arguments:
            log_totals = log_totals.logaddexp(self._per_head("sinks"))
        return (scores - log_totals).exp() * seen

    def _per_head(self, name: str) -> Tensor:
        values: Tensor = self._arguments[name]
        return values[self._heads, None, None].double()

    def _per_score(self, name: str, rows: slice) -> Tensor:
        shape = self._workload.shape
        values: Tensor = self._arguments[name]
        whole = values.expand(shape.batch, shape.heads, shape.seq_q, shape.seq_k)
        return whole[self._sample, self._heads, rows]

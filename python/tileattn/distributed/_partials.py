"""Merging attention over blocks of keys as exactly as one call would compute it.

Rounded outputs and LSEs would lose what the backward needs, so this reads what each block's
forward saved, and writes the same for the whole.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tileattn._ops.torch.derivatives import RESIDUAL_COLUMNS, ROW_SUM_WORDS

# As in device/shared/saved.hpp.
_RESIDUAL_SHIFTS = {torch.bfloat16: 9, torch.float16: 6}
_RESIDUAL_SCALES = {torch.bfloat16: 1.0, torch.float16: 2.0**-112}

_NO_SCORE = torch.finfo(torch.float32).min


class Partial(NamedTuple):
    """Attention over some of the keys, without sinks. Its axes begin with (batch, heads, seq)."""

    out: Tensor  # float32
    max_score: Tensor  # in the kernels' own unit
    max_logit: Tensor  # float64, like the sum
    sum: Tensor  # of exp(logit - max_logit)

    @staticmethod
    def of_no_keys(q: Tensor, v: Tensor) -> Partial:
        batch, seq, heads, _ = q.shape
        out = q.new_zeros((batch, heads, seq, v.shape[-1]), dtype=torch.float32)
        zeros = q.new_zeros((batch, heads, seq), dtype=torch.float64)
        return Partial(out, zeros.float() + _NO_SCORE, zeros - math.inf, zeros)

    @staticmethod
    def of_forward(out: Tensor, lse: Tensor, saved: Tensor) -> Partial:
        residuals, row_sums = split_saved(saved, lse.shape)
        max_score, total = row_sums.view(torch.float32).unbind(-1)
        out = _unrounded(out.transpose(1, 2), residuals)
        # A row may see none of this block's keys. What it saved must then not count as a maximum.
        is_empty = lse == -math.inf
        max_score = max_score.masked_fill(is_empty, _NO_SCORE)
        total = total.double().masked_fill_(is_empty, 0)
        max_logit = torch.where(is_empty, -math.inf, lse - total.log())
        return Partial(out, max_score, max_logit, total)

    def rows(self, rows: slice) -> Partial:
        return Partial(*(field[:, :, rows] for field in self))

    def add(self, other: Partial) -> None:
        # A huge LSE is too coarse to tell that two maxima are the same.
        gap = (other.max_logit - self.max_logit).nan_to_num(0.0, math.inf, -math.inf)
        gap = torch.where(other.max_score == self.max_score, 0, gap)
        own, others = self.sum * (-gap).clamp(max=0).exp(), other.sum * gap.clamp(max=0).exp()
        self.sum.copy_(own + others)
        fraction = torch.where(others == 0, 0, others / self.sum)
        self.out.lerp_(other.out, fraction.float().unsqueeze(-1))
        self.max_score.copy_(torch.maximum(self.max_score, other.max_score))
        self.max_logit.copy_(torch.maximum(self.max_logit, other.max_logit))

    def finish(self, sinks: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """What a forward call on all the keys returns and saves."""
        out, lse = self.out, self.max_logit + self.sum.log()
        if sinks is not None:
            sink = sinks.double().unsqueeze(-1)
            fraction = torch.where(
                self.sum == 0, 0, (self.max_logit - sink + self.sum.log()).sigmoid()
            )
            out, lse = out * fraction.float().unsqueeze(-1), lse.logaddexp(sink)
        fields = [self.max_score, self.sum.float()]
        saved = join_saved(_residuals_of(out, dtype), torch.stack(fields, dim=-1).view(torch.int32))
        rounded = out.transpose(1, 2).to(dtype, copy=True, memory_format=torch.contiguous_format)
        return rounded, lse.float(), saved


def split_saved(saved: Tensor, rows: torch.Size) -> tuple[Tensor, Tensor]:
    """The words of the residuals and of the row sums, each with the axes `rows` first."""
    end = len(saved) - rows.numel() * ROW_SUM_WORDS
    width = end // max(rows.numel(), 1)
    return saved[:end].view(*rows, width), saved[end:].view(*rows, ROW_SUM_WORDS)


def join_saved(residuals: Tensor, row_sums: Tensor) -> Tensor:
    return torch.cat([residuals.flatten(), row_sums.flatten()])


def _unrounded(out: Tensor, residuals: Tensor) -> Tensor:
    wide = out.to(torch.float32, memory_format=torch.contiguous_format)
    if out.dtype == torch.float32 or out.numel() == 0:
        return wide
    shift, scale = _RESIDUAL_SHIFTS[out.dtype], _RESIDUAL_SCALES[out.dtype]
    bits = _scaled(wide, scale).view(torch.int32)
    stored = _swap_layout(residuals).view(torch.int8)[..., : out.shape[-1]]
    steps = stored - (bits >> shift).to(torch.int8)
    bits.add_(steps.masked_fill_(~out.isfinite(), 0), alpha=1 << shift)
    return _scaled(bits.view(torch.float32), 1 / scale)


def _residuals_of(out: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == torch.float32:
        return out.new_empty(0, dtype=torch.int32)
    bits = _scaled(out, _RESIDUAL_SCALES[dtype]).view(torch.int32)
    shift = _RESIDUAL_SHIFTS[dtype]
    stored = (bits + (1 << shift - 1) >> shift).to(torch.int8)
    padded = torch.nn.functional.pad(stored, (0, -out.shape[-1] % RESIDUAL_COLUMNS))
    return _swap_layout(padded.view(torch.int32))


def _scaled(values: Tensor, scale: float) -> Tensor:
    return values if scale == 1 else values * scale


def _swap_layout(residuals: Tensor) -> Tensor:
    """Between a GPU's order and that of the columns, it transposes each 4 × 4 pairs of bytes."""
    if not residuals.is_cuda:
        return residuals
    pairs = residuals.view(torch.int16).view(*residuals.shape[:-1], -1, 4, 4)
    return pairs.transpose(-1, -2).flatten(-3).view(torch.int32)

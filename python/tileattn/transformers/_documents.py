"""Finds the documents that are packed into a batch.

`documents` is (batch, seq), and gives each token the number of its document. The numbers rise along
a row.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

# Time, height and width. Where M-RoPE has more axes, the first holds plain text positions.
_MROPE_AXES = 3


@dataclass
class Packing:
    """What a caller has said of documents. Offsets overrule positions."""

    offsets: tuple[Tensor, Tensor] | None
    positions: Tensor | None  # (axes, batch or 1, seq)
    by_steps: bool = False  # whether any step but +1 begins a document
    is_agreed: bool = False  # whether transformers would split this very call by steps

    def has_several_axes(self) -> bool:
        return self.positions is not None and len(self.positions) > 1

    def covers(self, batch: int, seq: int) -> bool:
        """It does not if the positions are, say, the coordinates of an image's patches."""
        if self.positions is None:
            return seq > 1
        _, rows, length = self.positions.shape
        # To torch.compile, a static size is never `in` a tuple of dynamic ones.
        return length == seq and (rows == 1 or rows == batch)

    def documents(self, batch: int, seq: int, kept: Tensor | None) -> Tensor | None:
        """None where it is known that each row is one document."""
        if self.offsets is not None:
            if kept is not None:
                require(
                    kept.all(),
                    "cu_seq_lens_q is for a batch without padding, but this one has some",
                )
            return from_offsets(self.offsets[0], batch, seq)
        assert self.positions is not None
        positions = self.positions if kept is None else self.positions.to(kept.device)
        positions = positions.float() if positions.is_floating_point() else positions.long()
        is_readable = not is_tracing(positions)
        if is_readable and (positions.diff() == 1).all():
            return None
        if kept is None:
            kept = torch.ones_like(positions[0], dtype=torch.bool)
        if self.by_steps:
            steps = _steps(positions[0], kept)
            if not self.is_agreed:
                require(
                    ((steps <= 0) | (steps == 1)).all(),
                    "position_ids skip ahead, which transformers takes for packing only without a "
                    "cache; pass attention_mask for one sequence, or cu_seq_lens_q and "
                    "cu_seq_lens_k for several",
                )
            begins = (steps != 1) | _restarts(positions[0], kept)
        elif self.has_several_axes():
            begins = _multimodal_restarts(positions, kept)
        else:
            begins = _restarts(positions[0], kept)
        return None if is_readable and not begins.any() else begins.cumsum(1).expand(batch, -1)


def packing_of(offsets: tuple[Tensor, Tensor] | None, position_ids: object) -> Packing | None:
    if offsets is not None:
        return Packing(offsets, None)
    if not isinstance(position_ids, Tensor) or not 1 <= position_ids.ndim <= 3:
        return None
    if position_ids.shape[-1] <= 1:
        return None
    positions = position_ids[(None,) * (3 - position_ids.ndim)]
    return Packing(None, positions[:1] if len(positions) > _MROPE_AXES else positions)


def require(condition: Tensor, message: str) -> None:
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def offsets_in(keywords: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    offsets_q, offsets_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    return None if offsets_q is None or offsets_k is None else (offsets_q, offsets_k)


def from_offsets(cu_seqlens: Tensor, batch: int, seq: int) -> Tensor:
    ends = cu_seqlens.cummax(0).values  # a fixed buffer may have an unused tail of zeros
    tokens = torch.arange(batch * seq, device=ends.device, dtype=ends.dtype)
    return torch.searchsorted(ends, tokens, right=True).view(batch, seq)


def to_offsets(begins_anew: Tensor) -> Tensor:
    """`cu_seqlens` over all rows, from a flag for each token of each row but its first."""
    with_rows = pad(begins_anew, (1, 0), value=True)
    return pad(with_rows.flatten(), (0, 1), value=True).nonzero().flatten()


def _steps(positions: Tensor, kept: Tensor) -> Tensor:
    """From the token before. It is 1 beside padding, which may hold any position."""
    return pad(torch.where(kept[:, 1:] & kept[:, :-1], positions.diff(), 1), (1, 0), value=1)


def _restarts(positions: Tensor, kept: Tensor) -> Tensor:
    """Marks the tokens that begin a document, other than a row's first.

    Such a token repeats its row's lowest position, as in transformers' flash attention, or steps
    back in a row that never skips ahead. So positions that are shared or shuffled mark nothing.
    """
    lowest = torch.where(kept, positions, positions.amax()).amin(1, keepdim=True)
    is_lowest = kept & (positions == lowest)
    steps = _steps(positions, kept)
    counts_up = steps.amax(1, keepdim=True) <= 1
    return (is_lowest & (is_lowest.cumsum(1) > 1)) | (counts_up & (steps < 0))


def _multimodal_restarts(positions: Tensor, kept: Tensor) -> Tensor:
    """M-RoPE's axes agree on text. Within an image or a video each may repeat and fall.

    So a row that has either restarts only at text that counts from 0. A patch may be at 0 on every
    axis too, but the next patch then differs from it on one axis alone.
    """
    is_text = (positions == positions[0]).all(0) | ~kept
    is_early_text = (is_text & (positions[0] <= 1)) | ~kept
    begins = kept & (positions == 0).all(0) & pad(is_early_text[:, 1:], (0, 1), value=True)
    begins = begins & (kept.cumsum(1) > 1)
    return torch.where(is_text.all(1, keepdim=True), _restarts(positions[0], kept), begins)

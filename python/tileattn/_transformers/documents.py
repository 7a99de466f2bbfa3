"""Finds the documents that are packed into a batch.

`documents` is (batch, seq), and gives each token the number of its document. The numbers rise along
a row.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.utils.import_utils import is_tracing

# The keyword of a `GivenPositions`. Many models do not pass `position_ids` on to their attention.
GIVEN_POSITIONS = "tileattn_positions"
IGNORES_PACKING = (
    "this model makes its mask without regard to packing, so tileattn cannot keep the documents "
    "apart; pad the batch instead"
)


class GivenPositions:
    """The position ids and the mask that a model was called with."""

    def __init__(self, ids: Tensor, attention_mask: Any) -> None:
        self.ids, self._attention_mask = ids, attention_mask
        # A full mask of the caller's own is obeyed as it stands.
        self._is_checked = attention_mask is not None and getattr(attention_mask, "ndim", 0) != 2

    def check(self, mask: Tensor | None, q: Tensor, k: Tensor) -> None:
        """Refuses a mask of the model's own making that joins documents. One layer is checked."""
        seq = self.ids.shape[-1]
        is_cross_attention = mask is None and k.shape[1] != seq
        if self._is_checked or q.shape[1] != seq or is_cross_attention:
            return
        kept = None if self._attention_mask is None else self._attention_mask[:, -seq:].bool()
        begins = restarts(self.ids.reshape(-1, seq), kept).to(q.device)
        if mask is None or k.shape[1] != seq:
            require(~begins.any(), IGNORES_PACKING)
        elif is_tracing(begins) or begins.any():
            numbers = begins.cumsum(1)[:, None]
            is_seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
            joins = is_seen & (numbers[..., None] != numbers[..., None, :])
            require(~joins.any(), IGNORES_PACKING)
        if not torch.compiler.is_compiling():  # which allows no side effects in a checkpoint
            self._is_checked = True


def require(condition: Tensor, message: str) -> None:
    if is_tracing(condition):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def offsets_in(keywords: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    offsets_q, offsets_k = keywords.get("cu_seq_lens_q"), keywords.get("cu_seq_lens_k")
    return None if offsets_q is None or offsets_k is None else (offsets_q, offsets_k)


def positions_in(keywords: dict[str, Any]) -> Tensor | None:
    given: GivenPositions | None = keywords.get(GIVEN_POSITIONS)
    if given is not None:
        return given.ids
    # A trace cannot read those that a model makes up, and would pay for packing in every call.
    return None if is_tracing() else keywords.get("position_ids")


def restarts(positions: Tensor, kept: Tensor | None) -> Tensor:
    """Marks the tokens that begin a document, other than a row's first.

    Such a token repeats its row's lowest position, as in transformers' flash attention, or steps
    back in a row that never skips ahead. So positions that are shared or shuffled mark nothing.
    Padding may hold any position.
    """
    kept = torch.ones_like(positions, dtype=torch.bool) if kept is None else kept
    positions = positions.long()
    lowest = torch.where(kept, positions, torch.iinfo(torch.long).max).amin(1, keepdim=True)
    is_lowest = kept & (positions == lowest)
    steps = pad(positions.diff() * (kept[:, 1:] & kept[:, :-1]), (1, 0))
    counts_up = steps.amax(1, keepdim=True) <= 1
    return (is_lowest & (is_lowest.cumsum(1) > 1)) | (counts_up & (steps < 0))


def from_offsets(cu_seqlens: Tensor, batch: int, seq: int) -> Tensor:
    ends = cu_seqlens.cummax(0).values  # a fixed buffer may have an unused tail of zeros
    tokens = torch.arange(batch * seq, device=ends.device, dtype=ends.dtype)
    return torch.searchsorted(ends, tokens, right=True).view(batch, seq)


def to_offsets(begins_anew: Tensor) -> Tensor:
    """`cu_seqlens` over all rows, from a flag for each token of each row but its first."""
    with_rows = pad(begins_anew, (1, 0), value=True)
    return pad(with_rows.flatten(), (0, 1), value=True).nonzero().flatten()

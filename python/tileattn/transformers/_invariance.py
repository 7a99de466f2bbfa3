"""Puts a sequence's keys where batch invariance needs them: at the positions of training.

The kernels count blocks from a sequence's first key. But a sliding cache has dropped that key, and
a padding mask does not tell where it is. Rows that the window hides stand in for the dropped keys.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileattn.transformers._layouts import Layout

# Every back end's arithmetic repeats after so many keys.
_PERIOD = 2048

is_on = False  # as register() was told


def aligned(
    layout: Layout, k: Tensor, v: Tensor, options: dict[str, Any]
) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """For a call of `attention` with the layout's own options."""
    pattern, tokens = layout.pattern, layout.attention_mask
    if pattern is None or pattern.chunks is not None or layout.is_packed:
        return k, v, options  # a mask function has bits of its own
    lead = _PERIOD if layout.kv_offset > 0 and pattern.behind is not None else 0
    if lead == 0 and "mask" not in options:
        return k, v, options

    starts = torch.full((k.shape[0],), -layout.kv_offset, device=k.device)
    if tokens is not None:
        starts = starts + tokens.byte().argmax(1).to(k.device)
    starts = torch.where(starts < 0, -(-starts % _PERIOD), starts)
    ends = options["key_range"][:, 1] if "key_range" in options else starts * 0 + k.shape[1]
    options = options | {"key_range": torch.stack([starts, ends], dim=1) + lead}
    if lead == 0:
        return k, v, options
    if "q_offset" in options:
        options["q_offset"] = options["q_offset"] + lead
    if "mask" in options:
        options["mask"] = torch.nn.functional.pad(options["mask"], (lead, 0))
    return _after_hidden_rows(k), _after_hidden_rows(v), options


def _after_hidden_rows(rows: Tensor) -> Tensor:
    batch, seq, *rest = rows.shape
    longer = rows.new_empty(batch, _PERIOD + seq, *rest)
    longer[:, _PERIOD:] = rows
    return longer


def aligned_pages(
    offsets_q: Tensor, offsets_k: Tensor, positions: Tensor, most_keys: int
) -> dict[str, Tensor]:
    """Options of `attention_paged` in which each packed key is a page. Queries have `positions`."""
    lengths = offsets_k.diff()
    last_queries = (offsets_q[1:] - 1).clamp(min=0)
    leads = (positions[last_queries].int() + 1 - lengths) % _PERIOD
    keys = torch.arange(_PERIOD + most_keys, dtype=leads.dtype, device=leads.device)
    return {
        "cu_seqlens_q": offsets_q,
        "seqlens_k": torch.where(lengths > 0, leads + lengths, 0),
        "page_table": offsets_k[:-1, None] + (keys - leads[:, None]).clamp(min=0),
    }

"""Packed sequences of which only some rows are used.

Each becomes three: its used rows, its unused queries without keys, and its unused keys without
queries. So unused rows are never read, and their outputs and gradients are zeros.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tileattn._arguments import refusal
from tileattn._arrays.torch_tensors import check_storage
from tileattn.flash_attn._calls import check_indices, count_sequences

_PARTS = 3
_PER_SEQUENCE = ("alibi_slopes", "q_scale", "k_scale", "v_scale")


def only_used_rows(
    q: Tensor,
    options: dict[str, Any],
    seqused_q: Tensor | None,
    seqused_k: Tensor | None,
    leftpad_k: Tensor | None = None,
) -> dict[str, Any]:
    """New keywords for `attention_varlen`. `seqused_k` counts the keys of `leftpad_k` too."""
    if seqused_q is None and seqused_k is None and leftpad_k is None:
        return options
    offsets_q, offsets_k = options["cu_seqlens_q"], options["cu_seqlens_k"]
    batch = count_sequences("cu_seqlens_q", offsets_q, q)
    check_indices("cu_seqlens_k", offsets_k, batch + 1, q)
    counts = {"seqused_q": seqused_q, "seqused_k": seqused_k, "leftpad_k": leftpad_k}
    for name, count in counts.items():
        if count is not None:
            check_indices(name, count, batch, q)
    check_storage(cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k, **counts)

    starts_q, ends_q, starts_k = offsets_q[:-1], offsets_q[1:], offsets_k[:-1]
    stops_q, stops_k = (
        _after(seqused_q, starts_q, ends_q),
        _after(seqused_k, starts_k, offsets_k[1:]),
    )
    if leftpad_k is not None:  # those keys join the unused ones of the sequence before
        starts_k = _after(leftpad_k, starts_k, stops_k)
    changes = {
        "cu_seqlens_q": _interleaved([starts_q, stops_q, ends_q], offsets_q[-1:]),
        "cu_seqlens_k": _interleaved([starts_k, stops_k, stops_k], offsets_k[-1:]),
    }
    for name in _PER_SEQUENCE:
        rows = options.get(name)
        if isinstance(rows, Tensor) and rows.dim() == 2 and rows.shape[0] != 1:
            if rows.shape[0] != batch:
                text = f" has shape {tuple(rows.shape)}, but it must have {batch} rows"
                raise refusal(ValueError, name, text)
            changes[name] = rows.unsqueeze(1).expand(-1, _PARTS, -1).flatten(0, 1)
    return options | changes


def _after(counts: Tensor | None, starts: Tensor, ends: Tensor) -> Tensor:
    """The row that lies `counts` after each start, but within its sequence."""
    return ends if counts is None else starts + torch.minimum(counts.clamp(min=0), ends - starts)


def _interleaved(starts: list[Tensor], end: Tensor) -> Tensor:
    return torch.cat([torch.stack(starts, dim=1).flatten(), end])

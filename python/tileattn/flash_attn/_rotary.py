"""RoPE for the queries of a call on a KV cache."""

from __future__ import annotations

import math
from typing import TypedDict

import torch
from torch import Tensor

from tileattn._ops.attention import append_kv
from tileattn.flash_attn._calls import as_flag, check_axes

_NARROWEST_VALUE = 8


class Rotary(TypedDict):
    """Keywords of `append_kv`."""

    rotary_cos: Tensor
    rotary_sin: Tensor
    rotary_interleaved: bool


def checked_rotary(
    cos: Tensor | None, sin: Tensor | None, interleaved: bool, k: Tensor | None, capacity: int
) -> Rotary:
    if cos is None or sin is None:
        raise ValueError("only one of rotary_cos and rotary_sin is given, but it must be both")
    if k is None:
        raise ValueError("rotary_cos and rotary_sin are given, but they need k and v to append")
    check_axes("rotary_cos", cos, ("seqlen_ro", "rotary_dim / 2"))
    if cos.shape[0] < capacity:
        raise ValueError(
            f"rotary_cos has {cos.shape[0]} positions, "
            f"but it must cover the {capacity} that a sequence can hold"
        )
    if 2 * cos.shape[1] > k.shape[-1]:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)}, "
            f"but its last axis may be at most half of the headdim, {k.shape[-1]}"
        )
    interleaved = as_flag("rotary_interleaved", interleaved)
    return {"rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}


def rotated(q: Tensor, rotary: Rotary, lengths: Tensor, new: int, advances: bool) -> Tensor:
    """q at the positions from `lengths - new` on or, unless it `advances`, all at the first.

    The kernel that rotates keys does it, which saves most of the launches of torch. The heads
    that share a position pass for the one new key of a request, all of whose pages are one row of
    the result.
    """
    batch, seq_q, heads, dim = q.shape
    if advances and seq_q > 1:
        steps = torch.arange(1 - new, 1 - new + seq_q, device=q.device)
        ends = (lengths.unsqueeze(1) + steps).flatten()
        keys = q.reshape(batch * seq_q, 1, heads, dim)
    else:
        ends = lengths if new == 1 else lengths + (1 - new)
        keys = q.reshape(batch, 1, seq_q * heads, dim)
    requests, positions = keys.shape[0], rotary["rotary_cos"].shape[0]
    table = torch.arange(requests, device=q.device).unsqueeze(1).expand(requests, positions)
    result = keys.new_full(keys.shape, math.nan)  # a query past the tables is not written
    values = keys[..., :_NARROWEST_VALUE]
    unused = values.new_empty(values.shape)
    append_kv(result, unused, keys, values, seqlens_k=ends, page_table=table, **rotary)
    return result.view(batch, seq_q, heads, dim)

"""RoPE as flash-attn describes it. Gradients and FP8 take torch's own operations."""

from __future__ import annotations

import math
from typing import TypedDict

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage, is_fp8
from tileattn._ops.rope import apply_rope
from tileattn.flash_attn._calls import as_flag, check_axes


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


def check_tables(names: tuple[str, str], cos: Tensor, sin: Tensor, x: Tensor) -> None:
    for name, table in zip(names, (cos, sin), strict=True):
        check_axes(name, table, ("seqlen_ro", "rotary_dim / 2"))
        if table.device != x.device:
            raise ValueError(f"{name} is on {table.device}, but it must be on {x.device}")
        check_storage(**{name: table})
    if sin.shape != cos.shape:
        raise ValueError(
            f"{names[1]} has shape {tuple(sin.shape)}, "
            f"but it must be that of {names[0]}, {tuple(cos.shape)}"
        )
    if cos.shape[0] == 0 or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"{names[0]} has shape {tuple(cos.shape)}, but it must have a position, "
            f"and its last axis may be at most half of the headdim, {x.shape[-1]}"
        )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """x is (..., seqlen, heads, dim), and the tables broadcast to (..., seqlen, pairs)."""
    width = 2 * cos.shape[-1]
    wide = torch.float64 if x.dtype == torch.float64 else torch.float32
    cos, sin = cos.to(wide).unsqueeze(-2), sin.to(wide).unsqueeze(-2)
    first, second = halves(x[..., :width].to(wide), interleaved)
    result = joined(first * cos - second * sin, first * sin + second * cos, interleaved)
    if is_fp8(x):  # a conversion would give NaN beyond the format's range
        result = result.clamp(torch.finfo(x.dtype).min, torch.finfo(x.dtype).max)
    result = result.to(x.dtype)
    return result if width == x.shape[-1] else torch.cat([result, x[..., width:]], dim=-1)


def halves(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    """The first and the second element of each pair."""
    pairs = x.shape[-1] // 2
    return (x[..., 0::2], x[..., 1::2]) if interleaved else (x[..., :pairs], x[..., pairs:])


def joined(first: Tensor, second: Tensor, interleaved: bool) -> Tensor:
    return torch.stack([first, second], dim=-1 if interleaved else -2).flatten(-2)


def rotated(
    x: Tensor, rotary: Rotary, starts: Tensor, cu_seqlens: Tensor | None, advances: bool
) -> Tensor:
    """For a call on a cache. Unless x `advances`, a whole sequence is at its start."""
    cos, sin, interleaved = rotary["rotary_cos"], rotary["rotary_sin"], rotary["rotary_interleaved"]
    if is_fp8(x):
        check_tables(("rotary_cos", "rotary_sin"), cos, sin, x)
        return rotate(x, *token_tables(x, cos, sin, starts, cu_seqlens, advances), interleaved)
    positions, is_token = _positions(x, starts, cu_seqlens, advances)
    if is_token is not None:
        positions = positions * is_token
    return apply_rope(x, cos, sin, positions, interleaved=interleaved)


def token_tables(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    starts: int | Tensor,
    cu_seqlens: Tensor | None,
    advances: bool = True,
) -> tuple[Tensor, Tensor]:
    """The tables' rows for the tokens of x, whose sequences begin at the positions `starts`.

    A position that the tables lack gets NaN, and a packed row outside every sequence is not
    rotated.
    """
    positions, is_token = _positions(x, starts, cu_seqlens, advances)
    inside = positions.clamp(0, cos.shape[0] - 1)
    is_missing = (positions != inside).unsqueeze(-1)
    wide = torch.float64 if cos.dtype == torch.float64 else torch.float32
    cos, sin = (table[inside].to(wide).masked_fill(is_missing, math.nan) for table in (cos, sin))
    if is_token is None:
        return cos, sin
    return cos.where(is_token.unsqueeze(-1), 1), sin.where(is_token.unsqueeze(-1), 0)


def _positions(
    x: Tensor, starts: int | Tensor, cu_seqlens: Tensor | None, advances: bool
) -> tuple[Tensor, Tensor | None]:
    """They broadcast to the tokens. For packed ones, it also tells which rows have a sequence."""
    if cu_seqlens is None and isinstance(starts, Tensor):
        starts = starts.unsqueeze(1)
        if not advances or x.shape[1] == 1:
            return starts, None
    steps = torch.arange(x.shape[-3], device=x.device)
    if cu_seqlens is None:
        return starts + steps, None
    offsets = cu_seqlens.long().cummax(0).values  # a buffer's unused tail is empty sequences
    after = torch.searchsorted(offsets, steps, right=True)
    sequences = (after - 1).clamp(min=0)
    if isinstance(starts, Tensor):
        starts = torch.nn.functional.pad(starts, (0, 1))[sequences]
    positions = starts + (steps - offsets[sequences]) * int(advances)
    return positions, (after > 0) & (after < offsets.shape[0])

"""RoPE in torch's own operations, for any positions, layout and dtype, with gradients."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage, is_fp8
from tileattn.flash_attn._calls import check_axes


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


def token_tables(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    starts: int | Tensor,
    cu_seqlens: Tensor | None,
    advances: bool = True,
) -> tuple[Tensor, Tensor]:
    """The tables' rows for the tokens of x, whose sequences begin at the positions `starts`.

    Unless it `advances`, a whole sequence is at its start. A position that the tables lack gets
    NaN, and a packed row outside every sequence is not rotated.
    """
    steps = torch.arange(x.shape[-3], device=x.device)
    is_token = None
    if cu_seqlens is not None:
        # A buffer's unused tail is empty sequences.
        offsets = cu_seqlens.long().cummax(0).values
        after = torch.searchsorted(offsets, steps, right=True)
        is_token = (after > 0) & (after < offsets.shape[0])
        sequences = (after - 1).clamp(min=0)
        steps = steps - offsets[sequences]
        if isinstance(starts, Tensor):
            starts = torch.nn.functional.pad(starts, (0, 1))[sequences]
    elif isinstance(starts, Tensor):
        starts = starts.unsqueeze(1)
    positions = starts + steps * int(advances)
    inside = positions.clamp(0, cos.shape[0] - 1)
    is_missing = (positions != inside).unsqueeze(-1)
    wide = torch.float64 if cos.dtype == torch.float64 else torch.float32
    cos, sin = (table[inside].to(wide).masked_fill(is_missing, math.nan) for table in (cos, sin))
    if is_token is None:
        return cos, sin
    return cos.where(is_token.unsqueeze(-1), 1), sin.where(is_token.unsqueeze(-1), 0)

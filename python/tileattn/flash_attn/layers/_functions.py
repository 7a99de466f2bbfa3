"""The functions of `layers.rotary`."""

from __future__ import annotations

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage
from tileattn._ops.torch.inputs import check_tensor
from tileattn.flash_attn._calls import (
    as_flag,
    as_integer,
    check_axes,
    check_indices,
    count_sequences,
    unpack,
    unpack_heads,
)
from tileattn.flash_attn._rope import check_tables, halves, joined, rotate, token_tables


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotates the first ``rotary_dim`` elements of each head. Only x gets a gradient.

    Args:
        x: (batch, seqlen, nheads, headdim) or, with ``cu_seqlens``, (total, nheads, headdim).
        cos: (seqlen_ro, rotary_dim / 2).
        sin: Likewise.
        interleaved: Whether the rotated pairs are neighbours, not rotary_dim / 2 apart.
        inplace: Write the result to x, and return x.
        seqlen_offsets: An integer or (batch,): the position of each sequence's first token.
        cu_seqlens: (batch + 1,): the offsets of packed sequences.
        max_seqlen: It is not needed.
    """
    tokens = ("batch", "seqlen") if cu_seqlens is None else ("total",)
    check_axes("x", x, (*tokens, "nheads", "headdim"))
    check_tables(("cos", "sin"), cos, sin, x)
    batch = x.shape[0] if cu_seqlens is None else count_sequences("cu_seqlens", cu_seqlens, x)
    check_storage(x=x, seqlen_offsets=seqlen_offsets, cu_seqlens=cu_seqlens)
    if isinstance(seqlen_offsets, Tensor):
        check_indices("seqlen_offsets", seqlen_offsets, batch, x)
    else:
        seqlen_offsets = as_integer("seqlen_offsets", seqlen_offsets, "an integer or a tensor")

    cos, sin = cos.detach(), sin.detach()
    if cu_seqlens is not None or isinstance(seqlen_offsets, Tensor):
        cos, sin = token_tables(x, cos, sin, seqlen_offsets, cu_seqlens)
    else:
        start, end = seqlen_offsets, seqlen_offsets + x.shape[1]
        if start < 0 or end > cos.shape[0]:
            raise ValueError(
                f"cos has {cos.shape[0]} positions, but x needs those from {start} up to {end}"
            )
        cos, sin = cos[start:end], sin[start:end]

    interleaved = as_flag("interleaved", interleaved)
    if not as_flag("inplace", inplace):
        return rotate(x, cos, sin, interleaved)
    part = x[..., : 2 * cos.shape[-1]]
    part.copy_(rotate(part, cos, sin, interleaved))
    return x


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place, and returns qkv. The keys take ``cos_k`` and ``sin_k`` if given.

    qkv is (batch, seqlen, 3, nheads, headdim) or, with ``num_heads_q``,
    (batch, seqlen, nheads + 2 * nheads_k, headdim).
    """
    check_tensor("qkv", qkv)
    parts: tuple[int | slice, ...] = (0, 1)
    if qkv.dim() == 4:
        parts = unpack_heads(qkv, num_heads_q)
    else:
        unpack("qkv", qkv, ("batch", "seqlen", "3", "nheads", "headdim"))
    cos_k, sin_k = cos if cos_k is None else cos_k, sin if sin_k is None else sin_k
    apply_rotary_emb(qkv[:, :, parts[0]], cos, sin, interleaved, True, seqlen_offsets)
    apply_rotary_emb(qkv[:, :, parts[1]], cos_k, sin_k, interleaved, True, seqlen_offsets)
    return qkv


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotates k in place, and returns kv, which is (batch, seqlen, 2, nheads, headdim)."""
    unpack("kv", kv, ("batch", "seqlen", "2", "nheads", "headdim"))
    apply_rotary_emb(kv[:, :, 0], cos, sin, interleaved, True, seqlen_offsets)
    return kv


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Takes a row of the tables for each token: (seqlen, pairs) or (batch, seqlen, pairs).

    The tables get gradients too, and the result has the promoted dtype.
    """
    for name, tensor in [("x", x), ("cos", cos), ("sin", sin)]:
        check_tensor(name, tensor)
    if 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(
            f"cos has shape {tuple(cos.shape)}, "
            f"but its last axis may be at most half of the headdim, {x.shape[-1]}"
        )
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Rotates each pair of the last axis by a right angle."""
    first, second = halves(x, interleaved)
    return joined(-second, first, interleaved)

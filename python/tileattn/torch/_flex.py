"""PyTorch's FlexAttention interface."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tileattn._arguments import refusal
from tileattn._functions.blocks import BlockMask, as_block_size
from tileattn._functions.tracing import MaskMod, ScoreMod
from tileattn._ops.attention import attention
from tileattn._ops.block_mask import block_mask as classify_blocks
from tileattn._ops.torch.inputs import check_tensor, refuse_fp8
from tileattn.torch._flex_lists import as_block_mask

if TYPE_CHECKING:  # that module takes long to import, and torch 2.4 lacks it
    from torch.nn.attention import flex_attention as torch_flex


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | torch_flex.BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: Any = None,
) -> Any:
    """``torch.nn.attention.flex_attention.flex_attention``, which here needs no torch.compile.

    Tensors are (batch, heads, seq, dim), and the functions' indices count from 0. ``block_mask`` is
    this library's or PyTorch's. ``kernel_options`` are ignored.
    """
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_tensor(name, tensor)
        if tensor.dim() != 4:
            text = f" has shape {tuple(tensor.shape)}, but it must be (batch, heads, seq, dim)"
            raise refusal(ValueError, name, text)
    refuse_fp8("key", key, "flex_attention")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        text = f" has {key.shape[1]} heads and query has {query.shape[1]}; pass enable_gqa=True"
        raise refusal(ValueError, "key", text)
    if return_aux is not None and return_lse:
        raise refusal(ValueError, "return_aux", " is given, but it takes the place of return_lse")

    if key.shape[0] == 1 and value.shape[0] == 1 and query.shape[0] != 1:
        key, value = (tensor.expand(query.shape[0], -1, -1, -1) for tensor in (key, value))
    out, lse, *maxima = attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=scale,
        q_offset=0,
        score_mod=score_mod,
        block_mask=as_block_mask(block_mask),
        return_lse=True,
        return_max_scores=return_aux is not None and bool(return_aux.max_scores),
    )
    out = out.transpose(1, 2)
    if return_aux is not None:
        from torch.nn.attention.flex_attention import AuxOutput

        return out, AuxOutput(lse if return_aux.lse else None, *maxima)
    return (out, lse) if return_lse else out


def create_block_mask(
    mask_mod: MaskMod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """``torch.nn.attention.flex_attention.create_block_mask``, for this ``flex_attention``.

    The arguments from ``BLOCK_SIZE`` on tune PyTorch's kernels, and change nothing here.
    """
    size = as_block_size("BLOCK_SIZE", BLOCK_SIZE)
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    like = torch.empty(0, device=device)
    mask = classify_blocks(mask_mod, B, H, Q_LEN, KV_LEN, like=like, q_offset=0)
    mask._asked_size = size
    return mask

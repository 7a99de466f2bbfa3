"""FlashAttention-3's function that merges the results of KV splits."""

from __future__ import annotations

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage
from tileattn._ops.merge import merge
from tileattn._ops.torch.inputs import check_tensor
from tileattn.flash_attn._calls import check_axes

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Turns the results of attention over disjoint sets of keys into the result over their union.

    Args:
        out_partial: (num_splits, batch, seqlen, nheads, headdim).
        lse_partial: float32, (num_splits, batch, seqlen, nheads).
        out: Where to write the output, (batch, seqlen, nheads, headdim).
        out_dtype: The default is the dtype of ``out``, or else of ``out_partial``.

    Returns:
        The output, and the log-sum-exp, (batch, seqlen, nheads).
    """
    check_axes("out_partial", out_partial, ("num_splits", "batch", "seqlen", "nheads", "headdim"))
    check_tensor("lse_partial", lse_partial)
    if lse_partial.shape != out_partial.shape[:-1]:
        raise ValueError(
            f"lse_partial has shape {tuple(lse_partial.shape)}, "
            f"but it must be {tuple(out_partial.shape[:-1])}"
        )
    if out is not None:
        _check_out(out, out_partial, out_dtype)
    dtype = out_dtype or (out_partial if out is None else out).dtype
    if dtype not in _DTYPES:
        raise TypeError(f"out_dtype is {dtype}, but it must be float32, float16 or bfloat16")
    check_storage(out_partial=out_partial, lse_partial=lse_partial, out=out)
    merged, lse = merge(out_partial, lse_partial.transpose(2, 3))
    return merged.to(dtype) if out is None else out.copy_(merged), lse.transpose(1, 2)


def _check_out(out: Tensor, parts: Tensor, dtype: torch.dtype | None) -> None:
    check_tensor("out", out)
    if out.shape != parts.shape[1:] or out.device != parts.device:
        raise ValueError(
            f"out has shape {tuple(out.shape)} and is on {out.device}, "
            f"but it must be {tuple(parts.shape[1:])} and on {parts.device}"
        )
    if dtype not in (None, out.dtype):
        raise TypeError(f"out has dtype {out.dtype}, but out_dtype is {dtype}; they must be equal")

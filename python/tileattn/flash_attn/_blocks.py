"""Packed queries on a `block_table`. As in flash-attn, only the backward is refused."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import check_storage
from tileattn._ops.paged import attention_paged
from tileattn._ops.torch import operators
from tileattn._ops.torch.inputs import any_requires_grad, check_tensor
from tileattn.flash_attn._checks import check_axes, check_indices


def paging(
    q: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, block_table: Tensor
) -> dict[str, Tensor]:
    """Keywords of `attention_paged`."""
    check_tensor("q", q)
    check_axes("cu_seqlens_q", cu_seqlens_q, ("batch + 1",))
    check_indices("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q.shape[0], q)
    check_storage(cu_seqlens_k=cu_seqlens_k)
    lengths = cu_seqlens_k.diff().clamp_(min=0)  # a buffer's unused tail is empty sequences
    return {"seqlens_k": lengths, "page_table": block_table, "cu_seqlens_q": cu_seqlens_q}


def attend_blocks(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    if not any_requires_grad((q, k, v)):
        return attention_paged(q, k, v, **options)
    record: Callable[..., Any] = _WithoutBackward.apply
    # The compiler takes no tensor twice.
    return record(q, k, v.view_as(v) if v is k else v, options)


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        results = attention_paged(q, k, v, **options)
        ctx.shapes = q.shape, k.shape, v.shape
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, *_: Tensor) -> Any:
        # An operator raises the error, because torch.compile traces this along with the forward.
        never = torch.ops.tileattn.refuse_block_table_backward.default(d_out)
        return (*[never.expand(shape) for shape in ctx.shapes], None)


def _refuse(d_out: Tensor) -> Tensor:
    raise RuntimeError(
        "flash_attn_varlen_func has no backward with block_table; "
        "to train, pass k and v packed, or else detach the result"
    )


operators.define(
    "refuse_block_table_backward", "(Tensor d_out) -> Tensor", _refuse, lambda x: x.new_empty(())
)

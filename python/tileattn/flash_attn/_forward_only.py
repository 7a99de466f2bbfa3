"""Calls that take tensors which require grad, as flash-attn's do, but refuse a backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tileattn._ops.torch import operators
from tileattn._ops.torch.inputs import any_requires_grad


def without_backward(
    reason: str,
    function: Callable[..., Any],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: dict[str, Any],
) -> Any:
    """Calls function(q, k, v, **options). `reason` is the message of a backward's error."""
    if not any_requires_grad((q, k, v)):
        return function(q, k, v, **options)
    record: Callable[..., Any] = _WithoutBackward.apply
    # The compiler takes no tensor twice.
    return record(q, k, v.view_as(v) if v is k else v, function, options, reason)


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, function: Any, options: Any, reason: str
    ) -> Any:
        results = function(q, k, v, **options)
        ctx.shapes, ctx.reason = (q.shape, k.shape, v.shape), reason
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor, *_: Tensor) -> Any:
        # An operator raises the error, because torch.compile traces this along with the forward.
        never = torch.ops.tileattn.refuse_backward.default(d_out, ctx.reason)
        return (*[never.expand(shape) for shape in ctx.shapes], None, None, None)


def _refuse(d_out: Tensor, reason: str) -> Tensor:
    raise RuntimeError(reason)


operators.define(
    "refuse_backward", "(Tensor d_out, str reason) -> Tensor", _refuse, lambda x, _: x.new_empty(())
)

"""Calls that run at once. They go round torch's dispatcher, which would double their host time."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._ops.arguments import as_probability
from tileattn._ops.backward import backward
from tileattn._ops.call import DIFFERENTIABLE_COUNT, Call
from tileattn._ops.forward import forward
from tileattn._ops.merge_kernels import merge_parts
from tileattn._ops.torch import derivatives, inputs, operators, traced
from tileattn._ops.torch.saved import forward_and_save

_backward = functools.partial(backward, FRAMEWORK)


def attention(call: Call) -> Any:
    if traced.is_recorded():
        return traced.attention(call)
    if _is_transformed():
        _check_readable(zip(call._fields, call, strict=True))
    inputs.refuse_missing_gradients(call)
    if call.out is None:
        call = inputs.under_autocast(call)
    if as_probability("dropout", call.dropout) and call.seed is None:
        call = call._replace(seed=FRAMEWORK.draw_seed(call.q))

    differentiable = call[:DIFFERENTIABLE_COUNT]
    if not inputs.any_requires_grad(differentiable):
        return forward(FRAMEWORK, call)
    results = _attend_with_gradients(*differentiable, call)
    return results if call.return_lse else results[0]


def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> Any:
    if traced.is_recorded():
        return traced.merge(outs, lses)
    if _is_transformed():
        for name, parts in [("outs", outs), ("lses", lses)]:
            _check_readable((f"{name}[{index}]", part) for index, part in enumerate(parts))
    if not inputs.any_requires_grad([*outs, *lses]):
        return merge_parts(FRAMEWORK, outs, lses)
    return _merge_with_gradients(len(outs), *outs, *lses)


def _is_transformed() -> bool:
    """Whether tensors may carry tangents or be torch.func's, which autograd would hide from us."""
    return bool(forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active())


def _check_readable(arguments: Iterable[tuple[str, object]]) -> None:
    for name, value in arguments:
        if isinstance(value, Tensor):
            FRAMEWORK.check_readable(name, value)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        call = arguments[-1]
        out, lse, saved = forward_and_save(call)
        derivatives.save_attention(ctx, call, out, lse, saved)
        return out, lse

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        # torch.compile may trace the backward of a forward that it did not see.
        is_traced = torch.compiler.is_dynamo_compiling()
        kernels = operators.backward_by_operator if is_traced else _backward
        return (*derivatives.attention_gradients(ctx, d_out, d_lse, kernels), None)


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *parts: Tensor) -> Any:
        outs, lses = parts[:count], parts[count:]
        results = merge_parts(FRAMEWORK, outs, lses)
        derivatives.save_merge(ctx, outs, lses)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        return (None, *derivatives.merge_gradients(ctx, d_out, d_lse))


# Function.apply adds only the handling of torch.func, which is refused, for a fifth of the time.
_attend_with_gradients: Callable[..., Any] = super(torch.autograd.Function, _Attention).apply
_merge_with_gradients: Callable[..., Any] = _Merge.apply

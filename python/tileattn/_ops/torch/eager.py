"""Calls that run at once. They go round torch's dispatcher, which would double their host time."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tileattn._arrays.torch_tensors import FRAMEWORK
from tileattn._ops import kernels
from tileattn._ops.call import DIFFERENTIABLE_COUNT, Append, Call, Classify, Merge, Results, Rope
from tileattn._ops.functions import with_traces
from tileattn._ops.torch import derivatives, inputs, operators, traced, transformed

_is_transformed = torch._C._are_functorch_transforms_active
_count_dispatch_modes = torch._C._len_torch_dispatch_stack


def attention(call: Call) -> Any:
    if _is_transformed():
        return transformed.attention(call)
    if traced.is_recorded() or call.q.is_meta:
        return traced.attention(call)
    call = with_traces(call)
    if forward_ad._current_level >= 0:
        _check_readable(inputs.named_tensors(call))
    inputs.refuse_missing_gradients(call)
    call = kernels.with_seed(FRAMEWORK, inputs.under_autocast(call))

    differentiable = inputs.differentiable(call)
    if not inputs.any_requires_grad(differentiable):
        return kernels.forward(FRAMEWORK, call)
    results = _attend_with_gradients(*differentiable, call)
    if call.return_lse:
        return results
    return results[::2] if call.return_max_scores else results[0]


def classify(request: Classify) -> Any:
    if _is_transformed():
        return transformed.classify(request)
    if traced.is_recorded() or request.like.is_meta:
        return traced.classify(request)
    return kernels.classify(FRAMEWORK, request)


def append_kv(append: Append) -> None:
    if traced.is_recorded() or append.k_cache.is_meta:
        return traced.append_kv(append)
    inputs.refuse_gradients("append_kv", zip(Append._fields, append, strict=True))
    kernels.append_kv(FRAMEWORK, append)


def apply_rope(rope: Rope) -> Any:
    if traced.is_recorded() or rope.x.is_meta:
        return traced.apply_rope(rope)
    inputs.refuse_gradients("apply_rope", zip(Rope._fields, rope, strict=True))
    return kernels.apply_rope(FRAMEWORK, rope)


def merge(arguments: Merge) -> Any:
    if _is_transformed():
        return transformed.merge(arguments)
    outs, lses = arguments
    if traced.is_recorded() or outs[0].is_meta:
        return traced.merge(arguments)
    if forward_ad._current_level >= 0:
        for name, parts in [("outs", outs), ("lses", lses)]:
            _check_readable((f"{name}[{index}]", part) for index, part in enumerate(parts))
    if not inputs.any_requires_grad([*outs, *lses]):
        return kernels.merge(FRAMEWORK, arguments)
    return _merge_with_gradients(len(outs), *outs, *lses)


def plain_backward(call: Call, results: Results, *wanted: Any) -> tuple[Any, ...]:
    """The gradient of a function such as `sgn` is a tensor of zeros that has no memory."""
    if results.d_out._is_zerotensor():
        results = results._replace(d_out=results.d_out.clone())
    if results.d_lse is not None and results.d_lse._is_zerotensor():
        results = results._replace(d_lse=None)
    return kernels.backward(FRAMEWORK, call, results, *wanted)


def watched_backward() -> derivatives.Backward | None:
    """A tracer, a dispatch mode or vmap may get the backward of a forward that it did not see."""
    if torch.compiler.is_dynamo_compiling():
        return operators.backward_by_operator
    return transformed.backward if _is_transformed() or _count_dispatch_modes() else None


def _check_readable(arguments: Iterable[tuple[str, object]]) -> None:
    """Refuses a tangent, which autograd would hide from the kernels' own check."""
    for name, value in arguments:
        if isinstance(value, Tensor):
            FRAMEWORK.check_readable(name, value)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        call = arguments[-1]
        results = derivatives.forward_and_save(call)
        out, lse, saved = results[:3]
        derivatives.save_attention(ctx, call, out, lse, saved)
        if not call.return_max_scores:
            return out, lse
        ctx.mark_non_differentiable(results[-1])
        return out, lse, results[-1]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: object) -> Any:
        backward = watched_backward() or plain_backward
        wants_d_captured = ctx.needs_input_grad[DIFFERENTIABLE_COUNT:-1]
        gradients = derivatives.attention_gradients(ctx, d_out, d_lse, backward, wants_d_captured)
        return (*gradients, None)


class _Merge(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, count: int, *parts: Tensor) -> Any:
        outs, lses = parts[:count], parts[count:]
        results = kernels.merge(FRAMEWORK, Merge(outs, lses))
        derivatives.save_merge(ctx, outs, lses)
        return results

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        return (None, *derivatives.merge_gradients(ctx, d_out, d_lse))


# Function.apply adds only the handling of torch.func, which is elsewhere, for a fifth of the time.
_attend_with_gradients: Callable[..., Any] = super(torch.autograd.Function, _Attention).apply
_merge_with_gradients: Callable[..., Any] = _Merge.apply

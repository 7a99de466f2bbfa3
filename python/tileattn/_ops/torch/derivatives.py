"""What the forward saves and the backward formulas, for the eager functions and the operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tileattn._arrays.torch_tensors import FRAMEWORK, check_storage
from tileattn._ops.call import (
    ARRAY_COUNT,
    DIFFERENTIABLE_COUNT,
    FUNCTIONS,
    Call,
    Gradients,
    Results,
)
from tileattn._ops.kernels import forward

TensorGradients = Sequence[Tensor | None]
Backward = Callable[[Call, Results, bool, bool, Sequence[bool]], Sequence[Any]]

_FUNCTIONS = slice(Call._fields.index(FUNCTIONS[0]), Call._fields.index(FUNCTIONS[-1]) + 1)
_NO_FUNCTIONS = (None,) * len(FUNCTIONS)

# As src/core/saved_layout.hpp lays out what the forward saves.
RESIDUAL_COLUMNS = 32
ROW_SUM_WORDS = 2


def forward_and_save(call: Call) -> tuple[Tensor, ...]:
    results: tuple[Tensor, ...] = forward(FRAMEWORK, call, saves=True)
    if results[2].dtype is torch.int32:
        return results
    # As floats, its bytes could pass for NaN, or be rounded by a hook that compresses activations.
    return *results[:2], results[2].view(torch.int32), *results[3:]


def saved_words(q: Tensor, v: Tensor) -> Any:
    """Sizes may be symbolic."""
    groups = 0 if q.dtype == torch.float32 else -(-v.shape[-1] // RESIDUAL_COLUMNS)
    return math.prod(q.shape[:-1]) * (groups * RESIDUAL_COLUMNS // 4 + ROW_SUM_WORDS)


def save_attention(
    ctx: Any, call: Call, out: Tensor, lse: Tensor, saved: Tensor | None = None
) -> None:
    """Every tensor goes through autograd, which notices if it changes before the backward."""
    *arrays, q_offset = call[:ARRAY_COUNT]
    is_tensor = isinstance(q_offset, Tensor)
    arrays.append(q_offset if is_tensor else None)
    if call[_FUNCTIONS] != _NO_FUNCTIONS:
        traces = _traces_of(call)
        for trace in traces.values():
            arrays += trace.arrays
        call = call._replace(
            **{name: x._replace(arrays=[None] * len(x.arrays)) for name, x in traces.items()}
        )
    ctx.save_for_backward(out, lse, saved, *arrays)
    ctx.q_offset = None if is_tensor else q_offset
    ctx.settings = call[ARRAY_COUNT:]
    ctx.set_materialize_grads(False)


def attention_gradients(
    ctx: Any,
    d_out: Tensor | None,
    d_lse: Tensor | None,
    backward: Backward,
    wants_d_captured: Sequence[bool] = (),
) -> TensorGradients:
    """For q, k, v, the bias and the sinks, which must be the first inputs of `ctx`, and then for
    each of `wants_d_captured`."""
    out, lse, saved, *tensors = ctx.saved_tensors
    *arrays, q_offsets = tensors[:ARRAY_COUNT]
    fields = (*arrays, ctx.q_offset if q_offsets is None else q_offsets, *ctx.settings)
    if d_out is None:
        d_out = out.new_zeros(out.shape[-1]).expand(out.shape)
    call, results = Call(*fields), Results(out, lse, saved, d_out, d_lse)
    if captured := tensors[ARRAY_COUNT:]:
        call = _with_captured(call, captured)
    wants_d_bias, wants_d_sinks = ctx.needs_input_grad[3:5]

    def compute() -> TensorGradients:
        gradients = backward(call, results, wants_d_bias, wants_d_sinks, wants_d_captured)
        if not wants_d_captured:
            return gradients[:DIFFERENTIABLE_COUNT]
        d_captured = Gradients(*gradients).d_captured or [None] * len(wants_d_captured)
        return (*gradients[:DIFFERENTIABLE_COUNT], *d_captured)

    return once(compute, *results)


def _traces_of(call: Call) -> dict[str, Any]:
    return {name: getattr(call, name) for name in FUNCTIONS if getattr(call, name) is not None}


def _with_captured(call: Call, captured: list[Tensor]) -> Call:
    """Puts back the arrays that `save_attention` took out of the traces."""
    traces = {}
    for name, trace in _traces_of(call).items():
        count = len(trace.arrays)
        traces[name], captured = trace._replace(arrays=captured[:count]), captured[count:]
    return call._replace(**traces)


def save_merge(ctx: Any, outs: Sequence[Tensor], lses: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*outs, *lses)
    ctx.set_materialize_grads(False)


def merge_gradients(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> TensorGradients:
    """For each part's output, and then for each part's log-sum-exp."""
    parts = ctx.saved_tensors
    outs, lses = parts[: len(parts) // 2], parts[len(parts) // 2 :]
    return once(lambda: _merge_gradients(outs, lses, d_out, d_lse), *parts, d_out, d_lse)


def _merge_gradients(
    outs: Sequence[Tensor], lses: Sequence[Tensor], d_out: Tensor | None, d_lse: Tensor | None
) -> TensorGradients:
    for out, lse in zip(outs, lses, strict=True):
        check_storage(outs=out, lses=lse, d_out=d_out, d_lse=d_lse)
    stacked = torch.stack(list(lses))
    is_empty = stacked == -math.inf
    weights = stacked.softmax(dim=0).masked_fill(is_empty, 0)
    if d_out is None:
        d_outs: list[Tensor | None] = [None] * len(outs)
        d_weights = torch.zeros_like(weights)
    else:
        upstream = d_out.float()
        d_outs = [(upstream * weight.mT.unsqueeze(-1)).to(d_out.dtype) for weight in weights]
        d_weights = torch.stack([(upstream * out).sum(dim=-1).mT for out in outs])
        d_weights = d_weights.masked_fill(is_empty, 0)  # such a row may hold NaN
    centred = d_weights - (weights * d_weights).sum(dim=0)
    d_lses = weights * (centred if d_lse is None else centred + d_lse)
    return (*d_outs, *d_lses.masked_fill(is_empty, 0).unbind())


def once(compute: Callable[[], TensorGradients], *sources: Tensor | None) -> TensorGradients:
    """Under create_graph, the results must not pass for constants."""
    if not torch.is_grad_enabled():
        return compute()
    with torch.no_grad():
        gradients = compute()
    found = [gradient for gradient in gradients if gradient is not None]
    record: Callable[..., Sequence[Tensor]] = _FirstDerivative.apply
    recorded = iter(record(len(found), *found, *[x for x in sources if x is not None]))
    return [None if gradient is None else next(recorded) for gradient in gradients]


class _FirstDerivative(torch.autograd.Function):
    """Makes the first `count` tensors depend on the others."""

    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: Tensor) -> Any:
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """torch.func asks for this method, even where nothing is saved."""

    @staticmethod
    def backward(ctx: Any, *_: object) -> Any:
        raise RuntimeError(
            "tileattn has no second derivative, but a gradient that it computed is being "
            "differentiated; detach that gradient"
        )

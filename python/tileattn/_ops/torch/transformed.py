"""Calls under torch.vmap and torch.func, whose tensors are wrappers without memory.

Each transform takes off its own wrappers and applies the function again, so a `forward` gets plain
tensors. The transforms look inside tuples, but autograd sees only tensors that are arguments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from tileattn._arguments import as_bool, refusal
from tileattn._arrays.torch_tensors import FRAMEWORK, is_wrapper
from tileattn._ops import kernels
from tileattn._ops.call import (
    DIFFERENTIABLE_COUNT,
    Call,
    Classify,
    Gradients,
    Merge,
    Results,
    requested,
)
from tileattn._ops.functions import with_traces
from tileattn._ops.torch import derivatives, inputs, mapping, operators, traced


def attention(call: Call) -> Any:
    if _is_functionalized():
        return traced.attention(call)
    with _Revealing():
        call = with_traces(call)
    # vmap's `randomness` decides whether the samples get a seed each, one for all, or an error.
    return seeded_attention(kernels.with_seed(FRAMEWORK, call))


def seeded_attention(call: Call) -> Any:
    if call.out is not None:
        text = " is given, but a call under torch.vmap or torch.func takes none; leave it unset"
        raise refusal(ValueError, "out", text)
    returns_lse = as_bool("return_lse", call.return_lse)
    returns_max_scores = as_bool("return_max_scores", call.return_max_scores)
    call = call._replace(return_lse=True, return_max_scores=returns_max_scores)
    revealed = tree_map_only(Tensor, _revealed, call)
    inputs.refuse_missing_gradients(revealed)
    saves = inputs.any_requires_grad(inputs.differentiable(revealed))
    out, lse, _, maxima = _attend(inputs.under_autocast(call), saves)
    return requested(out, lse, returns_lse, [maxima] if returns_max_scores else [])


def backward(
    call: Call,
    results: Results,
    wants_d_bias: bool,
    wants_d_sinks: bool,
    wants_d_captured: Sequence[bool],
) -> Gradients:
    # The backward of torch.func.vjp runs after its transform has ended.
    call, results = tree_map_only(Tensor, _functorch.unwrap_if_dead, (call, results))
    wanted = wants_d_bias, wants_d_sinks, tuple(wants_d_captured)
    found = _Backward.run(results.d_out, results.d_lse, call, results, wanted)
    return Gradients._make([*found[:DIFFERENTIABLE_COUNT], found[DIFFERENTIABLE_COUNT:]])


def merge(arguments: Merge) -> Any:
    if _is_functionalized():
        return traced.merge(arguments)
    return _Merge.run(len(arguments.outs), *arguments.outs, *arguments.lses)


def classify(request: Classify) -> Any:
    if _is_functionalized():
        return traced.classify(request)
    # Only its device matters, and the samples may share the tables even if it is mapped.
    return _Classify.run(request._replace(like=torch.empty(0, device=request.like.device)))


def _is_functionalized() -> bool:
    """torch.func.functionalize takes operators, but no autograd.Function."""
    stack = _functorch.get_interpreter_stack() or ()
    return any(layer.key() == _functorch.TransformType.Functionalize for layer in stack)


def _revealed(tensor: Tensor) -> Tensor:
    """A wrapper hides that the tensor inside requires grad."""
    while is_wrapper(tensor) and not tensor.requires_grad:
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


class _Revealing(TorchFunctionMode):
    """A score_mod's trace follows `no_grad` and custom backwards only for what requires grad."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[Any],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if getattr(func, "__self__", None) is Tensor.requires_grad and len(args) == 1:
            return _revealed(args[0]).requires_grad
        for kind in types:
            if not issubclass(kind, Tensor):  # a traced value, for which `func` would turn this off
                with self:
                    return kind.__torch_function__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


def _needs_operator(tensor: Tensor) -> bool:
    return traced.is_recorded() or tensor.is_meta


def _attend(call: Call, saves: bool) -> Any:
    """The output, the LSE, what it `saves`, and the largest scores. The last two may be None."""
    # These have no gradient, but a tangent on one must not go unnoticed.
    constants = call.alibi_slopes, call.q_scale, call.k_scale, call.v_scale
    return _Attention.run(*inputs.differentiable(call), *constants, call, saves)


class _Function(torch.autograd.Function):
    @classmethod
    def run(cls, *arguments: Any) -> Any:
        apply: Callable[..., Any] = cls.apply
        return apply(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        """The transforms ask for this method, even where nothing is saved."""

    @staticmethod
    def jvp(ctx: Any, *_: object) -> Any:
        raise ValueError(
            "an input carries a forward-mode tangent, as under torch.func.jvp, jacfwd or hessian, "
            "but tileattn has only a backward pass; use torch.func.vjp or jacrev"
        )


class _Attention(_Function):
    @staticmethod
    def forward(*arguments: Any) -> Any:
        call, saves = arguments[-2:]
        if _needs_operator(call.q):
            results = traced.results_of(call, saves)
        else:
            results = (
                derivatives.forward_and_save(call) if saves else kernels.forward(FRAMEWORK, call)
            )
        maxima = results[-1] if call.return_max_scores else None
        return *results[:2], results[2] if saves else None, maxima

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        call, (out, lse, saved, maxima) = inputs[-2], output
        derivatives.save_attention(ctx, call, out, lse, saved)
        ctx.captured_count = 0 if call.score_mod is None else len(call.score_mod.arrays)
        if maxima is not None:
            ctx.mark_non_differentiable(maxima)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, *_: object) -> Any:
        needs = ctx.needs_input_grad
        wants_d_captured = needs[DIFFERENTIABLE_COUNT:][: ctx.captured_count]
        gradients = derivatives.attention_gradients(ctx, d_out, d_lse, backward, wants_d_captured)
        return *gradients, *[None] * (len(needs) - len(gradients))

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        (call, saves), dims = arguments[-2:], in_dims[-2]
        fold = mapping.fold_of(call, dims, info.batch_size)
        if fold is None:
            return mapping.loop(_attend, (call, saves), in_dims[-2:], info.batch_size), 0
        results = _attend(fold.call(call, dims), saves)
        return tuple(map(fold.split, ("out", "lse", "saved", "lse"), results)), 0


class _Backward(_Function):
    """It runs without autograd. Its results are those of `Gradients`, with d_captured unpacked."""

    @staticmethod
    def forward(*arguments: Any) -> Any:
        call, results, wanted = arguments[-3:]
        if _needs_operator(call.q):
            found = operators.backward_by_operator(call, results, *wanted)
        else:
            found = Gradients(*kernels.backward(FRAMEWORK, call, results, *wanted))
        return *found[:DIFFERENTIABLE_COUNT], *(found.d_captured or [None] * len(wanted[-1]))

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        def run(call: Call, results: Results, wanted: Any) -> Any:
            return _Backward.run(results.d_out, results.d_lse, call, results, wanted)

        (call, results, wanted), (dims, result_dims, _) = arguments[-3:], in_dims[-3:]
        fold = mapping.fold_of(call, dims, info.batch_size, wants_d_sinks=wanted[1])
        if fold is None:
            return mapping.loop(run, arguments[-3:], in_dims[-3:], info.batch_size), 0
        folded = fold.call(call, dims, wants_d_bias=wanted[0])
        gradients = run(folded, fold.results(results, result_dims), wanted)
        return tuple(map(fold.gradient, Call._fields, gradients, call, dims)), 0


class _Merge(_Function):
    @staticmethod
    def forward(count: int, *parts: Tensor) -> Any:
        arguments = Merge(parts[:count], parts[count:])
        if _needs_operator(parts[0]):
            return traced.merge(arguments)
        return kernels.merge(FRAMEWORK, arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        count, *parts = inputs
        derivatives.save_merge(ctx, parts[:count], parts[count:])

    @staticmethod
    def backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> Any:
        return None, *derivatives.merge_gradients(ctx, d_out, d_lse)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        (count, *parts), size = arguments, info.batch_size
        ranks = [
            part.dim() - (dim is not None) + (place >= count) if isinstance(part, Tensor) else 0
            for place, (part, dim) in enumerate(zip(parts, in_dims[1:], strict=True))
        ]
        if set(ranks) not in ({3}, {4}):  # a sample's own call says what is wrong
            return mapping.loop(_Merge.run, arguments, in_dims, size), 0
        parts = [mapping.leading(*pair, size) for pair in zip(parts, in_dims[1:], strict=True)]
        if ranks[0] == 3:  # packed parts, with the mapped axis for a batch, are dense ones
            return _Merge.run(count, *parts), 0
        results = _Merge.run(count, *[part.flatten(0, 1) for part in parts])
        return tuple(result.unflatten(0, parts[0].shape[:2]) for result in results), 0


class _Classify(_Function):
    @staticmethod
    def forward(request: Classify) -> Any:
        if _needs_operator(request.like):
            return traced.classify(request)
        return kernels.classify(FRAMEWORK, request)

    @staticmethod
    def vmap(info: Any, in_dims: Any, *arguments: Any) -> Any:
        return mapping.loop(_Classify.run, arguments, in_dims, info.batch_size), 0

"""`route_sdpa`, and what it does with an attention call. `_interception` brings it the calls."""

from __future__ import annotations

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.overrides import TorchFunctionMode

from tileattn.torch import _checkpoints, _scope, _sdpa, _sdpa_cost
from tileattn.torch._marks import never_compile, run_while_tracing
from tileattn.torch._sdpa_checks import PLAIN_TYPES, Refusal

TORCH_SDPA = torch._C._nn.scaled_dot_product_attention
TORCH_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward
NEEDS_WEIGHTS = "nn.MultiheadAttention must return its weights; pass need_weights=False"
_WARNED: set[str] = set()


@contextlib.contextmanager
def route_sdpa() -> Iterator[None]:
    """Runs this thread's calls of ``F.scaled_dot_product_attention`` on tileattn.

    Use it as ``with route_sdpa():`` or as the decorator ``@route_sdpa()``. A call that tileattn
    cannot compute goes to PyTorch, with one warning for each cause. So does, without a warning, a
    compute-bound call on sm_100 or sm_103. What checkpointing recomputes is routed if its forward
    was, wherever and whenever the backward runs.
    """
    if torch.compiler.is_dynamo_compiling():
        # Dynamo forbids side effects in a checkpoint's body, even those that are undone there.
        unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        unchecked(_push_router)
        try:
            yield
        finally:
            unchecked(_pop_router)
    else:
        _load_interception()
        router = Router() if TracingContext.try_get() else contextlib.nullcontext()
        with _checkpoints.Block(routes=True, is_users=True), router:
            yield


@functools.cache
@never_compile
def _load_interception() -> None:
    """It imports Dynamo, for which a program without a block should not wait."""
    importlib.import_module("tileattn.torch._interception")


def _push_router() -> None:
    torch._C._push_on_torch_function_stack(Router())


def _pop_router() -> None:
    torch._C._pop_torch_function_stack()


class Router(TorchFunctionMode):
    """For tracers, which record a call before the dispatcher gets it. It would slow eager code."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if func is TORCH_SDPA:
            func = attention
        elif func is TORCH_MULTI_HEAD:
            func = multi_head_attention
        elif func is tag_activation_checkpoint and torch.compiler.is_dynamo_compiling():
            # Dynamo traces a checkpoint's body inside this call, where the mode is off.
            args = (_in_a_block(args[0]), *args[1:])
        return func(*args, **kwargs) if kwargs else func(*args)


def _in_a_block(function: Callable[..., Any]) -> Callable[..., Any]:
    def routed(*args: Any, **kwargs: Any) -> Any:
        with route_sdpa():
            return function(*args, **kwargs)

    return routed


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = (query, key, value, attn_mask, dropout_p, is_causal)
    if _sdpa_cost.is_pytorch_faster(query, key, value, attn_mask, is_causal, enable_gqa):
        return by_pytorch(*arguments, scale=scale, enable_gqa=enable_gqa)
    result = _sdpa.attempt(*arguments, scale, enable_gqa)
    if not isinstance(result, Refusal):
        return result
    if _recomputes_under_a_transform() and dropout_p:
        raise RuntimeError(
            "attention with dropout is recomputed under a torch.func transform, where tileattn "
            "cannot repeat its dropout mask; recompute with torch.autograd.grad"
        )
    # PyTorch goes first, so that bad input raises its error and warns of nothing.
    out = by_pytorch(*arguments, scale=scale, enable_gqa=enable_gqa)
    warn_once(result.cause)
    return out


def by_pytorch(*arguments: Any, enable_gqa: bool = False, **options: Any) -> Tensor:
    if enable_gqa is not False:  # which torch 2.4 lacks
        options["enable_gqa"] = enable_gqa
    if torch.compiler.is_dynamo_compiling():
        return TORCH_SDPA(*arguments, **options)
    was_routed = _scope.is_routed()
    _scope.set_routed(False)
    try:
        return TORCH_SDPA(*arguments, **options)
    finally:
        _scope.set_routed(was_routed)


def _recomputes_under_a_transform() -> bool:
    """The forward of an autograd.Function sees no transform, so it may have run on tileattn."""
    return (
        torch._C._are_functorch_transforms_active()
        and not torch.compiler.is_dynamo_compiling()
        and _scope.is_in_backward()
    )


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    for argument in (*args, *kwargs.values()):
        if isinstance(argument, Tensor) and type(argument) not in PLAIN_TYPES:
            results = TORCH_MULTI_HEAD(*args, **kwargs)
            warn_once("nn.MultiheadAttention has a tensor subclass among its inputs or weights")
            return results
    out, weights = _ROUTED_MULTI_HEAD(*args, **kwargs)
    if weights is not None:
        warn_once(NEEDS_WEIGHTS)
    return out, weights


def _routed_multi_head() -> Callable[..., Any]:
    """PyTorch's function with other globals: a tracer would not show us the calls inside it."""
    names = {
        **vars(torch.nn.functional),
        "has_torch_function": lambda _: False,
        "scaled_dot_product_attention": attention,
    }
    del names["__name__"]  # or Dynamo would look the globals up in that module
    source = TORCH_MULTI_HEAD
    return FunctionType(source.__code__, names, "routed_multi_head", source.__defaults__)


_ROUTED_MULTI_HEAD = _routed_multi_head()


@run_while_tracing
def warn_once(cause: str) -> None:
    if cause not in _WARNED:
        warnings.warn(f"tileattn leaves an attention call to PyTorch: {cause}", stacklevel=1)
        _WARNED.add(cause)

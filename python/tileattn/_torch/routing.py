"""Sends PyTorch's attention calls to tileattn, by a torch function mode.

Unlike a replaced `F.scaled_dot_product_attention`, a mode also sees calls through older references,
belongs to one thread and is guarded by torch.compile. It turns off the fused inference paths of
nn.MultiheadAttention and nn.TransformerEncoderLayer too, which never call that function.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.wrap import tag_activation_checkpoint
from torch.overrides import TorchFunctionMode

from tileattn._torch import checkpoints, sdpa
from tileattn._torch.constants import run_while_tracing
from tileattn._torch.sdpa_checks import Refusal

_TORCH_SDPA = torch._C._nn.scaled_dot_product_attention
_TORCH_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward
_WARNED: set[str] = set()


@contextlib.contextmanager
def route_sdpa() -> Iterator[None]:
    """Runs this thread's calls of ``F.scaled_dot_product_attention`` on tileattn.

    Use it as ``with route_sdpa():`` or as the decorator ``@route_sdpa()``. A call that tileattn
    cannot compute goes to PyTorch, with one warning for each cause. What ``torch.utils.checkpoint``
    recomputes is routed if its forward was, wherever and whenever the backward runs.
    """
    if _is_routed():
        yield
        return
    _follow_checkpoints()
    if not torch.compiler.is_dynamo_compiling():
        with _Router():
            yield
        return
    # Dynamo forbids side effects in a checkpoint's body, even those that are undone there.
    unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
    unchecked(_push_router)
    try:
        yield
    finally:
        unchecked(_pop_router)


def _push_router() -> None:
    torch._C._push_on_torch_function_stack(_Router())


def _pop_router() -> None:
    torch._C._pop_torch_function_stack()


class _Router(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Every torch call in the block comes through here.
        if func is _TORCH_SDPA:
            func = _attention
        elif func is _TORCH_MULTI_HEAD:
            return _multi_head_attention(types, args, kwargs or {})
        elif func is tag_activation_checkpoint and torch.compiler.is_dynamo_compiling():
            args = (_with_router(args[0]), *args[1:])
        return func(*args, **kwargs) if kwargs else func(*args)


def _with_router(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo traces a checkpoint's body inside the call that the mode handles, where it is off."""

    def routed(*args: Any, **kwargs: Any) -> Any:
        with route_sdpa():
            return function(*args, **kwargs)

    return routed


def _is_routed() -> bool:
    count = torch._C._len_torch_function_stack()
    return any(isinstance(torch._C._get_function_stack_at(i), _Router) for i in range(count))


def _attention(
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
    result = sdpa.attempt(*arguments, scale, enable_gqa)
    if not isinstance(result, Refusal):
        return result
    # PyTorch goes first, so that bad input raises its error and warns of nothing.
    out = _TORCH_SDPA(*arguments, scale=scale, enable_gqa=enable_gqa)
    _warn_once(result.cause)
    return out


def _multi_head_attention(
    types: Sequence[type], args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    if any(kind is not Tensor for kind in types):
        results = _TORCH_MULTI_HEAD(*args, **kwargs)
        _warn_once("nn.MultiheadAttention has a tensor subclass among its inputs or weights")
        return results
    out, weights = _ROUTED_MULTI_HEAD(*args, **kwargs)
    if weights is not None:
        _warn_once("nn.MultiheadAttention must return its weights; pass need_weights=False")
    return out, weights


def _routed_multi_head() -> Callable[..., Any]:
    """PyTorch's function with other globals: a mode is off inside a call that it handles."""
    names = {
        **vars(torch.nn.functional),
        "has_torch_function": lambda _: False,
        "scaled_dot_product_attention": _attention,
    }
    del names["__name__"]  # or Dynamo would look the globals up in that module
    source = _TORCH_MULTI_HEAD
    return FunctionType(source.__code__, names, "routed_multi_head", source.__defaults__)


_ROUTED_MULTI_HEAD = _routed_multi_head()


@run_while_tracing
def _warn_once(cause: str) -> None:
    if cause not in _WARNED:
        warnings.warn(f"tileattn leaves an attention call to PyTorch: {cause}", stacklevel=1)
        _WARNED.add(cause)


@run_while_tracing
def _follow_checkpoints() -> None:
    checkpoints.wrap_recomputations(_routed_as_now)


def _routed_as_now(function: Callable[..., Any]) -> Callable[..., Any]:
    return (route_sdpa() if _is_routed() else _unrouted())(function)


@contextlib.contextmanager
def _unrouted() -> Iterator[None]:
    """For a backward that runs inside a block, when its forward ran outside."""
    modes = []
    while _is_routed():
        modes.append(torch._C._pop_torch_function_stack())
    others = modes[:-1]
    for mode in reversed(others):
        torch._C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in others:
            torch._C._pop_torch_function_stack()
        for mode in reversed(modes):
            torch._C._push_on_torch_function_stack(mode)

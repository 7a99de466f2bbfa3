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

from tileattn.torch import _checkpoints, _rewinds, _scope, _sdpa
from tileattn.torch._marks import compile_only_inline, run_while_tracing
from tileattn.torch._patches import Patches
from tileattn.torch._sdpa_checks import Refusal

_TORCH_SDPA = torch._C._nn.scaled_dot_product_attention
_TORCH_MULTI_HEAD = torch.nn.functional.multi_head_attention_forward
_REGISTER_HOOK = Tensor.register_hook
_CLONE = Tensor.clone
_WARNED: set[str] = set()


@contextlib.contextmanager
def route_sdpa() -> Iterator[None]:
    """Runs this thread's calls of ``F.scaled_dot_product_attention`` on tileattn.

    Use it as ``with route_sdpa():`` or as the decorator ``@route_sdpa()``. A call that tileattn
    cannot compute goes to PyTorch, with one warning for each cause. What checkpointing recomputes
    is routed if its forward was, wherever and whenever the backward runs.
    """
    if not torch.compiler.is_dynamo_compiling():
        following = contextlib.nullcontext() if _is_routed() else _FOLLOWER.following()
        router = contextlib.nullcontext() if _routers() else _Router()
        with following, _scope.set_open(True), router:
            yield
    elif _is_routed():
        yield
    else:
        # Dynamo forbids side effects in a checkpoint's body, even those that are undone there.
        unchecked = torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer
        unchecked(_push_router)
        try:
            yield
        finally:
            unchecked(_pop_router)


def _push_router() -> None:
    torch._C._push_on_torch_function_stack(_TracedRouter())


def _pop_router() -> None:
    torch._C._pop_torch_function_stack()


class _Router(TorchFunctionMode):
    def is_on(self) -> bool:
        return _scope.is_open

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        # Every torch call in the block comes through here.
        if func is _TORCH_SDPA and self.is_on():
            func = _attention
        elif func is _TORCH_MULTI_HEAD and self.is_on():
            return _multi_head_attention(types, args, kwargs or {})
        elif func is _REGISTER_HOOK and not torch.compiler.is_dynamo_compiling() and self.is_on():
            args = (args[0], _in_block(args[1]))
        elif func is _CLONE and not torch.compiler.is_dynamo_compiling():
            func = _REWINDS.clone if id(args[0]) in _REWINDS.origins else func
        elif (
            func is tag_activation_checkpoint
            and torch.compiler.is_dynamo_compiling()
            and self.is_on()
        ):
            # Dynamo traces a checkpoint's body inside this call, where the mode is off.
            args = (_in_block(args[0]), *args[1:])
        return func(*args, **kwargs) if kwargs else func(*args)


class _TracedRouter(_Router):
    """That of a block inside a compiled function, which exists only while Dynamo traces it."""

    def is_on(self) -> bool:
        return True


# Compiled as a frame of its own, after a graph break, it would take one attribute's getter for
# another's: Dynamo does not guard on which it is.
compile_only_inline(_Router.__torch_function__)


def _in_block(function: Callable[..., Any]) -> Callable[..., Any]:
    def routed(*args: Any, **kwargs: Any) -> Any:
        with route_sdpa():
            if not torch.compiler.is_dynamo_compiling():
                _scope.innermost().is_users = False
            return function(*args, **kwargs)

    return routed


def _routers() -> list[_Router]:
    modes = [
        torch._C._get_function_stack_at(i) for i in range(torch._C._len_torch_function_stack())
    ]
    return [mode for mode in modes if isinstance(mode, _Router)]


def _is_routed() -> bool:
    return any(router.is_on() for router in _routers())


_PATCHES = Patches()
_FOLLOWER = _checkpoints.Follower(_PATCHES, _in_block, _is_routed)
_REWINDS = _rewinds.Rewinds(_PATCHES, _Router)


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
    result = _sdpa.attempt(*arguments, scale, enable_gqa)
    if not isinstance(result, Refusal):
        return result
    if _recomputes_under_a_transform() and dropout_p:
        raise RuntimeError(
            "attention with dropout is recomputed under a torch.func transform, where tileattn "
            "cannot repeat its dropout mask; recompute with torch.autograd.grad"
        )
    # PyTorch goes first, so that bad input raises its error and warns of nothing.
    from_torch_2_5: dict[str, Any] = {} if enable_gqa is False else {"enable_gqa": enable_gqa}
    out = _TORCH_SDPA(*arguments, scale=scale, **from_torch_2_5)
    _warn_once(result.cause)
    return out


def _recomputes_under_a_transform() -> bool:
    """The forward of an autograd.Function sees no transform, so it may have run on tileattn."""
    return (
        torch._C._are_functorch_transforms_active()
        and not torch.compiler.is_dynamo_compiling()
        and _scope.is_in_backward()
    )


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

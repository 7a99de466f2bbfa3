"""Brings a block's attention calls to `_routing`, and no others. The first block imports this.

An eager call is caught in the dispatcher, whatever name it was made by. The patches catch what
does not get there, or not in time: a causal bias, the fused paths of nn.Transformer*, and tracers.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.variables import TorchInGraphFunctionVariable, UserFunctionVariable
from torch._guards import CompileContext, TracingContext
from torch.nn.attention.bias import CausalBias

from tileattn._functions.dynamo import compile_only_inline
from tileattn.torch import _checkpoints, _patches, _rewinds, _routing, _scope
from tileattn.torch._marks import never_compile, run_while_tracing
from tileattn.torch._patches import Callback

_MULTI_HEAD_FORWARD = torch.nn.MultiheadAttention.forward.__code__


@never_compile
def _kernel(query: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if _scope.THREAD.scopes[-1].has_ended:
        _scope.leave_ended_scopes()
        return _routing.TORCH_SDPA(query, *args, **kwargs)
    # The compiler's caches take Dynamo's graph for the whole truth, so later stages route nothing.
    if type(query) is not Tensor and TracingContext.try_get():
        return _routing.by_pytorch(query, *args, **kwargs)
    return _routing.attention(query, *args, **kwargs)


def _register_kernel() -> list[Any]:
    library: Any = torch.library.Library
    others, aten = library("_", "IMPL"), library("aten", "IMPL")
    others.m.fallback_fallthrough(_scope.KEY_NAME)  # torch 2.4 lacks `others.fallback`
    aten.impl("scaled_dot_product_attention", _kernel, _scope.KEY_NAME)
    return [others, aten]


def _without_our_key(compute_keys: Callback, *args: Any) -> Any:
    """Operators that are dispatched in Python, such as torch.cond, know no fallback."""
    return compute_keys(*args).remove(_scope.KEY)


def _with_causal_bias(dispatch: Callback) -> Any:
    """PyTorch calls its flash kernel for one directly, or writes the mask out."""

    def routed_dispatch(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or not _scope.is_routed():
            return dispatch(*args, **kwargs)
        return _attend_with_causal_bias(*args, **kwargs)

    compile_only_inline(routed_dispatch)
    return staticmethod(routed_dispatch)


@never_compile
def _attend_with_causal_bias(*args: Any, **kwargs: Any) -> Tensor:
    return _routing.attention(*args, **kwargs)


class _FusedPathSwitch:
    """The flag of torch.backends.mha, but off on a routed thread: those paths call no SDPA."""

    def __init__(self, is_on: object) -> None:
        self.is_on = is_on

    def __bool__(self) -> bool:
        if not _is_routed():
            return bool(self.is_on)
        if not torch.compiler.is_dynamo_compiling():
            # This is all that we see of a call that computes its weights without SDPA.
            caller = sys._getframe(1)
            if caller.f_code is _MULTI_HEAD_FORWARD and caller.f_locals["need_weights"]:
                _routing.warn_once(_routing.NEEDS_WEIGHTS)
        return False


compile_only_inline(_FusedPathSwitch.__bool__)  # no tensor would guard a frame of its own


@run_while_tracing
def _is_routed() -> bool:
    return bool(_scope.is_routed())


def _trace_in_dynamo(trace: Callback, function: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
    """Puts tileattn's operator in the graph, from which the caches on disk make their keys."""
    is_sdpa = function.value is _routing.TORCH_SDPA
    if not (_scope.is_routed() and (is_sdpa or function.value is _routing.TORCH_MULTI_HEAD)):
        return trace(function, tracer, args, kwargs)
    ours: Any = _routing.attention if is_sdpa else _routing.multi_head_attention
    with _scope.Scope(routes=False):  # ours may call PyTorch's
        return UserFunctionVariable(ours).call_function(tracer, args, kwargs)


def _trace_in_export(trace: Callback, *args: Any, **kwargs: Any) -> Any:
    is_export = TracingContext.try_get() and not CompileContext.try_get()
    if not (is_export and _scope.is_routed()):
        return trace(*args, **kwargs)
    with _routing.Router():
        return trace(*args, **kwargs)


_LIBRARIES = _register_kernel()  # which unregister when they are collected
_patches.wrap(torch._ops, "_compute_keyset", _without_our_key)
_patches.replace(CausalBias, "_dispatch", _with_causal_bias)
_patches.replace(torch.backends.mha, "_is_fastpath_enabled", _FusedPathSwitch)
_patches.wrap(TorchInGraphFunctionVariable, "call_function", _trace_in_dynamo)
_patches.wrap(torch.fx.Tracer, "trace", _trace_in_export)
_scope.add_patches()
_checkpoints.add_patches()
_rewinds.add_patches()

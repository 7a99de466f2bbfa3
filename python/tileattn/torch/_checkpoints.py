"""Blocks, and what makes autograd's callbacks for a block's work run inside a block too.

Checkpointing restores the generators for a recomputation, but knows nothing of blocks. With other
kernels than the forward's, the saved tensors would not match, and dropout would draw another mask.
Most recomputations start in the backward of an autograd.Function or in the hook that unpacks a
saved tensor. Those are caught here, whatever they do with the generators. `_rewinds` catches all
others that must repeat a mask.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch.autograd.function import _SingleLevelFunction
from torch.autograd.graph import saved_tensors_hooks

from tileattn.torch import _patches, _scope
from tileattn.torch._marks import never_compile
from tileattn.torch._patches import Callback

# Our functions and the compiler's run none of the user's code in their backward.
_NEVER_RECOMPUTING = ("tileattn.", "torch._functorch.")
# By the id of its base. It is weak, because a function that is defined in a call may hold tensors.
_ROUTED: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
# From torch 2.8 on.
innermost_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


class Block(_scope.Scope):
    """A scope that routes. A checkpoint around it recomputes outside, whoever unpacks a tensor."""

    _hooks: saved_tensors_hooks | None = None

    @never_compile
    def __enter__(self) -> None:
        if not _scope.is_routed() and (outer := innermost_hooks(False)) is not None:
            pack, unpack = outer
            self._hooks = saved_tensors_hooks(pack, functools.partial(_outside_blocks, unpack))
            self._hooks.__enter__()
        super().__enter__()

    @never_compile
    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        if self._hooks is not None:
            self._hooks.__exit__(*error)


@never_compile
def _in_a_block(function: Callback, *args: Any) -> Any:
    with Block(routes=True):
        return function(*args)


@never_compile
def _outside_blocks(function: Callback, *args: Any, **kwargs: Any) -> Any:
    with _scope.Scope(routes=False):
        return function(*args, **kwargs)


class _Apply:
    """What `Function.apply` finds as `super().apply`.

    A patch of the nodes' `__init__` would be plainer, but Python takes long to pass a special
    method on to hundreds of subclasses.
    """

    @never_compile
    def __get__(self, _: object, function: Any) -> Any:
        if _scope.is_routed() and not function.__module__.startswith(_NEVER_RECOMPUTING):
            function = _ROUTED.get(id(function)) or _with_routed_backward(function)
        return vars(torch._C._FunctionBase)["apply"].__get__(None, function)


def _with_routed_backward(plain: Any) -> Any:
    name = "backward" if plain.vjp is torch.autograd.Function.vjp else "vjp"
    backward = staticmethod(lambda *args: _in_a_block(getattr(plain, name), *args))
    routed: Any = type(plain.__name__, (plain,), {name: backward})
    node = plain._backward_cls
    # For a checkpoint around the block, where torch does not show its hooks.
    saved_tensors = property(functools.partial(_outside_blocks, node.saved_tensors.__get__))
    members = {"_forward_cls": routed, "saved_tensors": saved_tensors}
    routed._backward_cls = type(node.__name__, (node,), members)
    _ROUTED[id(plain)] = routed
    return routed


def _push_hooks(push: Callback, hooks: saved_tensors_hooks) -> None:
    if _scope.is_routed():
        unpack = functools.partial(_in_a_block, hooks.unpack_hook)
        hooks = saved_tensors_hooks(hooks.pack_hook, unpack)
    push(hooks)


def add_patches() -> None:
    _patches.replace(_SingleLevelFunction, "apply", lambda _: _Apply())
    _patches.wrap(saved_tensors_hooks, "__enter__", _push_hooks)
    # A backward pass inherits its caller's dispatch keys, but may recompute what ran outside.
    _patches.wrap(torch.autograd, "_engine_run_backward", _outside_blocks)

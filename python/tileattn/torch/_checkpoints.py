"""Blocks, and what makes autograd's callbacks for a block's work run inside a block too.

Checkpointing restores the generators for a recomputation, but knows nothing of blocks. With other
kernels than the forward's, the saved tensors would not match, and dropout would draw another mask.
Most recomputations start in the backward of an autograd.Function or in the hook that unpacks a
saved tensor. Those are caught here, whatever they do with the generators. `_rewinds` catches all
others that must repeat a mask.
"""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from tileattn.torch import _patches, _scope
from tileattn.torch._marks import never_compile
from tileattn.torch._patches import Callback

# Our functions and the compiler's run none of the user's code in their backward.
_NEVER_RECOMPUTING = ("tileattn.", "torch._functorch.")
# From torch 2.8 on.
_innermost_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


class Block(_scope.Scope):
    """A checkpoint around the block recomputes outside, whoever unpacks its tensors."""

    _hooks: saved_tensors_hooks | None = None

    @never_compile
    def __enter__(self) -> None:
        if not _scope.is_routed() and (outer := _innermost_hooks(False)) is not None:
            self._hooks = saved_tensors_hooks(
                outer[0], functools.partial(_outside_blocks, outer[1])
            )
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


@never_compile
def _initialise_node(node: Any) -> None:
    if _scope.is_routed() and not node._forward_cls.__module__.startswith(_NEVER_RECOMPUTING):
        node.__class__ = _routed_node_class(type(node))


@functools.lru_cache(maxsize=256)
def _routed_node_class(plain: Any) -> type:
    function = plain._forward_cls
    name = "backward" if function.vjp is torch.autograd.Function.vjp else "vjp"
    backward = staticmethod(lambda *args: _in_a_block(getattr(function, name), *args))
    members = {
        "_forward_cls": type(function.__name__, (function,), {name: backward}),
        # For a checkpoint around the block, where torch does not show its hooks.
        "saved_tensors": property(functools.partial(_outside_blocks, plain.saved_tensors.__get__)),
    }
    return type(plain.__name__, (plain,), members)


def _push_hooks(push: Callback, hooks: saved_tensors_hooks) -> None:
    if _scope.is_routed():
        unpack = functools.partial(_in_a_block, hooks.unpack_hook)
        hooks = saved_tensors_hooks(hooks.pack_hook, unpack)
    push(hooks)


def _run_backward(run: Callback) -> Callback:
    """A backward pass inherits its caller's dispatch keys, but may recompute what ran outside."""
    return functools.partial(_outside_blocks, run)


def add_patches() -> None:
    _patches.replace(BackwardCFunction, "__init__", lambda _: _initialise_node)
    _patches.wrap(saved_tensors_hooks, "__enter__", _push_hooks)
    _patches.replace(torch.autograd, "_engine_run_backward", _run_backward)

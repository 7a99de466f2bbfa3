"""Makes what autograd calls back for a block's work run inside a block too.

Checkpointing restores the generators for a recomputation, but knows nothing of blocks. With other
kernels than the forward's, the saved tensors would not match, and dropout would draw another mask.
Most recomputations start in the backward of an autograd.Function, in the hook that unpacks a saved
tensor, or in a tensor's hook. The first two are caught here and the third by the router, whatever
they do with the generators. `rewinds` catches all others that must repeat a mask.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import saved_tensors_hooks

from tileattn.torch import _scope
from tileattn.torch._patches import Callback, Patches

# Our functions and the compiler's run none of the user's code in their backward.
_NEVER_RECOMPUTING = ("tileattn.", "torch._functorch.")

_outside_blocks = _scope.set_open(False)
# From torch 2.8 on.
_innermost_hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", lambda _: None)


class Follower:
    """`in_block` makes a callback run in a block. `is_routed` tells if its caller is in one."""

    def __init__(
        self,
        patches: Patches,
        in_block: Callable[[Callback], Callback],
        is_routed: Callable[[], bool],
    ) -> None:
        self._patches, self._in_block, self._is_routed = patches, in_block, is_routed
        patches.add(BackwardCFunction, "__init__", self._initialise_node)
        patches.add(saved_tensors_hooks, "__enter__", self._push_hooks)

    @contextlib.contextmanager
    def following(self) -> Iterator[None]:
        """Blocks on all threads share the patches, which do nothing outside a block."""
        if self._patches.acquire() == 1 and _scope.is_in_backward():
            self._keep_until_the_backward_ends()
        try:
            with self._outer_hooks_unrouted():
                yield
        finally:
            self._patches.release()

    def _outer_hooks_unrouted(self) -> contextlib.AbstractContextManager[None]:
        """A checkpoint around the block recomputes outside, whoever unpacks its tensors."""
        if (outer := _innermost_hooks(False)) is None:
            return contextlib.nullcontext()
        return saved_tensors_hooks(outer[0], _outside_blocks(outer[1]))

    def _keep_until_the_backward_ends(self) -> None:
        """Patching anew for each saved tensor would be slow."""

        def token() -> None:
            """The pass drops its final callbacks even if it fails before it calls them."""

        if torch.compiler.is_dynamo_compiling():  # compiled autograd takes no final callback
            return
        self._patches.keep_as_long_as(token)
        torch.autograd.Variable._execution_engine.queue_callback(token)

    def _initialise_node(self, initialise: Callback, node: Any) -> None:
        initialise(node)
        if self._is_routed() and not node._forward_cls.__module__.startswith(_NEVER_RECOMPUTING):
            node.__class__ = self._routed_class(type(node))

    def _routed_class(self, plain: Any) -> Any:
        if "_tileattn_routed" not in vars(plain):
            members = {
                "_forward_cls": self._routed_function(plain._forward_cls),
                # For a checkpoint around the block, where torch does not show its hooks.
                "saved_tensors": property(_outside_blocks(plain.saved_tensors.__get__)),
            }
            plain._tileattn_routed = type(plain.__name__, (plain,), members)
        return plain._tileattn_routed

    def _routed_function(self, plain: Any) -> type:
        name = "backward" if plain.vjp is torch.autograd.Function.vjp else "vjp"
        backward = self._in_block(lambda *args: getattr(plain, name)(*args))
        return type(plain.__name__, (plain,), {name: staticmethod(backward)})

    def _push_hooks(self, push: Callback, hooks: saved_tensors_hooks) -> None:
        if self._is_routed():
            hooks = saved_tensors_hooks(hooks.pack_hook, self._in_block(hooks.unpack_hook))
        push(hooks)

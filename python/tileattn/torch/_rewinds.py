"""Makes a block part of a generator's state, so that restoring the state restores the block.

To repeat a dropout mask, a recomputation rewinds a generator to a state that was taken beside the
forward. That tells whether the forward was routed, whichever hook or thread recomputes it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._guards import TracingContext

from tileattn.torch import _patches, _scope
from tileattn.torch._marks import never_compile
from tileattn.torch._patches import Callback


class _Origin(NamedTuple):
    is_routed: bool
    thread: threading.Thread


class RngState(Tensor):
    """A state that passes its origin on to its copies. It is saved as a plain tensor."""

    __torch_function__: Any = torch._C._disabled_torch_function_impl
    origin: _Origin

    @never_compile
    def clone(self, **options: Any) -> Any:
        return _with_origin(self.detach().clone(**options), self.origin)

    def __deepcopy__(self, memo: object) -> Any:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain: object = self.detach()
        return plain.__reduce_ex__(protocol)


class _LastTaken(threading.local):
    state: Callable[[], Tensor | None] = staticmethod(lambda: None)


_LAST_TAKEN = _LastTaken()


def _with_origin(state: Any, origin: _Origin) -> Any:
    state.__class__, state.origin = RngState, origin
    _patches.keep_as_long_as(state)
    return state


def _take(take: Callback, *args: Any, **kwargs: Any) -> Tensor:
    state: Tensor = take(*args, **kwargs)
    _LAST_TAKEN.state = weakref.ref(state)
    # While no block is open, the state may be meant for the next one.
    has_origin = _scope.is_routed() or _scope.OPEN_BLOCKS
    if has_origin and type(state) is Tensor and not TracingContext.try_get():
        _with_origin(state, _Origin(_scope.is_routed(), threading.current_thread()))
    return state


def _restore(restore: Callback, new_state: Tensor, *args: Any, **kwargs: Any) -> None:
    restore(new_state, *args, **kwargs)
    scope = _scope.THREAD.scopes[-1]
    # Megatron's pipeline calls the engine itself, and so starts a backward pass inside a scope.
    routes = scope.routes and scope.entered_in == _scope.running_backward()
    if (routes and scope.is_users) or TracingContext.try_get():
        return
    origin = getattr(new_state, "origin", None)
    is_rewound = _scope.is_routed() != routes
    rewinds = (
        origin is not None
        and origin.is_routed != routes
        and (is_rewound or _is_a_recomputation(origin))
    )
    _scope.set_routed(routes != rewinds)
    scope.rewound_to = new_state if rewinds else None  # which keeps the patches in place
    if rewinds and _scope.is_in_backward():
        # If the generator is not put back, autograd resets the keys after this node.
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: setattr(scope, "rewound_to", None))


def _is_a_recomputation(origin: _Origin) -> bool:
    """Not if a thread goes back to a state of its own for good, as when training resumes."""
    if _scope.is_in_backward() or origin.thread is not threading.current_thread():
        return True
    way_back = _LAST_TAKEN.state()
    return way_back is not None and getattr(way_back, "origin", None) != origin


def add_patches() -> None:
    for module in (torch, torch.random, torch.cuda, torch.cuda.random):
        _patches.wrap(module, "get_rng_state", _take)
        _patches.wrap(module, "set_rng_state", _restore)

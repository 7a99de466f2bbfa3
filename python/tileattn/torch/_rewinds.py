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
from torch._guards import CompileContext, TracingContext
from torch.overrides import TorchFunctionMode

from tileattn.torch import _scope
from tileattn.torch._marks import never_compile
from tileattn.torch._patches import Callback, Patches

_modes: Callable[[], list[Any]] = torch.overrides._get_current_function_mode_stack


class _Origin(NamedTuple):
    is_routed: bool
    thread: threading.Thread


class _LastTaken(threading.local):
    state: Callable[[], Tensor | None] = staticmethod(lambda: None)


class Rewinds:
    """`router` is the class of the mode that a block needs."""

    def __init__(self, patches: Patches, router: type[TorchFunctionMode]) -> None:
        self._patches, self._router = patches, router
        self.origins: dict[int, _Origin] = {}  # by the state's id
        self._last_taken = _LastTaken()
        for module in (torch, torch.random, torch.cuda, torch.cuda.random):
            patches.add(module, "get_rng_state", self._take)
            patches.add(module, "set_rng_state", self._restore)

    @never_compile
    def clone(self, state: Tensor, **options: Any) -> Tensor:
        return self._remember(state.clone(**options), self.origins[id(state)])

    def _take(self, take: Callback, *args: Any, **kwargs: Any) -> Tensor:
        state: Tensor = take(*args, **kwargs)
        self._last_taken.state = weakref.ref(state)
        if _scope.is_open or _scope.is_any_open():  # else it may be meant for the next block
            self._remember(state, _Origin(_scope.is_open, threading.current_thread()))
        return state

    def _remember(self, state: Tensor, origin: _Origin) -> Tensor:
        self.origins[id(state)] = origin
        weakref.finalize(state, self.origins.pop, id(state), None)
        self._patches.keep_as_long_as(state)
        return state

    def _restore(self, restore: Callback, new_state: Tensor, *args: Any, **kwargs: Any) -> None:
        restore(new_state, *args, **kwargs)
        here, backward = _scope.innermost(), _scope.running_backward()
        origin = self.origins.get(id(new_state))
        if (here.is_users and here.opened_in == backward) or _is_the_compilers(origin):
            return
        if was_rewound := backward in here.rewinds:
            _, router = here.rewinds.pop(backward)
            _set_modes([mode for mode in _modes() if mode is not router])
        if origin is None or origin.is_routed == _scope.is_open:
            return
        if was_rewound or self._is_a_recomputation(origin):
            # The state keeps the patches in place.
            here.rewinds[backward] = new_state, self._add_router()
            if _scope.is_in_backward():  # in case the generator is not put back
                engine = torch.autograd.Variable._execution_engine
                engine.queue_callback(lambda: here.rewinds.pop(backward, None))

    def _add_router(self) -> TorchFunctionMode | None:
        """Beneath the modes that may end before it, but the default device's must be lowest."""
        modes = _modes()
        if any(isinstance(mode, self._router) for mode in modes):
            return None
        default_device = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
        modes.insert(modes.count(default_device), router := self._router())
        _set_modes(modes)
        return router

    def _is_a_recomputation(self, origin: _Origin) -> bool:
        """Not if a thread goes back to a state of its own for good, as when training resumes."""
        if _scope.is_in_backward() or origin.thread is not threading.current_thread():
            return True
        way_back = self._last_taken.state()
        return way_back is not None and self.origins.get(id(way_back)) != origin


def _is_the_compilers(origin: _Origin | None) -> bool:
    """It saves and restores states while it has put the modes aside.

    Compiled autograd also runs hooks in a compile context, but their states are from elsewhere.
    """
    is_from_here = origin is not None and origin.is_routed == _scope.is_open
    return bool(TracingContext.try_get() or (is_from_here and CompileContext.try_get()))


def _set_modes(modes: list[TorchFunctionMode]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)

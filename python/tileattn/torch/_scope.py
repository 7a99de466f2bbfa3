"""Whether this thread's calls are routed, which is whether its dispatch keys include `KEY`.

No tensor has that key, and the operators without a kernel for it skip it at no cost. Dynamo's
guards on tensors compare the thread's keys too, so routed calls get graphs of their own.
"""

from __future__ import annotations

import dataclasses
import functools
import threading

import torch
from torch import Tensor

from tileattn.torch import _patches
from tileattn.torch._marks import never_compile
from tileattn.torch._patches import Callback

# It is ahead of autograd, autocast and torch.func, and only PyTorch's own C++ tests use it.
KEY_NAME = "TESTING_ONLY_GenericMode"
KEY = torch._C._dispatch_key_parse(KEY_NAME)
_NO_BACKWARD = -1

running_backward = torch._C._current_graph_task_id
is_routed = functools.partial(torch._C._dispatch_tls_is_dispatch_key_included, KEY)
set_routed = functools.partial(torch._C._dispatch_tls_set_dispatch_key_included, KEY)


@dataclasses.dataclass(eq=False)
class Scope:
    """A context in which calls are routed or are not, unless a rewind says otherwise."""

    routes: bool
    is_users: bool = False  # and not one that was entered for a callback
    rewound_to: Tensor | None = None
    entered_in: int = _NO_BACKWARD
    has_ended: bool = False  # on another thread, which cannot change this one's keys

    @never_compile
    def __enter__(self) -> None:
        if _patches.acquire() and is_in_backward():
            _keep_patches_until_the_backward_ends()
        self._was_routed, self.entered_in = is_routed(), running_backward()
        THREAD.scopes.append(self)
        set_routed(self.routes)
        if self.routes:
            OPEN_BLOCKS.add(self)

    @never_compile
    def __exit__(self, *_: object) -> None:
        """Generators and coroutines leave their blocks in any order, and on any thread."""
        OPEN_BLOCKS.discard(self)
        scopes = THREAD.scopes
        if self not in scopes:
            self.has_ended = True
            return
        if self is scopes[-1]:
            set_routed(self._was_routed)
        else:
            scopes[scopes.index(self) + 1]._was_routed = self._was_routed
        scopes.remove(self)
        _patches.release()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.scopes = [Scope(routes=False)]  # the innermost is the last


THREAD = _Thread()
OPEN_BLOCKS: set[Scope] = set()  # on all threads


def is_in_backward() -> bool:
    return bool(running_backward() != _NO_BACKWARD)


def leave_ended_scopes() -> None:
    while THREAD.scopes[-1].has_ended:
        Scope.__exit__(THREAD.scopes[-1])


def add_patches() -> None:
    """Leaving inference mode restores all dispatch keys, but a generator's block may outlast it."""
    _patches.wrap(torch._C._InferenceMode, "__enter__", _enter_inference_mode)
    _patches.wrap(torch._C._InferenceMode, "__exit__", _leave_inference_mode)


def _enter_inference_mode(enter: Callback, mode: object) -> None:
    if is_routed():  # the block may end first
        _patches.keep_as_long_as(mode)
    enter(mode)


def _leave_inference_mode(leave: Callback, *args: object) -> None:
    was_routed = is_routed()
    leave(*args)
    set_routed(was_routed)


def _keep_patches_until_the_backward_ends() -> None:
    """Patching anew for each saved tensor would be slow."""

    def token() -> None:
        """The pass drops its final callbacks even if it fails before it calls them."""

    _patches.keep_as_long_as(token)
    torch.autograd.Variable._execution_engine.queue_callback(token)

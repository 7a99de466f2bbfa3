"""Whether this thread is inside a block of `route_sdpa`: the attribute `is_open`.

A backward pass inherits its caller's torch function modes, but must not inherit a block: it may
recompute what ran outside. So a block counts only in the backward pass, if any, that entered it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from typing import Any

import torch

_NO_BACKWARD = -1
running_backward = torch._C._current_graph_task_id


@dataclasses.dataclass(eq=False)
class Scope:
    opened_in: int | None = None
    is_users: bool = False  # and not one that was entered for a callback
    # By backward pass. Each says the opposite of the scope until the generator is put back.
    rewinds: dict[int, Any] = dataclasses.field(default_factory=dict)


class _State(threading.local):
    def __init__(self) -> None:
        self.scope = Scope()


_STATE = _State()
_OPEN: set[Scope] = set()  # on all threads


def innermost() -> Scope:
    return _STATE.scope


@contextlib.contextmanager
def set_open(is_open: bool) -> Iterator[None]:
    inner = Scope(running_backward(), is_users=True) if is_open else Scope()
    outer, _STATE.scope = _STATE.scope, inner
    if is_open:
        _OPEN.add(inner)
    try:
        yield
    finally:
        _OPEN.discard(inner)
        _STATE.scope = outer


def is_any_open() -> bool:
    return bool(_OPEN)


def is_in_backward() -> bool:
    return bool(running_backward() != _NO_BACKWARD)


def __getattr__(name: str) -> bool:
    # An attribute, because torch.compile reads those again before it reuses a graph.
    if name != "is_open":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    scope, backward = _STATE.scope, running_backward()
    return bool(scope.opened_in == backward) != (backward in scope.rewinds)

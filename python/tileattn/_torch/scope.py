"""Whether this thread is inside a block of `route_sdpa`: the attribute `is_open`.

A backward pass inherits its caller's torch function modes, but must not inherit a block: it may
recompute what ran outside. So a block counts only in the backward pass, if any, that entered it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

import torch

_NO_BACKWARD = -1
_running_backward = torch._C._current_graph_task_id


class _State(threading.local):
    entered_in: int | None = None


_STATE = _State()


@contextlib.contextmanager
def set_open(is_open: bool) -> Iterator[None]:
    outer, _STATE.entered_in = _STATE.entered_in, _running_backward() if is_open else None
    try:
        yield
    finally:
        _STATE.entered_in = outer


def is_in_backward() -> bool:
    return bool(_running_backward() != _NO_BACKWARD)


def __getattr__(name: str) -> bool:
    # An attribute, because torch.compile reads those again before it reuses a graph.
    if name != "is_open":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return bool(_STATE.entered_in == _running_backward())

"""A hook on what torch.utils.checkpoint recomputes.

It restores autocast and the generators for a recomputation, but no torch function mode. With other
kernels than the forward's, the saved tensors would not match, and dropout would draw another mask.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_LOCK = threading.Lock()
_INSTALLED: set[Wrap] = set()


def wrap_recomputations(wrap: Wrap) -> None:
    """From now on, each checkpoint's forward calls `wrap` on the function that it will rerun."""
    with _LOCK:
        if wrap not in _INSTALLED:
            _INSTALLED.add(wrap)
            _hook_reentrant(torch.utils.checkpoint.CheckpointFunction, wrap)
            _hook_non_reentrant(torch.utils.checkpoint._CheckpointFrame, wrap)


def _hook_reentrant(function_class: Any, wrap: Wrap) -> None:
    original = function_class.forward

    @functools.wraps(original)
    def forward(ctx: Any, run_function: Callable[..., Any], *args: Any) -> Any:
        return original(ctx, wrap(run_function), *args)

    function_class.forward = staticmethod(forward)


def _hook_non_reentrant(frame_class: Any, wrap: Wrap) -> None:
    original = frame_class.__init__

    @functools.wraps(original)
    def initialise(frame: Any, recompute_fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        original(frame, wrap(recompute_fn), *args, **kwargs)

    frame_class.__init__ = initialise

"""Replacements for attributes of torch, which are in place only while something needs them.

All threads share them, so each must change nothing for a thread that is outside a block.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tileattn.torch._marks import never_compile

Callback = Callable[..., Any]

_INHERITED = object()
_LOCK = threading.RLock()
_PATCHES: list[tuple[object, str, Callback]] = []
_applied: list[tuple[object, str, object, object]] = []
_users = 0


def replace(owner: object, name: str, make: Callback) -> None:
    """`make` gets the original and returns what stands in for it."""
    _PATCHES.append((owner, name, functools.lru_cache(make)))  # for the host time of `acquire`


def wrap(owner: object, name: str, wrapper: Callback) -> None:
    """`wrapper` gets the original function before that function's arguments."""

    def make(original: Callback) -> Callback:
        return never_compile(lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    replace(owner, name, make)


def acquire() -> bool:
    """Returns whether it had to put the patches in place."""
    global _users
    with _LOCK:
        _users += 1
        if _users > 1:
            return False
        for owner, name, make in _PATCHES:
            patch = make(getattr(owner, name))
            _applied.append((owner, name, vars(owner).get(name, _INHERITED), patch))
            setattr(owner, name, patch)
        return True


@never_compile
def release() -> None:
    global _users
    with _LOCK:
        _users -= 1
        while _users == 0 and _applied:
            owner, name, original, patch = _applied.pop()
            if vars(owner).get(name) is not patch:  # others set some of them too
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def keep_as_long_as(holder: object) -> None:
    acquire()
    weakref.finalize(holder, release)

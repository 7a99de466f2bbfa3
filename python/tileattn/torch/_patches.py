"""Replacements for attributes of torch, which are in place only while something needs them.

All threads share them, so each must change nothing for a thread that is outside a block.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from tileattn.torch._marks import never_compile

Callback = Callable[..., Any]


class _Patch:
    """It keeps its stand-in between blocks, for the host time of entering one."""

    def __init__(self, owner: object, name: str, make: Callback) -> None:
        self.owner, self.name, self.make, self.members = owner, name, make, vars(owner)
        self.original = self.members.get(name)  # None if it is inherited
        self.stand_in = make(getattr(owner, name))


_LOCK = threading.RLock()
_PATCHES: list[_Patch] = []
_users = 0


def replace(owner: object, name: str, make: Callback) -> None:
    """`make` gets the original and returns what stands in for it."""
    _PATCHES.append(_Patch(owner, name, make))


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
        for index, patch in enumerate(_PATCHES):
            found = patch.members.get(patch.name)
            # Others set some of them too, and may have put back a stand-in that they had saved.
            if found is not patch.original and found is not patch.stand_in:
                patch = _PATCHES[index] = _Patch(patch.owner, patch.name, patch.make)
            setattr(patch.owner, patch.name, patch.stand_in)
        return True


@never_compile
def release() -> None:
    global _users
    with _LOCK:
        _users -= 1
        if _users > 0:
            return
        for patch in _PATCHES:
            if patch.members.get(patch.name) is not patch.stand_in:
                continue
            if patch.original is None:
                delattr(patch.owner, patch.name)
            else:
                setattr(patch.owner, patch.name, patch.original)


def keep_as_long_as(holder: object) -> None:
    acquire()
    weakref.finalize(holder, release)

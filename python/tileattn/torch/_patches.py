"""Replacements for attributes of torch, which are in place only while something needs them."""

from __future__ import annotations

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

from tileattn.torch._marks import never_compile

Callback = Callable[..., Any]


class Patches:
    """All threads share them. Each replacement gets the original before its own arguments."""

    def __init__(self) -> None:
        self._replacements: list[tuple[object, str, Callback]] = []
        self._lock, self._users = threading.RLock(), 0
        self._applied = contextlib.ExitStack()

    def add(self, owner: object, name: str, replacement: Callback) -> None:
        self._replacements.append((owner, name, replacement))

    @never_compile
    def acquire(self) -> int:
        with self._lock:
            self._users += 1
            if self._users == 1:
                for patch in self._replacements:
                    self._apply(*patch)
            return self._users

    @never_compile
    def release(self) -> None:
        with self._lock:
            self._users -= 1
            if self._users == 0:
                self._applied.close()

    def keep_as_long_as(self, holder: object) -> None:
        self.acquire()
        weakref.finalize(holder, self.release)

    def _apply(self, owner: object, name: str, replacement: Callback) -> None:
        original, is_inherited = getattr(owner, name), name not in vars(owner)
        patched = _with_original(replacement, original)

        def undo() -> None:
            if getattr(owner, name) is not patched:  # the compiler patches some of them too
                return
            if is_inherited:
                delattr(owner, name)
            else:
                setattr(owner, name, original)

        setattr(owner, name, patched)
        self._applied.callback(undo)


@functools.lru_cache  # for the host time of entering a block
def _with_original(replacement: Callback, original: Callback) -> Callback:
    return never_compile(functools.partial(replacement, original))

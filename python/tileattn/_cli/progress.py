"""A progress bar for slow commands."""

from __future__ import annotations

import os
import sys
import time
from typing import TextIO

_BAR_WIDTH = 24
_ERASE_LINE = "\r\x1b[K"


class ProgressBar:
    """One line on stderr, redrawn by ``bar(stage, done, total)`` and erased on leaving.

    It writes nothing unless stderr is a terminal.
    """

    def __init__(self) -> None:
        self._terminal = sys.stderr if _can_redraw(sys.stderr) else None
        self._line = ""
        self._stage: str | None = None
        self._stage_start = 0.0

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *exception: object) -> None:
        self.erase()

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._stage, self._stage_start = stage, time.monotonic()
        minutes, seconds = divmod(int(time.monotonic() - self._stage_start), 60)
        filled = _BAR_WIDTH * min(done, total) // total if total > 0 else _BAR_WIDTH
        self._draw(f"{stage} [{'#' * filled:.<{_BAR_WIDTH}}] {done}/{total} {minutes}:{seconds:02}")

    def erase(self) -> None:
        """Makes room for other output. The next call draws the bar again."""
        self._draw("")

    def _draw(self, line: str) -> None:
        if self._terminal is None or line == self._line:
            return
        self._line = line
        # A line that wrapped could not be erased.
        columns = os.get_terminal_size(self._terminal.fileno()).columns or 80
        self._terminal.write(_ERASE_LINE + line[-(columns - 1) :])
        self._terminal.flush()


def _can_redraw(stream: TextIO | None) -> bool:
    try:
        return stream is not None and os.isatty(stream.fileno()) and os.getenv("TERM") != "dumb"
    except (AttributeError, OSError, ValueError):  # closed, or a stand-in that has no descriptor
        return False

"""The progress bar of slow calls. It is imported late, so that `import tileattn` loads no tqdm."""

from __future__ import annotations

import sys
import threading

from tqdm import tqdm


class ProgressBar(tqdm):  # type: ignore[misc]
    """It shows only if stderr is a terminal, and is erased on leaving."""

    # By default tqdm leaves a thread behind, and its lock fixes multiprocessing's start method.
    monitor_interval = 0
    _lock = threading.RLock()

    def __init__(self) -> None:
        super().__init__(leave=False, miniters=0, disable=None if sys.stderr else True)
        self._stage = ""

    def __call__(self, stage: str, done: int, total: int) -> None:
        if stage != self._stage:
            self._stage = stage
            self.set_description(stage, refresh=False)
            self.reset(total)
        self.update(done - self.n)

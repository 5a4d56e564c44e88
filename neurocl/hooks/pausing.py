"""The reasons to pause: a signal, a stop file, or the end of the time allowed."""

import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from neurocl.config.process import signalled
from neurocl.engine.hook import Figures, Hook, Progress, Request
from neurocl.engine.task import Batch

STOP_FILE = "STOP"
# Until a save has been timed, assume a slow network disk.
_ASSUMED_BYTES_PER_SECOND = 50e6


class Signals(Hook):
    def request(self, progress: Progress) -> Request:
        return Request.SIGNAL if signalled() else Request.NONE


class StopFile(Hook):
    def __init__(self, run: Path) -> None:
        self._path = run / STOP_FILE

    def request(self, progress: Progress) -> Request:
        return Request.STOP_FILE if self._path.exists() else Request.NONE

    def close(self, progress: Progress, outcome: Request | BaseException) -> None:
        self._path.unlink(missing_ok=True)


class TimeBudget(Hook):
    """Pauses when one more step, an evaluation, a save and the margin would no longer fit before the deadline."""

    def __init__(self, deadline: float, margin: float, state_bytes: int, now: Callable[[], float] = time.time) -> None:
        self._deadline, self._margin, self._now = deadline, margin, now
        self._assumed_save = state_bytes / _ASSUMED_BYTES_PER_SECOND
        self._recent_steps: deque[float] = deque(maxlen=20)
        self._is_first_step = True
        self.longest: dict[str, float] = {}

    def after_step(self, progress: Progress, figures: Figures, batch: Batch) -> None:
        # A job's first step may compile or tune kernels for minutes, and says nothing about the next.
        if not self._is_first_step:
            self._recent_steps.append(progress.seconds["step"])
        self._is_first_step = False

    def request(self, progress: Progress) -> Request:
        for action in {"evaluation", "save"} & set(progress.seconds):
            self.longest[action] = max(self.longest.get(action, 0), progress.seconds[action])
        step = max(self._recent_steps, default=progress.seconds.get("step", 0))
        needed = step + self.longest.get("evaluation", 0) + self.longest.get("save", self._assumed_save) + self._margin
        return Request.OUT_OF_TIME if self._now() + needed >= self._deadline else Request.NONE

    def state_dict(self) -> dict[str, Any]:
        return {"longest": self.longest}

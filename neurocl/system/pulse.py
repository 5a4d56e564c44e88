"""What this process is doing, and its signs of progress. The watchdog reads them from its own thread."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

# Few enough that a first compile is soon forgotten.
_REMEMBERED = 20


class Pulse:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.phase, self.phases, self.beats, self.is_reading = "loop", 0, 0, False
        self._seconds: dict[str, list[float]] = {}

    def beat(self) -> None:
        self.beats += 1

    def longest(self) -> float:
        """Of the last few times that this phase was passed; 0 if it never was."""
        return max(self._seconds.get(self.phase, [0]))

    def _enter(self, phase: str) -> None:
        self.phase, self.phases, self.beats = phase, self.phases + 1, self.beats + 1

    @contextmanager
    def during(self, phase: str) -> Iterator[None]:
        outer, began = self.phase, time.monotonic()
        self._enter(phase)
        yield
        self._seconds[phase] = [time.monotonic() - began, *self._seconds.get(phase, ())][:_REMEMBERED]
        self._enter(outer)

    @contextmanager
    def reading(self) -> Iterator[None]:
        self.is_reading = True
        yield
        self.is_reading = False
        self.beat()


PULSE = Pulse()

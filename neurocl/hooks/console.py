"""Progress for the person watching: a bar on a terminal, plain lines in a log file."""

import logging
import sys
import time

from rich.progress import BarColumn, MofNCompleteColumn, TextColumn, TimeRemainingColumn
from rich.progress import Progress as Bar

from neurocl.engine.hook import Figures, Hook, Progress, Request
from neurocl.engine.task import Batch
from neurocl.hooks.records import pause_reason
from neurocl.storage.checkpoint import Checkpoint

log = logging.getLogger(__name__)

_LINE_SECONDS = 20.0


def _words(figures: Figures) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in figures.items())


class Console(Hook):
    def __init__(self, batch_size: int) -> None:
        self._batch_size, self._last_line = batch_size, -_LINE_SECONDS
        columns = BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}")
        self._bar = Bar(*columns) if sys.stdout.isatty() else None
        self._checkpoint: Checkpoint | None = None

    def start(self, progress: Progress) -> None:
        if self._bar:
            self._row = self._bar.add_task("", total=progress.total_steps, completed=progress.step)
            self._bar.start()

    def after_step(self, progress: Progress, figures: Figures, batch: Batch) -> None:
        shown = {name: figures[name] for name in ("loss", "chance", "lr") if name in figures}
        text = _words(shown | {"views/s": round(self._batch_size / progress.seconds["step"], 1)})
        if self._bar:
            self._bar.update(self._row, completed=progress.step, description=text)
        elif time.monotonic() - self._last_line >= _LINE_SECONDS or progress.step == progress.total_steps:
            self._last_line = time.monotonic()
            log.info("step %d/%d  %s", progress.step, progress.total_steps, text)

    def after_evaluation(self, progress: Progress, figures: Figures) -> Request:
        if figures:
            log.info("step %d  %s", progress.step, _words(figures))
        return Request.NONE

    def after_save(self, progress: Progress, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint

    def close(self, progress: Progress, outcome: Request | BaseException) -> None:
        if self._bar:
            self._bar.stop()
        saved = f" Saved {self._checkpoint.path}." if self._checkpoint else ""
        if outcome is Request.FINISH:
            log.info("Finished at step %d.%s", progress.step, saved)
        elif isinstance(outcome, Request):
            where = f"step {progress.step} of {progress.total_steps}"
            log.info("Paused (%s) at %s.%s The same command resumes.", pause_reason(outcome), where, saved)

"""Say so when training is not learning. Applies to tasks that log `chance` or `spread` beside the loss."""

import logging
from collections import deque
from statistics import fmean

from neurocl.engine.hook import Figures, Hook, Progress
from neurocl.engine.task import Batch

log = logging.getLogger(__name__)

WINDOW = 20
NEAR_CHANCE = 0.8
COLLAPSED = 0.01


class Health(Hook):
    def __init__(self, warmup_steps: int) -> None:
        self._warmup_steps = warmup_steps
        self._recent: deque[Figures] = deque(maxlen=WINDOW)
        self._warned: set[str] = set()

    def _mean(self, name: str) -> float:
        return fmean(figures[name] for figures in self._recent)

    def after_step(self, progress: Progress, figures: Figures, batch: Batch) -> None:
        if not figures.get("skipped"):
            self._recent.append(figures)
        # Every run starts near chance, so judge only once it has had time to leave.
        patience = self._warmup_steps + min(max(progress.total_steps // 4, 2 * WINDOW), 1000)
        if len(self._recent) < WINDOW or progress.step < min(patience, progress.total_steps):
            return
        if "chance" in figures and self._mean("loss") > NEAR_CHANCE * self._mean("chance"):
            self._warn_once(
                "chance",
                f"The loss is still near chance at step {progress.step} ({self._mean('loss'):.2f} against "
                f"{self._mean('chance'):.2f}). Try milder augmentation, another optim.lr or more steps.",
            )
        if "spread" in figures and self._mean("spread") < COLLAPSED:
            self._warn_once(
                "spread",
                f"The embedding has collapsed: at step {progress.step} all views map to nearly one point "
                f"(spread {self._mean('spread'):.1e} of at most 1). Try a lower optim.lr or a longer warm-up.",
            )

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            log.warning("%s", message)

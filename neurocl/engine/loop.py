"""The training loop."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import deepcopy
from functools import reduce
from operator import or_

import torch
from torch import Tensor

from neurocl.distributed.gather import sum_with_grad
from neurocl.distributed.interruption import unless_interrupted
from neurocl.distributed.ranks import gather_lists, rank, world_size
from neurocl.engine.backend.averaged import follow, paired_tensors
from neurocl.engine.hook import Figures, Hook, Progress, Request
from neurocl.engine.rules import Accumulate, restored, running_statistics
from neurocl.engine.state import Saver
from neurocl.errors import NeuroclError
from neurocl.optim.schedules import learning_rate
from neurocl.system.pulse import PULSE
from neurocl.system.tf32 import tf32_layers

log = logging.getLogger(__name__)

_REQUESTS = list(Request)
_QUICK_SECONDS = 5


class Loop:
    def __init__(
        self,
        rule: Accumulate,
        progress: Progress,
        hooks: Sequence[Hook],
        saver: Saver,
        watch: AbstractContextManager[None],
    ) -> None:
        self.rule, self.task, self.backend = rule, rule.task, rule.backend
        self.progress, self.hooks, self.saver, self._watch = progress, hooks, saver, watch
        self._saved = progress.step, progress.evaluation_due
        # The progress of the checkpoint that is being written, and whether the first rank has said that it has ended.
        self._being_saved: Progress | None = None
        self._save_has_ended = False
        self._statistics = running_statistics(self.backend.model)
        self._averages = paired_tensors(self.backend.model, self.task.averaged)

    def run(self) -> Request:
        """Train until finished or paused, and return FINISH or the reasons for the pause."""
        progress = self.progress
        outcome: Request | BaseException
        try:
            with self._watch:
                for hook in self.hooks:
                    hook.start(progress)
                pause = self._pause_requested()
                if progress.evaluation_due and not pause:
                    pause = self._act(Request.EVALUATE | Request.SAVE)
                while not pause and not progress.finished:
                    with PULSE.during("step"):
                        requests = self.step()
                    pause = self._act(requests)
                self.finish_save()
            outcome = Request.FINISH if progress.finished else pause
            return outcome
        except BaseException as error:
            outcome = error
            raise
        finally:
            self.rule.feed.close()
            self.saver.close()
            for hook in self.hooks:
                hook.close(progress, outcome)

    def step(self) -> Request:
        """One update, and what the hooks of all ranks want next."""
        progress, settings = self.progress, self.task.settings
        done, self.rule.feed.seconds_waited = progress.step, 0.0
        rate = learning_rate(settings.optim, done, progress.total_steps, progress.steps_per_epoch, progress.plateaus)
        progress.step += 1
        with self._timed("step"):
            for _ in range(1 + settings.train.overflow_replays):
                figures, requests = self._try_update(done, rate)
                applied = math.isfinite(figures["grad_norm"])
                if applied or not math.isfinite(figures["loss"]) or not self.backend.scaler.lower():
                    break
        progress.seconds["data_wait"] = self.rule.feed.seconds_waited
        progress.skipped_in_a_row = 0 if applied else progress.skipped_in_a_row + 1
        figures = {**figures, "lr": rate, **({} if applied else {"skipped": True})}
        for hook in self.hooks:
            hook.after_step(progress, figures, self.rule.last_batch)
        if not applied:
            self._report_skip(done)
        return requests

    def _try_update(self, done: int, rate: float) -> tuple[Figures, Request]:
        statistics = [buffer.clone() for buffer in self._statistics]
        shares = self.rule.gradients(done)
        norm = self.backend.begin_update(rate) / world_size()
        figures, requests = self._agree({**shares, "grad_norm": norm}, self._requests())
        finite = math.isfinite(figures["grad_norm"])
        self.backend.end_update(apply=finite)
        if finite:
            follow(self._averages, self.task.momentum(done))
            self.task.after_update(self.backend.model, done)
        else:
            for buffer, before in zip(self._statistics, statistics, strict=True):
                buffer.copy_(before)
        return figures, requests

    def _requests(self) -> Request:
        return reduce(or_, (hook.request(self.progress) for hook in self.hooks), Request.NONE)

    def _agree(self, shares: Mapping[str, Tensor], requests: Request) -> tuple[Figures, Request]:
        """A step's one all-reduce and its one wait for the device: sums the shares, and merges the requests."""
        votes = torch.tensor([*(each in requests for each in _REQUESTS), self.saver.has_ended], dtype=torch.float32)
        parts = [share.float().reshape(1) for share in shares.values()]
        sums = sum_with_grad(torch.cat([*parts, votes.to(self.backend.device, non_blocking=True)])).tolist()
        self._save_has_ended = bool(sums.pop())
        wanted = (request for request, count in zip(_REQUESTS, sums[len(shares) :], strict=True) if count)
        return dict(zip(shares, sums, strict=False)), reduce(or_, wanted, Request.NONE)

    def _pause_requested(self) -> Request:
        return self._agree({}, self._requests())[1] & Request.PAUSE

    def _act(self, requests: Request) -> Request:
        """Evaluate and save as requested, and return the reasons to pause."""
        progress = self.progress
        if self._save_has_ended:
            self.finish_save()
        progress.evaluation_due = Request.EVALUATE in requests or progress.step >= progress.total_steps
        # After a signal there may be only seconds left: save now, and evaluate on resuming.
        if progress.evaluation_due and not requests & (Request.SIGNAL | Request.STOP_FILE):
            with PULSE.during("validation"):
                requests |= self._evaluate()
        progress.stopped_early = Request.FINISH in requests
        # Amid skipped steps the weights are suspect, and saving them would push good checkpoints out.
        routine = Request.SAVE in requests and (not progress.skipped_in_a_row or progress.best_step == progress.step)
        if routine or requests & Request.PAUSE or progress.finished:
            requests |= self.save(is_last=bool(requests & Request.PAUSE) or progress.finished)
        return requests & Request.PAUSE

    def save(self, is_last: bool = False) -> Request:
        """Returns the reasons to pause that have come up meanwhile."""
        progress = self.progress
        if not progress.step or self._saved == (progress.step, progress.evaluation_due):
            return Request.NONE
        self._saved = progress.step, progress.evaluation_due
        self.finish_save()
        background = self.task.settings.checkpoint.background and not is_last
        with PULSE.during("save"):
            for hook in self.hooks:
                hook.before_save(progress)
            self._being_saved = deepcopy(progress)
            self.saver.start(self._being_saved, self.hooks, background)
            if not background:
                self.finish_save()
            return self._pause_requested()

    def finish_save(self) -> None:
        """Wait for the checkpoint that is being written, if there is one."""
        then, self._being_saved, self._save_has_ended = self._being_saved, None, False
        if then is None:
            return
        with PULSE.during("save"):
            checkpoint, self.progress.seconds["save"] = self.saver.finish()
            for hook in self.hooks:
                if not hook.tidies_up:
                    hook.after_save(then, checkpoint)

    def _evaluate(self) -> Request:
        """If a pause breaks it off, the evaluation stays due."""
        progress, device, began = self.progress, self.backend.device, time.perf_counter()
        # A plug-in's own collectives would fall out of step, so it runs to its end, after a save.
        may_interrupt = world_size() == 1 or type(self.task).evaluate.__module__.startswith("neurocl.")
        is_long = (
            not may_interrupt and max(gather_lists([progress.seconds.get("evaluation", math.inf)])) > _QUICK_SECONDS
        )
        if is_long and not progress.skipped_in_a_row and (pause := self.save()) & (Request.SIGNAL | Request.STOP_FILE):
            return pause
        reasons = Request.NONE

        def is_wanted() -> bool:
            nonlocal reasons
            reasons = reduce(or_, (hook.interrupts(progress) for hook in self.hooks), reasons) & Request.PAUSE
            return may_interrupt and bool(reasons)

        with self.backend.whole_model() as model, torch.no_grad():
            with tf32_layers(model, device):
                figures = unless_interrupted(lambda: self.task.evaluate(model, device), is_wanted)
            pictures = self.task.pictures(model, device) if rank() == 0 and figures is not None else {}
        if figures is None:
            return self._agree({}, reasons)[1]
        progress.evaluation_due, progress.seconds["evaluation"] = False, time.perf_counter() - began
        for hook in self.hooks:
            hook.show(progress, pictures)
        answers = [hook.after_evaluation(progress, figures) for hook in self.hooks]
        return self._agree({}, reduce(or_, answers, self._requests() & Request.PAUSE))[1]

    def _report_skip(self, done: int) -> None:
        with restored(self._statistics):
            guilty, rows = map(gather_lists, self.rule.non_finite_rows(done))
        paths = list(dict.fromkeys(self.task.store.scans["path"].iloc[guilty or rows]))
        listed = ", ".join(paths[:8]) + (f" and {len(paths) - 8} more" if len(paths) > 8 else "")
        cause = f"the output is not finite for {listed}" if guilty else f"the gradient is not finite on {listed}"
        log.warning("Step %d is skipped on every rank: %s.", done + 1, cause)
        if (streak := self.progress.skipped_in_a_row) >= self.task.settings.train.max_skipped_steps:
            raise NeuroclError(
                f"{streak} steps in a row were not finite, so training stops; the checkpoints from before are kept. "
                "Check the scans named above, or start a new run with a lower optim.lr."
            )

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.progress.seconds[name] = time.perf_counter() - began

"""A run with everything that a resume could lose, and hooks that interrupt it."""

import os
import resource
from contextlib import contextmanager

from neurocl.distributed.ranks import rank
from neurocl.engine.hook import Hook
from tests.runs import small_run

# 37 subjects make an epoch of 7 or 8 steps, so 12 steps cross its end.
STATEFUL = {
    "train.steps": 12,
    "optim.name": "adamw",
    "optim.lr": 1e-3,
    "optim.weight_decay": 0.1,
    "optim.clip_norm": 1.0,
    "optim.schedule": "cosine",
    "optim.warmup_steps": 2,
    "eval.at_start": True,
    "eval.every_steps": 4,
    "task.validation_batches": 1,
}


def stateful_run(store, folder, *changes):
    return small_run(store, folder, STATEFUL, *changes)


def signal_self(*numbers):
    return lambda: [os.kill(os.getpid(), number) for number in numbers]


class After(Hook):
    """Calls `action` after a step, on every rank or on one."""

    def __init__(self, step, action, only_rank=None):
        self.step, self.action, self.only_rank = step, action, only_rank

    def after_step(self, progress, figures, batch):
        if progress.step == self.step and self.only_rank in (None, rank()):
            self.action()


class Saves(Hook):
    def __init__(self):
        self.names = []

    def after_save(self, progress, checkpoint):
        self.names.append(checkpoint.path.name)


@contextmanager
def quota():
    """Gives a function after which the kernel refuses to let a file grow past 64 kB."""
    soft, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (64_000, hard))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))

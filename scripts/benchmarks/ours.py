"""neurocl's side: the real loop with all of its hooks."""

import itertools
import logging
import tempfile
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import workloads as w

from neurocl.engine.loop import Loop
from neurocl.training.run import build_loop

_OPEN = ExitStack()
# Every scan trains here, and each loop would warn that none validates.
logging.getLogger("neurocl.tasks.contrastive.validation").setLevel(logging.ERROR)


def start_loop(work: w.Workload, folder: Path, precision: str, changes: Mapping[str, object] = {}) -> Loop:
    """Ready for `step`. Releases the loop that this process started before."""
    _OPEN.close()
    keys = work.keys(folder, Path(tempfile.mktemp()).name, precision)
    loop = build_loop(keys | dict(changes), _OPEN)
    for hook in loop.hooks:
        hook.start(loop.progress)
    return loop


def neurocl_step(work: w.Workload, folder: Path, precision: str) -> Callable[[], object]:
    return start_loop(work, folder, precision).step


def neurocl_augmentation(work: w.Workload, folder: Path) -> Callable[[], object]:
    """From the memory map to views on the device, the drawing of parameters included."""
    loop, steps = start_loop(work, folder, "fp32"), itertools.count()
    return lambda: list(loop.rule.feed.chunks(next(steps)))

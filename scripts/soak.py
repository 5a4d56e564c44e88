"""Kill a real run with SIGKILL again and again, and check that it ends as an uninterrupted one does.

    python scripts/soak.py [--kills 30] [--seed 0] [key=value ...]

The libraries are imported once, and each job is a fork of this process.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

# Before torch loads: a pool of threads does not survive a fork.
os.environ["OMP_NUM_THREADS"] = "1"

from neurocl.config.recipe import override
from neurocl.engine.hook import Hook, Progress
from neurocl.storage.checkpoint import list_checkpoints
from neurocl.training.resolve import task_of
from neurocl.training.run import train
from neurocl.training.stores import make_synthetic_store

RECIPE = {
    "model": {"name": "vit-tiny", "width": 128, "depth": 2, "patch_size": 16, "dropout": 0.1},
    "train": {"batch_size": 8},
    "augment": {"preset": "mild"},
    "optim": {"name": "adamw", "lr": 2e-4, "schedule": "cosine", "warmup_steps": 3},
    "task": {"validation_batches": 1},
    "eval": {"every_steps": 5},
    "checkpoint": {"every_steps": 3},
}
STEPS_PER_KILL = 4
# Where the kills are aimed, in turn.
AIMS = ("save", "step", "save", "start-up", "save", "step")
FORK = multiprocessing.get_context("fork")


class Reporter(Hook):
    """Tells the killer where the job is. A doomed job waits before its last save, so that it cannot get away."""

    def __init__(self, killer: Connection, doomed: bool) -> None:
        self._killer, self._doomed = killer, doomed

    def _say(self, event: str, progress: Progress) -> None:
        self._killer.send((event, progress.step, time.monotonic()))

    def start(self, progress: Progress) -> None:
        self._say("started", progress)

    def after_step(self, progress: Progress, *_: Any) -> None:
        self._say("step", progress)

    def before_save(self, progress: Progress) -> None:
        if self._doomed and progress.finished:
            self._say("waiting", progress)
            signal.pause()
        self._say("save", progress)

    def after_save(self, progress: Progress, *_: Any) -> None:
        self._say("saved", progress)


@contextmanager
def job(keys: dict[str, Any], doomed: bool) -> Iterator[Iterator[tuple[str, int, float]]]:
    """Start training, and give the events as they come. On leaving, a doomed job is killed."""
    listener, speaker = FORK.Pipe(duplex=False)
    process = FORK.Process(target=train, args=(keys, [Reporter(speaker, doomed)]))
    process.start()
    speaker.close()

    def events() -> Iterator[tuple[str, int, float]]:
        try:
            while True:
                yield listener.recv()
        except EOFError:
            return

    try:
        yield events()
    finally:
        if doomed:
            process.kill()
        process.join()
    if process.exitcode != (-signal.SIGKILL if doomed else 0):
        sys.exit(f"FAILED: a job in {keys['run.dir']} ended with code {process.exitcode}.")


def time_a_whole_run(keys: dict[str, Any]) -> dict[str, float]:
    """The typical seconds of a start-up, a step and a save."""
    seconds: dict[str, list[float]] = {}
    last = time.monotonic()
    with job(keys, doomed=False) as events:
        for event, _, now in events:
            seconds.setdefault(event, []).append(now - last)
            last = now
    return {aim: median(seconds[end]) for aim, end in (("start-up", "started"), ("step", "step"), ("save", "saved"))}


def kill_once(keys: dict[str, Any], aim: str, from_step: int, delay: float) -> str:
    """Returns where the kill landed, as the files that it left show."""
    with job(keys, doomed=True) as events:
        for event, step, _ in events if aim != "start-up" else ():
            if event == "waiting" or (event == aim and step >= from_step):
                break
        time.sleep(delay)
    if aim == "start-up" and not list(events):
        return "start-up"
    # Start-up has removed those of earlier kills.
    return "a save" if any(Path(keys["run.dir"]).glob("checkpoints/.*.partial")) else "the loop between saves"


def result(run: Path) -> dict[str, bytes]:
    newest = list_checkpoints(run)[-1]
    newest.verify()
    return {path.name: path.read_bytes() for path in (*newest.path.glob("*.safetensors"), run / "metrics.jsonl")}


def soak(folder: Path, kills: int, seed: int, changes: dict[str, str]) -> bool:
    keys = {f"{section}.{key}": value for section, values in RECIPE.items() for key, value in values.items()}
    keys = override({**keys, "train.steps": STEPS_PER_KILL * (kills + 2)}, changes)
    if not keys.get("data.store"):
        (maker := FORK.Process(target=make_synthetic_store, args=(folder,))).start()
        maker.join()
        keys["data.store"] = str(folder / "store")
    # Imported here once, rather than by every job.
    task_of(keys)
    import_module("neurocl.models.encoders.vit.network")
    typical = time_a_whole_run({**keys, "run.dir": str(folder / "whole")})
    keys["run.dir"], draw, landed = str(folder / "killed"), random.Random(seed), Counter[str]()
    for kill in range(kills):
        aim, from_step = AIMS[kill % len(AIMS)], STEPS_PER_KILL * kill + draw.randint(1, STEPS_PER_KILL)
        landed[kill_once(keys, aim, from_step, draw.uniform(0, typical[aim]))] += 1
    with job(keys, doomed=False) as events:
        list(events)
    expected, actual = result(folder / "whole"), result(folder / "killed")
    print(f"{kills} kills in {keys['train.steps']} steps:", ", ".join(f"{n} in {where}" for where, n in landed.items()))
    for name, content in sorted(expected.items()):
        print(f"{name}: {'identical' if actual.get(name) == content else 'DIFFERENT'}")
    return actual == expected


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("keys", nargs="*", metavar="key=value", help="without data.store, the scans are synthetic")
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="neurocl-soak-") as scratch:
        sys.exit(not soak(Path(scratch), given.kills, given.seed, dict(word.split("=", 1) for word in given.keys)))

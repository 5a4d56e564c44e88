"""Find where a run left off, and check that it is the same run."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from neurocl.config.settings import Settings
from neurocl.data.store import checksum
from neurocl.engine.hook import Progress
from neurocl.engine.task import Task
from neurocl.errors import NeuroclError, some
from neurocl.models.saved.loading import SavedModel
from neurocl.registry import TASKS
from neurocl.storage.checkpoint import Checkpoint, DamagedCheckpoint, list_checkpoints, remove_partial
from neurocl.storage.history import LOG_FILE
from neurocl.storage.ownership import Guard, is_export
from neurocl.storage.status import STATUS_FILE, read_status
from neurocl.training.card import build_card

log = logging.getLogger(__name__)

_RUN_FILES = ("config.yaml", LOG_FILE, "metrics_before.jsonl", STATUS_FILE, "checkpoints", "job.sbatch")

# Keys, or whole sections, that may change between the jobs of one run.
FREE = (
    # The fingerprint checks what these hold.
    "data.store",
    "data.synthetic",
    "data.stage_to",
    "data.splits",
    "task.unlabelled",
    "run.dir",
    "budget.",
    "checkpoint.",
    "eval.every_steps",
    "eval.every_epochs",
    "eval.at_start",
    "eval.patience",
    "model.activation_checkpointing",
    "model.trust",
    "train.hooks",
    "train.steps",
    "train.epochs",
    "train.chunk_size",
    "train.device",
    "train.precision",
    "train.zero",
    "train.collectives",
    "train.compile",
    "train.overflow_replays",
    "train.max_skipped_steps",
)


def check_folder(run: Path) -> None:
    """Refuse a folder in which a run would replace another's files, or be mistaken for an export."""
    Guard("train", run).check(_RUN_FILES)
    if is_export(run) and not list_checkpoints(run):
        raise NeuroclError(f"{run} is an export, whose weights would be taken for the run's. Choose another run.dir.")


def newest_whole_checkpoint(run: Path) -> Checkpoint | None:
    """None for a run that has never saved. Damaged checkpoints are set aside, so that their steps can be saved anew."""
    remove_partial(run)
    damaged: list[Checkpoint] = []
    for checkpoint in reversed(list_checkpoints(run)):
        try:
            checkpoint.verify()
        except DamagedCheckpoint as error:
            log.warning("%s", error)
            damaged.append(checkpoint)
            continue
        for bad in damaged:
            aside = bad.path.with_name(f"damaged-{bad.path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            bad.path.rename(aside)
            log.warning("Moved it to %s and fell back to step %d.", aside, checkpoint.step)
        return checkpoint
    status = read_status(run)
    if damaged or status.get("checkpoint"):
        raise NeuroclError(
            f"{run} has trained before, but no whole checkpoint is left in it. "
            "Restore one, or choose a new run.dir to start from zero."
        )
    if status.get("step"):
        log.warning("The last job in %s ended before its first save, so training starts from step 0.", run)
    return None


def starting_progress(task: Task, checkpoint: Checkpoint | None) -> Progress:
    if checkpoint:
        if (earlier := checkpoint.state["progress"]["total_steps"]) != task.total_steps:
            log.warning(
                "The run now has %d steps, not %d. Schedules that follow its length move with it: the rate's, "
                "and any teacher's start, momentum and temperature.",
                *(task.total_steps, earlier),
            )
        return replace(Progress(**checkpoint.state["progress"]), total_steps=task.total_steps)
    return Progress(task.total_steps, task.steps_per_epoch, evaluation_due=task.settings.eval.at_start)


def check_same_run(checkpoint: Checkpoint, settings: Settings) -> None:
    saved, now = checkpoint.state["settings"], settings.flat()
    names = ["task.name", "model.name"]
    saved = {**saved, "task.name": TASKS.canonical(saved["task.name"])}
    # Only the code that this recipe names is imported, whatever the folder holds.
    if all(saved[key] == now[key] for key in names):
        # Keys that a later release added take their defaults.
        saved = type(settings).parse(saved).flat()
        names = list(now | saved)
    is_free = {key: key in FREE or f"{key.partition('.')[0]}." in FREE for key in names}
    changed = [key for key in names if not is_free[key] and saved.get(key) != now.get(key)]
    if changed:
        lines = "".join(f"\n  {key}: was {saved.get(key)}, is now {now.get(key)}" for key in changed)
        raise NeuroclError(
            f"{settings.run.dir} holds a run with other settings:{lines}\nUndo the change, or choose a new run.dir."
        )


def constant_state(task: Task, checkpoint: Checkpoint | None, parent: SavedModel | None) -> dict[str, Any]:
    """The part of state.json that is the same in every checkpoint of a job."""
    return {
        "settings": task.settings.flat(),
        "fingerprint": task.fingerprint(),
        "order": task.store.order(),
        "steering": _steering(task),
        "card": checkpoint.state["card"] if checkpoint else build_card(task, parent).as_json(),
    }


def _steering(task: Task) -> dict[str, str]:
    return {name: checksum(task.store.label(name).to_json().encode()) for name in task.watched_columns()}


def check_same_data(checkpoint: Checkpoint, task: Task) -> None:
    settings, fingerprint = task.settings, task.fingerprint()
    remedy = f"or choose a new run.dir with model.init_from={settings.run.dir}."
    if checkpoint.state["fingerprint"] != fingerprint:
        raise NeuroclError(
            f"{settings.run.dir} was trained on other scans, splits or labels:\n"
            f"  data.store: was {checkpoint.state['settings']['data.store']} ({checkpoint.state['fingerprint'][:12]}), "
            f"is now {settings.data.store} ({fingerprint[:12]})\n"
            f"Use the same store (and task.unlabelled, if any), {remedy}"
        )
    if checkpoint.state.get("steering", now := _steering(task)) != now:
        raise NeuroclError(
            f"{settings.run.dir} was trained with other labels: {some(now)}, which eval.metric watches, has changed. "
            f"Use the same store, {remedy}"
        )

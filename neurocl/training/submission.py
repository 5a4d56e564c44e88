"""Queue a run, after finding now the mistakes that would otherwise show only after hours of waiting."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from neurocl.config.settings import Settings
from neurocl.data.store import open_store
from neurocl.engine.backend.zero_config import complete_zero_config, find_zero_config
from neurocl.errors import NeuroclError
from neurocl.registry import HOOKS
from neurocl.slurm.client import queue, queued_job
from neurocl.slurm.options import Allocation
from neurocl.slurm.script import write_script
from neurocl.storage.atomic import write_text
from neurocl.storage.checkpoint import Checkpoint, DamagedCheckpoint, list_checkpoints
from neurocl.storage.claim import owner_of
from neurocl.system.extras import require_extra
from neurocl.training.disk import disk_use, model_without_storage
from neurocl.training.resolve import resolve_alone, resolve_with_parent, task_of
from neurocl.training.resume import check_folder, check_same_data, check_same_run, constant_state, starting_progress
from neurocl.training.stores import as_trained

log = logging.getLogger(__name__)


def _check_fit(settings: Settings, allocation: Allocation) -> None:
    if allocation.minutes * 60 <= settings.budget.margin:
        raise NeuroclError(
            f"--time ({allocation.minutes} min) leaves nothing beside budget.margin={settings.budget.margin:g}s. "
            "Raise the one or lower the other."
        )
    if settings.train.batch_size < allocation.ranks:
        raise NeuroclError(
            f"train.batch_size={settings.train.batch_size} is too small for {allocation.ranks} ranks. Raise it."
        )
    if (zero := find_zero_config(settings)) is not None:
        require_extra("deepspeed", "train.zero")
        # What `auto` means is known only on the node.
        if (precision := settings.train.precision) == "auto":
            precision = "bf16" if allocation.gpus_per_node else "fp32"
        complete_zero_config(zero, settings, precision)


def _newest_readable(run: Path) -> Checkpoint | None:
    """Leaves the tensors unread and the folder untouched: mending it is for the job."""
    for checkpoint in reversed(list_checkpoints(run)):
        try:
            checkpoint.verify(skip=("weights", "optimizer"))
            return checkpoint
        except DamagedCheckpoint as error:
            log.warning("%s", error)
    return None


def _work_left(keys: Mapping[str, Any], allocation: Allocation) -> str | None:
    """The disk that the run needs, in words; None if it has finished."""
    check_folder(run := resolve_alone(keys).run.dir)
    checkpoint = _newest_readable(run)
    settings, parent = resolve_with_parent(keys, checkpoint)
    _check_fit(settings, allocation)
    for entry in settings.train.hooks:
        HOOKS.find(entry.name)
    if checkpoint:
        check_same_run(checkpoint, settings)
    made = settings.run.dir / "synthetic" / "store"
    if settings.data.store is None and not (checkpoint and made.is_dir()):
        return "Disk: unknown until the synthetic store is made."
    task = task_of(keys)(settings, as_trained(open_store(settings.data.store or made), settings, checkpoint))
    if checkpoint:
        check_same_data(checkpoint, task)
    disk = disk_use(task, model_without_storage(task), constant_state(task, checkpoint, parent))
    if warning := disk.warning(task):
        log.warning("%s", warning)
    return None if starting_progress(task, checkpoint).finished else f"Disk: {disk}"


def submit(keys: Mapping[str, Any], allocation: Allocation, variables: Mapping[str, str], dry_run: bool) -> str:
    """What to tell the user: the script itself for a dry run. `variables` are the job's environment."""
    run = resolve_alone(keys).run.dir.absolute()
    script, disk = write_script({**keys, "run.dir": run}, allocation), _work_left(keys, allocation)
    if dry_run:
        return script + f"# {disk or 'The run has already finished.'}"
    if not disk:
        return f"{run} has already finished: nothing was submitted."
    if holder := queued_job(run) or owner_of(run):
        raise NeuroclError(f"{run} is taken: {holder}. Wait for it, cancel it, or choose another run.dir.")
    run.mkdir(parents=True, exist_ok=True)
    write_text(run / "job.sbatch", script)
    job = queue(run, run / "job.sbatch", variables=variables)
    return f"Submitted job {job}. Its log and checkpoints go to {run}.\n{disk}"

"""One job of a run: start or resume it, and train until it finishes or pauses."""

import json
import logging
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
import yaml
from torch import nn

from neurocl.config.section import nest
from neurocl.config.settings import Settings
from neurocl.distributed.ranks import on_leaders, rank
from neurocl.engine.backend.averaged import follow, paired_tensors
from neurocl.engine.backend.choose import place
from neurocl.engine.feed import Feed
from neurocl.engine.hook import Figures, Hook, Progress, Request
from neurocl.engine.loop import Loop
from neurocl.engine.rules import choose_rule
from neurocl.engine.state import Saver, restore
from neurocl.engine.task import Task
from neurocl.engine.watchdog import watching
from neurocl.errors import counted
from neurocl.hooks.records import StatusFile
from neurocl.models.saved.loading import SavedModel, load_weights
from neurocl.models.saved.transfer import describe_transfer
from neurocl.storage.atomic import write_text
from neurocl.storage.checkpoint import Checkpoint
from neurocl.storage.claim import claim
from neurocl.storage.history import LOG_FILE, rewind
from neurocl.storage.ownership import CONFIG_HEADER
from neurocl.training.disk import disk_use
from neurocl.training.hooks import build_hooks, job_deadline
from neurocl.training.resolve import resolve_alone, resolve_with_parent, task_of
from neurocl.training.resume import (
    check_folder,
    check_same_data,
    check_same_run,
    constant_state,
    newest_whole_checkpoint,
    starting_progress,
)
from neurocl.training.stores import open_run_store

log = logging.getLogger(__name__)

# Enough to draw the curves of `model.init_from`, however long it trained.
_EARLIER_LINES = 500


def _model(task: Task, checkpoint: Checkpoint | None, parent: SavedModel | None) -> nn.Module:
    torch.manual_seed(task.settings.run.seed)
    model = task.build_model()
    if checkpoint:
        load_weights(model, dict(checkpoint.tensors("weights")), checkpoint.path, task.rebuilt_weights(model))
        log.info("Resuming from %s, at step %d.", checkpoint.path, checkpoint.step)
    elif parent:
        loaded = task.initialise(model, parent)
        follow(paired_tensors(model, task.averaged), momentum=0)
        copies = {name for part in task.averaged for name in model.get_submodule(part).state_dict(prefix=f"{part}.")}
        transfer = describe_transfer(model, loaded, copies | task.rebuilt_weights(model))
        log.info("Starting from the weights of %s. %s", parent.path, transfer)
    return model


def _write_start(settings: Settings, checkpoint: Checkpoint | None, earlier: list[Figures]) -> None:
    run = settings.run.dir
    write_text(run / "config.yaml", CONFIG_HEADER + yaml.safe_dump(nest(settings.flat()), sort_keys=False))
    rewind(run / LOG_FILE, checkpoint.history.read_bytes() if checkpoint else b"")
    if settings.model.init_from and not checkpoint:
        write_text(run / "metrics_before.jsonl", "".join(json.dumps(line) + "\n" for line in earlier))


def _confirm_finished(settings: Settings, progress: Progress) -> None:
    # A kill may have come between the last save and the last status.
    status = StatusFile(settings.run.dir)
    status.start(progress)
    status.close(progress, Request.FINISH)


def build_loop(keys: Mapping[str, Any], stack: ExitStack, extra_hooks: Sequence[Hook] = ()) -> Loop | None:
    """A loop that is ready to run, or None if the run has finished. `stack` releases what the loop holds."""
    settings = resolve_alone(keys)
    placement, run = place(settings), settings.run.dir

    def take_folder() -> Checkpoint | None:
        check_folder(run)
        run.mkdir(parents=True, exist_ok=True)
        stack.enter_context(claim(run))
        return newest_whole_checkpoint(run)

    checkpoint = on_leaders(take_folder)
    settings, parent = resolve_with_parent(keys, checkpoint)
    if checkpoint:
        check_same_run(checkpoint, settings)
    task = task_of(keys)(settings, open_run_store(settings, checkpoint))
    progress = starting_progress(task, checkpoint)
    if checkpoint:
        check_same_data(checkpoint, task)
        if progress.finished:
            on_leaders(lambda: _confirm_finished(settings, progress))
            more = "" if progress.stopped_early else " Raise train.steps or train.epochs to go on."
            log.info("%s has already finished, at step %d: nothing to do.%s", run, progress.step, more)
            return None

    feed = Feed(task, placement.device)
    model = _model(task, checkpoint, parent)
    parameters = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    earlier = parent.history(_EARLIER_LINES) if parent and rank() == 0 else []
    deadline = on_leaders(lambda: job_deadline(settings))
    hooks, left_out = [*build_hooks(task, parameters, earlier, deadline), *extra_hooks], task.rebuilt_weights(model)
    constants = constant_state(task, checkpoint, parent)
    disk = disk_use(task, model, constants)
    backend = placement.backend(model, settings)
    stack.callback(backend.close)
    rule = choose_rule(task, backend, feed)
    if checkpoint:
        restore(checkpoint, backend, hooks)
    on_leaders(lambda: _write_start(settings, checkpoint, earlier))
    log.info("Training %s (%.2fM trainable parameters) on %s.", settings.model.name, parameters / 1e6, placement)
    log.info(
        "%s; %s of %s, %d to an epoch; writing to %s.",
        counted(len(task.train_rows), "training scan"),
        counted(progress.total_steps, "step"),
        counted(settings.train.batch_size, "view"),
        task.steps_per_epoch,
        run,
    )
    log.info("Disk: %s", disk)
    if not checkpoint and (warning := disk.warning(task)):
        log.warning("%s", warning)
    last_moment = deadline and deadline - settings.budget.margin / 2
    watch = watching(run, settings.budget.hang, last_moment, settings.train.compile)
    return Loop(rule, progress, hooks, Saver(run, backend, constants, left_out), watch)


def train(keys: Mapping[str, Any], extra_hooks: Sequence[Hook] = ()) -> Request:
    """Run the job that the dotted `keys` describe, and return FINISH or the reasons for its pause."""
    with ExitStack() as stack:
        loop = build_loop(keys, stack, extra_hooks)
        return loop.run() if loop else Request.FINISH

"""The disk that a run will take, before anything is written."""

import json
import shutil
from dataclasses import dataclass
from typing import Any

import torch
from rich.filesize import decimal
from torch import nn

from neurocl.engine.task import Task
from neurocl.errors import counted
from neurocl.hooks.tensorboard import MOST_PICTURES
from neurocl.optim.build import parameter_groups
from neurocl.registry import ENCODERS
from neurocl.storage.history import TAIL_BYTES
from neurocl.training.doctor import existing_folder

# Measured bytes: a figure in metrics.jsonl and in TensorBoard, a tensor's entry in a header, and a pixel.
_LOGGED, _CHARTED, _ENTRY, _PIXEL = 31, 52, 70, 1.2
_MANY_MILESTONES = 100
_LONG_RUN = 1000


@dataclass(frozen=True)
class DiskUse:
    """In bytes. `kept` counts the checkpoints that the finished run holds, `milestones` among them."""

    checkpoint: int
    kept: int
    milestones: int
    logs: int
    keeps_best: bool

    @property
    def end(self) -> int:
        return self.kept * self.checkpoint + self.logs

    @property
    def peak(self) -> int:
        return self.end + (1 + self.keeps_best) * self.checkpoint

    def __str__(self) -> str:
        return (
            f"about {decimal(self.end)} in the end ({counted(self.kept, 'checkpoint')} of {decimal(self.checkpoint)}, "
            f"and {decimal(self.logs)} of logs). Allow {decimal(self.peak)}, for a save under way"
            f"{' and an earlier best checkpoint' * self.keeps_best}."
        )

    def warning(self, task: Task) -> str | None:
        free = shutil.disk_usage(existing_folder(task.settings.run.dir)).free
        problems = [f"may need {decimal(self.peak)}, and {decimal(free)} are free"] * (self.peak > free)
        problems += [f"keeps {self.milestones:,} milestones"] * (self.milestones > _MANY_MILESTONES)
        remedy = "Raise checkpoint.milestone_epochs or set it to null" if self.milestones else "Lower checkpoint.keep"
        return f"The run {' and '.join(problems)}. {remedy} to save disk." if problems else None


def model_without_storage(task: Task) -> nn.Module:
    """A login node may not have the memory. A user's network may need real values for its trial pass."""
    with torch.device("meta" if task.settings.model.name in ENCODERS.built_in else "cpu"):
        return task.build_model()


def moment_sizes(task: Task, model: nn.Module) -> list[int]:
    """The bytes of each tensor of the optimizer's state."""
    optim, sizes = task.settings.optim, []
    moments = {"sgd": bool(optim.momentum), "rmsprop": 1 + bool(optim.momentum)}
    for group in parameter_groups(model, optim):
        sizes += [weight.nbytes for weight in group["params"]] * moments.get(optim.name, 2 - group["hidden"])
        # Each weight's count of steps.
        sizes += [4] * len(group["params"]) * (optim.name != "sgd")
    return sizes


def _state_bytes(task: Task, model: nn.Module) -> int:
    left_out = task.rebuilt_weights(model)
    weights = {name: tensor.nbytes for name, tensor in model.state_dict().items() if name not in left_out}
    sizes, entry = [*weights.values(), *moment_sizes(task, model)], _ENTRY + sum(map(len, weights)) // len(weights)
    return sum(sizes) + entry * len(sizes)


def _milestones(task: Task) -> set[int]:
    every, per_epoch = task.settings.checkpoint.milestone_epochs, task.steps_per_epoch
    steps = [per_epoch, *range(every * per_epoch, task.total_steps + 1, every * per_epoch)] if every else []
    return {step for step in steps if step <= task.total_steps}


def _picture_bytes(task: Task, validations: int) -> float:
    side = max(getattr(task.settings.task, "patch", None) or task.store.preprocessing.shape or (0,))
    views = min(task.settings.train.batch_size, 8) + min(validations, MOST_PICTURES) * task.views_pictured
    return views * 3 * min(task.channels, 3) * side**2 * _PIXEL


def disk_use(task: Task, model: nn.Module, constants: dict[str, Any]) -> DiskUse:
    """`model` may be on the meta device. `constants` is what each checkpoint's state.json repeats."""
    settings, total = task.settings, task.total_steps
    keeping, milestones = settings.checkpoint, _milestones(task)
    validated = settings.eval.every_steps or (settings.eval.every_epochs or 1) * task.steps_per_epoch
    has_best = bool(task.metrics) and len(task.store.rows("val")) > 0 and validated < total
    saves = {total, *milestones}
    for every in filter(None, [keeping.every_steps, has_best and validated]):
        saves |= set(range(every, total + 1, every)[-keeping.keep :])
    if keeping.every_minutes and total >= _LONG_RUN and len(saves) < keeping.keep:
        saves |= set(range(total, 0, -1)[: keeping.keep])
    kept = milestones | set(sorted(saves)[-keeping.keep :])
    # Beside the task's own: the step, the loss, the rate and the gradient's norm; in TensorBoard also two of speed.
    logged = total * (3.25 + task.figures_logged) * _LOGGED + total // validated * 6 * _LOGGED
    charted = total * (5 + task.figures_logged) * _CHARTED + total // validated * 6 * _CHARTED
    pictures = _picture_bytes(task, -(-total // validated) + settings.eval.at_start)
    checkpoint = _state_bytes(task, model) + len(json.dumps(constants)) + min(logged, TAIL_BYTES)
    return DiskUse(int(checkpoint), len(kept), len(milestones), int(logged + charted + pictures), has_best)

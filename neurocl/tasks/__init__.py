"""The kinds of training. Each is imported only when a recipe names it."""

from importlib import import_module
from typing import TYPE_CHECKING

from neurocl.errors import NeuroclError, nearest_choice

if TYPE_CHECKING:
    from neurocl.engine.task import Task

TASKS = {
    "contrastive": "neurocl.tasks.contrastive.task:Contrastive",
    "segmentation": "neurocl.tasks.segmentation.task:Segmentation",
    "supervised": "neurocl.tasks.supervised.task:Supervised",
    "cotraining": "neurocl.tasks.cotraining.task:Cotraining",
    "promptable": "neurocl.tasks.promptable.task:Promptable",
}


def find_task(name: str) -> "type[Task]":
    if name.lower() not in TASKS:
        raise NeuroclError(f"Unknown task.name={name}. {nearest_choice(name, TASKS)}")
    module, _, attribute = TASKS[name.lower()].partition(":")
    return getattr(import_module(module), attribute)

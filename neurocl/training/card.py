"""The card of a new run."""

import logging

from neurocl.engine.task import Task
from neurocl.models.saved.card import ModelCard, Parent, Seen
from neurocl.models.saved.loading import SavedModel
from neurocl.version import __version__

log = logging.getLogger(__name__)

# Sections that say how the weights came about, and name no file.
_PROVENANCE = ("run.seed", "train.steps", "train.epochs", "train.batch_size", "optim.", "augment.", "sampler.")


def build_card(task: Task, parent: SavedModel | None) -> ModelCard:
    card = ModelCard(
        neurocl=__version__,
        task=task.settings.task.name,
        result=task.result,
        preprocessing=task.store.preprocessing,
        seen=task.seen() | (parent.card.seen if parent else Seen()),
        parents=[*parent.card.parents, Parent(task=parent.card.task, step=parent.card.step)] if parent else [],
        recipe={key: value for key, value in task.settings.flat().items() if key.startswith(_PROVENANCE)},
        training_only=list(task.training_only),
        **task.card(),
    )
    if parent:
        was = parent.preprocessing
        if changes := [
            f"{key} {getattr(was, key)} -> {now}" for key, now in card.preprocessing if getattr(was, key) != now
        ]:
            log.warning("%s was trained on scans prepared differently: %s.", parent.path, "; ".join(changes))
    return card

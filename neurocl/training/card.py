"""The card of a new run."""

import logging

from neurocl.data.prepare.plausibility import seen_range
from neurocl.data.preprocessing import Preprocessing
from neurocl.engine.task import Task
from neurocl.errors import NeuroclError
from neurocl.models.saved.card import PUBLISHED, ModelCard, Seen
from neurocl.models.saved.loading import SavedModel
from neurocl.version import __version__

log = logging.getLogger(__name__)

# Sections that say how the weights came about, and name no file.
_PROVENANCE = ("run.seed", "train.steps", "train.epochs", "train.batch_size", "optim.", "augment.", "sampler.")
_PROFILED = 500


def _preprocessing(task: Task) -> Preprocessing:
    """A model that has learned with channels dropped takes visits that lack some."""
    own, drops = task.store.preprocessing, task.settings.flat().get("augment.channel_dropout")
    if drops and len(own.channels) == 1:
        raise NeuroclError(f"augment.channel_dropout needs several channels, and {task.store.path} has one. Unset it.")
    if own.allow_missing and drops == 0:
        log.warning("Some visits may lack a channel. augment.channel_dropout=0.2 teaches the model to do without one.")
    return own.model_copy(update={"allow_missing": True}) if drops else own


def _usual(task: Task) -> list[list[float]] | None:
    rows = task.train_rows[:: 1 + len(task.train_rows) // _PROFILED].tolist()
    profiles = [profile for row in rows if (profile := task.store.record(row).get("profile"))]
    return seen_range(profiles) if profiles else None


def build_card(task: Task, parent: SavedModel | None) -> ModelCard:
    card = ModelCard(
        neurocl=__version__,
        task=task.settings.task.name,
        result=task.result,
        preprocessing=_preprocessing(task),
        usual=_usual(task),
        seen=task.seen() | (parent.card.seen if parent else Seen()),
        parents=[*parent.card.parents, parent.card.as_parent()] if parent else [],
        recipe={key: value for key, value in task.settings.flat().items() if key.startswith(_PROVENANCE)},
        training_only=list(task.training_only),
        **task.card(),
    )
    if parent and parent.card.task != PUBLISHED:
        was = parent.preprocessing
        if changes := [
            f"{key} {getattr(was, key)} -> {now}" for key, now in card.preprocessing if getattr(was, key) != now
        ]:
            log.warning("%s was trained on scans prepared differently: %s.", parent.path, "; ".join(changes))
    return card

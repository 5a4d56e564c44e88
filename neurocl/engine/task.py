"""What the loop needs from a kind of training."""

import hashlib
import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from neurocl.config.settings import PredictOptions, Settings
from neurocl.data.store import Store
from neurocl.errors import NeuroclError
from neurocl.models.saved.card import Seen
from neurocl.models.saved.loading import SavedModel
from neurocl.models.saved.transfer import take_part
from neurocl.models.trained import TrainedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Batch:
    """Some slots of a global batch. The model is called as `model(**inputs)`; `targets` go to the loss."""

    rows: list[int]
    inputs: dict[str, Tensor]
    targets: dict[str, Tensor]
    # What `Task.augment` needs, such as drawn parameters. It stays on the host.
    draws: Any = None

    def map(self, change: Any) -> "Batch":
        inputs, targets = ({name: change(v) for name, v in part.items()} for part in (self.inputs, self.targets))
        return replace(self, inputs=inputs, targets=targets)


class Loss(NamedTuple):
    """`total` and each log are sums over the slots at hand; `count` is their divisor for the whole global batch.

    The global batch is a function of the step, so a task knows `count` without asking other ranks or chunks.
    """

    total: Tensor
    count: Tensor | float  # type: ignore[assignment]
    logs: Mapping[str, Tensor] = {}


class Task(ABC):
    """A kind of training. All randomness must follow from (seed, step, slot): see `data.sampler.random_for`."""

    Settings: ClassVar[type[Settings]] = Settings
    Prediction: ClassVar[type[PredictOptions]] = PredictOptions
    # The figures that `evaluate` returns and that may be watched, each with its good direction; the default first.
    metrics: Mapping[str, Literal["min", "max"]] = {}
    # True where a view's loss depends on other views. Chunks then need gradient caching.
    coupled: ClassVar[bool] = False
    # Which checkpoint stands for the run in `export`, `embed` and `predict`.
    result: ClassVar[Literal["latest", "best"]] = "latest"
    # Whether a batch may be larger than the training set, as one of patches may.
    repeats_scans: ClassVar[bool] = False
    # Whether labels shape the weights; None if the task does not say.
    uses_labels: bool | None = None
    # Frozen submodules, such as a teacher, each with the name of the one whose moving average it is.
    averaged: Mapping[str, str] = {}
    # The prefixes of weights that an export leaves out.
    training_only: Sequence[str] = ()

    # For the estimate of the disk: the figures that its loss logs, and about how many views `pictures` shows.
    figures_logged, views_pictured = 1, 0

    # A subclass sets these two in `__init__`. `train_rows` are those whose voxels or labels shape the weights.
    steps_per_epoch: int
    train_rows: np.ndarray
    # Those whose labels `evaluate` reads.
    val_rows: np.ndarray = np.array([], int)

    def __init__(self, settings: Any, store: Store) -> None:
        self.settings, self.store, self.channels = settings, store, len(store.preprocessing.channels)

    @property
    def total_steps(self) -> int:
        return self.settings.train.steps or self.settings.train.epochs * self.steps_per_epoch

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Freshly initialised, on the CPU. torch is seeded. Every trainable parameter must get a gradient."""

    @abstractmethod
    def load(self, step: int, slots: range) -> Batch:
        """Read these slots of the batch that follows `step` finished steps. Runs on the host, in a thread."""

    @abstractmethod
    def augment(self, batch: Batch) -> Batch:
        """Turn a loaded batch, now on the device, into the model's float32 inputs."""

    def augmenting_ahead(self) -> Callable[[Batch], Batch] | None:
        """On a GPU: what the feed's thread calls in place of `augment`, where waiting for the device stalls no step."""
        return None

    @abstractmethod
    def loss(self, outputs: Any, targets: dict[str, Tensor], step: int) -> Loss:
        """`outputs` are float32 tensors, nested in any way. A coupled task gets all of this rank's slots at once."""

    def coupled_part(self, outputs: Any, targets: dict[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
        """What a coupled task's `loss` needs of a chunk. Only this is kept between the two passes."""
        return outputs, targets

    def separate_loss(self, outputs: Any, targets: dict[str, Tensor], step: int) -> Loss | None:
        """A coupled task's further term, which takes each view by itself and so is computed chunk by chunk."""
        return None

    def momentum(self, step: int) -> float:
        """How much of itself each of the `averaged` keeps in the update that follows `step` finished steps."""
        return 0.99

    def after_update(self, model: nn.Module, step: int) -> None:  # noqa: B027
        """On every rank, after each update that was applied. Under ZeRO-3 only the model's buffers are whole."""

    def pictures(self, model: nn.Module, device: torch.device) -> dict[str, Tensor]:
        """Volumes `[B, C, X, Y, Z]` for TensorBoard. Called after `evaluate`, on the first rank."""
        return {}

    def collapse(self, figures: Mapping[str, float]) -> str | None:
        """What is wrong and the remedy, if the recent means of the logged `figures` show a collapse."""
        return None

    @abstractmethod
    def evaluate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        """Figures on held-out scans, equal on every rank; empty if there are none.

        `model` is a plain, whole module in evaluation mode, so ranks may run it any number of times.
        """

    def card(self) -> dict[str, Any]:
        """What, as JSON, is needed to rebuild and use the model without the store."""
        return {}

    def columns(self) -> list[str]:
        """The store's columns that training depends on, besides subject and split."""
        return []

    def watched_columns(self) -> list[str]:
        """The labels that give no gradient, but on which `eval.metric` rests."""
        return []

    def fingerprint(self) -> str:
        """Changes with the data that training depends on. A run resumes only if it is the same."""
        scans = self.store.scans
        values = [(scans[name] if name in scans else self.store.label(name)).tolist() for name in self.columns()]
        return hashlib.sha256(json.dumps([self.store.fingerprint, values]).encode()).hexdigest()

    def seen(self) -> Seen:
        seen = seen_rows(self.store, self.train_rows, self.uses_labels)
        if self.is_steered_by_validation(self.settings):
            seen.validation = sorted(set(map(self.store.digest, self.val_rows.tolist())))
        return seen

    @classmethod
    def is_steered_by_validation(cls, settings: Any) -> bool:
        return cls.result == "best" or settings.eval.patience is not None or settings.optim.schedule == "plateau"

    def initialise(self, model: nn.Module, saved: SavedModel) -> set[str]:
        """Take over the weights of `model.init_from`, and return the names of those that were loaded."""
        saved.encoder_card()
        return take_part(model, "encoder", saved, self.channels)

    def warn_if_seen(self, saved: SavedModel) -> None:
        if seen := len(set(map(self.store.digest, self.val_rows.tolist())) & set(saved.card.seen.scans)):
            log.warning("%s was trained on %d of the validation scans, which may flatter it.", saved.path, seen)

    def rebuilt_weights(self, model: nn.Module) -> set[str]:
        """Frozen weights that `build_model` restores by itself, and that checkpoints therefore leave out."""
        return set()

    @classmethod
    def trained_model(cls, saved: SavedModel) -> TrainedModel:
        """`neurocl.load_model`. Unless a task rebuilds its head, this is the encoder."""
        return TrainedModel(saved.encoder(), saved.preprocessing)

    @classmethod
    def predict(cls, saved: SavedModel, source: Path, out: Path, options: Any) -> None:
        """`neurocl predict`. `options` is the task's `Prediction`."""
        raise NeuroclError(f"A {saved.card.task} model predicts nothing. Use `neurocl embed`, or fine-tune it.")

    @classmethod
    def strata(cls, settings: Any, store: Store) -> np.ndarray:
        """`neurocl study`: for each scan its class, 0 where there are no classes, and NaN without a label."""
        raise NeuroclError(
            f"A study scores classes, values or masks from scans alone, which task.name={settings.task.name} lacks. "
            "Give a recipe such as `finetune` or `segment-few-cpu`, and the pretrained model as --from."
        )

    @classmethod
    def cases(cls, saved: SavedModel, store: Store, rows: np.ndarray) -> pd.DataFrame:
        """`neurocl study`: for each of the rows `dice`, or `truth`, `prediction` and each class's `p_NAME`."""
        raise NotImplementedError

    @classmethod
    def explain(cls, saved: SavedModel, source: Path, out: Path, masks: Path | None) -> None:
        """`neurocl explain`."""
        raise NeuroclError(
            f"A saliency map explains a predicted class or value, and a {saved.card.task} model gives none. "
            "Give a model that the recipe `finetune` trained."
        )

    @classmethod
    def report(cls, saved: SavedModel, store: Store, out: Path, targets: Sequence[str], include_seen: bool) -> None:
        """`neurocl evaluate`: write results.json and report.html into `out`, and print a summary."""
        from neurocl.evaluation.encoder.judge import judge_encoder
        from neurocl.evaluation.encoder.summary import print_results

        print_results(judge_encoder(saved, store, out, targets, include_seen))


def seen_rows(store: Store, rows: np.ndarray, with_labels: bool | None) -> Seen:
    scans = sorted(set(map(store.digest, rows.tolist())))
    return Seen(
        scans=scans,
        subjects=sorted(set(store.scans["subject"].iloc[rows])),
        with_labels=scans if with_labels else [],
        without_labels=scans if with_labels is False else [],
    )

"""What the loop needs from a kind of training."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from neurocl.config.settings import Settings
from neurocl.data.store import Store
from neurocl.errors import NeuroclError
from neurocl.models.saved.loading import SavedModel, load_weights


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
    # The figures that `evaluate` returns and that may be watched, each with its good direction; the default first.
    metrics: Mapping[str, Literal["min", "max"]] = {}
    # True where a view's loss depends on other views. Chunks then need gradient caching.
    coupled: ClassVar[bool] = False
    # Which checkpoint stands for the run in `export`, `embed` and `predict`.
    result: ClassVar[Literal["latest", "best"]] = "latest"
    predict_options: ClassVar[tuple[str, ...]] = ("masks",)

    # A subclass sets these two in `__init__`. `train_rows` are those whose voxels or labels shape the weights.
    steps_per_epoch: int
    train_rows: np.ndarray

    def __init__(self, settings: Any, store: Store) -> None:
        self.settings, self.store = settings, store

    @abstractmethod
    def build_model(self) -> nn.Module:
        """Freshly initialised, on the CPU. torch is seeded. Every trainable parameter must get a gradient."""

    @abstractmethod
    def load(self, step: int, slots: range) -> Batch:
        """Read these slots of the batch that follows `step` finished steps. Runs on the host, in a thread."""

    @abstractmethod
    def augment(self, batch: Batch) -> Batch:
        """Turn a loaded batch, now on the device, into the model's float32 inputs."""

    @abstractmethod
    def loss(self, outputs: Any, targets: dict[str, Tensor], step: int) -> Loss:
        """`outputs` are float32. A coupled task gets all of this rank's slots at once, and one output tensor."""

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

    def fingerprint(self) -> str:
        """Changes with the data that training depends on. A run resumes only if it is the same."""
        scans = self.store.scans
        values = [(scans[name] if name in scans else self.store.label(name)).tolist() for name in self.columns()]
        return hashlib.sha256(json.dumps([self.store.fingerprint, values]).encode()).hexdigest()

    def initialise(self, model: nn.Module, saved: SavedModel) -> None:
        """Take over the weights of `model.init_from`."""
        saved.encoder_card()
        encoder: Any = model.encoder
        load_weights(encoder, encoder.fit_weights(saved.weights("encoder.")), saved.path)

    def rebuilt_weights(self, model: nn.Module) -> set[str]:
        """Frozen weights that `build_model` restores by itself, and that checkpoints therefore leave out."""
        return set()

    @classmethod
    def predict(cls, saved: SavedModel, source: Path, out: Path, **options: Any) -> None:
        """`neurocl predict`, with those of `predict_options` that the user gave."""
        raise NeuroclError(f"A {saved.card['task']} model predicts nothing. Use `neurocl embed`, or fine-tune it.")

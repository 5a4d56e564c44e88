"""Subject-contrastive pretraining: a person's scans are positives, other people's are negatives."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from neurocl.augment.draw import Draw
from neurocl.config.settings import Fraction, TaskSettings
from neurocl.data.sampling.sampler import SamplerSettings, Stream, SubjectSampler, random_for
from neurocl.data.splits import Splits
from neurocl.data.store import Store
from neurocl.data.store.batches import read_each_once
from neurocl.distributed.gather import gather_with_grad
from neurocl.distributed.ranks import share, split, world_size
from neurocl.engine.task import Batch, Loss
from neurocl.errors import NeuroclError
from neurocl.losses.contrastive import ALL, eps_sup_info_nce, nearest_other, sup_con, unit, y_aware
from neurocl.models.heads.projection import ProjectionModel
from neurocl.models.saved.loading import SavedModel, load_weights
from neurocl.models.saved.transfer import take_part
from neurocl.models.trained import TrainedModel
from neurocl.tasks.contrastive.validation import Contrasting, FixedViews
from neurocl.tasks.encoder_task import EncoderTaskSettings

log = logging.getLogger(__name__)

_COLLAPSED_SPREAD = 0.01


class ContrastiveOptions(TaskSettings):
    loss: Literal["eps_sup_info_nce", "sup_con", "y_aware"] = "eps_sup_info_nce"
    temperature: PositiveFloat = 0.1
    epsilon: NonNegativeFloat = 0.0
    target: str | None = None
    sigma: PositiveFloat = 5.0
    projection_size: Annotated[int, Field(ge=2)] = 128
    augment_first_view: bool = True
    train_fraction: Fraction | None = None
    validation_batches: PositiveInt = 10
    probe: str | None = None


class ContrastiveSettings(EncoderTaskSettings):
    task: ContrastiveOptions = ContrastiveOptions()
    sampler: SamplerSettings = SamplerSettings()

    @model_validator(mode="after")
    def _check_pairs(self) -> Self:
        task, sampler = self.task, self.sampler
        if (task.loss == "y_aware") != (task.target is not None):
            raise ValueError("task.loss=y_aware and task.target, a numeric label such as age, go together")
        if task.epsilon and task.loss != "eps_sup_info_nce":
            raise ValueError(f"task.epsilon has no meaning for task.loss={task.loss}")
        if sampler.views_per_subject < 2 and task.loss != "y_aware":
            raise ValueError("sampler.views_per_subject=1 gives no positives. Use 2 or more")
        if (sampler.max_time_gap is None) != (sampler.time_column is None):
            raise ValueError("sampler.max_time_gap and sampler.time_column, which gives its unit, go together")
        return self


class Contrastive(Contrasting):
    Settings: ClassVar[type[EncoderTaskSettings]] = ContrastiveSettings
    coupled = True
    figures_logged = 3

    def __init__(self, settings: ContrastiveSettings, store: Store) -> None:
        super().__init__(settings, store)
        self.metrics = {"val_loss": "min", "val_top1": "max"}
        self.uses_labels = settings.task.target is not None
        splits, scans = (
            Splits.of(store).training_share(settings.task.train_fraction),
            store.scans[["subject", "session", "site"]].copy(),
        )
        if settings.sampler.time_column:
            scans["time"] = self._numbers(settings.sampler.time_column, "sampler.time_column")
        self._y = self._numbers(settings.task.target, "task.target") if settings.task.target else None
        if self._y is not None and (missing := int(np.isnan(self._y).sum())):
            log.warning("%d scans have no %s and are left out.", missing, settings.task.target)
            scans = scans[~np.isnan(self._y)]
        training = scans[scans.index.isin(splits.train)]
        self.train_rows = training.index.to_numpy()
        self._sampler = SubjectSampler(training, settings.sampler, settings.train.batch_size, settings.run.seed)
        self.steps_per_epoch = self._sampler.steps_per_epoch
        self._validation = FixedViews(self, scans[scans.index.isin(splits.val)])

    def _numbers(self, column: str, key: str) -> np.ndarray:
        values = self.store.label(column)
        if not pd.api.types.is_numeric_dtype(values):
            raise NeuroclError(f"{key}={column} must be a column of numbers.")
        return values.to_numpy(float)

    def columns(self) -> list[str]:
        sampler = self.settings.sampler
        used = ("session", sampler.same_site and "site", sampler.time_column, self.settings.task.target)
        return [column for column in used if column]

    def watched_columns(self) -> list[str]:
        probe = self.settings.task.probe
        return [probe] if probe and (self.settings.eval.metric or "").startswith("val_probe") else []

    def build_model(self) -> nn.Module:
        return ProjectionModel(self.build_encoder(), self.settings.task.projection_size)

    def initialise(self, model: nn.Module, saved: SavedModel) -> set[str]:
        loaded = super().initialise(model, saved)
        if saved.card.task in ("contrastive", "hybrid"):
            loaded |= take_part(model, "head", saved, channels=1)
        return loaded

    def load(self, step: int, slots: range) -> Batch:
        each, views = self.settings.sampler.views_per_subject, self._sampler.views(step, slots)
        first_turn = int(random_for(self.settings.run.seed, Stream.CHAIN, step).integers(1 << 30))
        draws = [
            draw if view.is_repeat or self.settings.task.augment_first_view else Draw()
            for draw, view in zip(self._draw_slots(step, slots, first_turn), views, strict=True)
        ]
        rows = [view.row for view in views]
        (scans, sources), targets = read_each_once(self.store, rows), self.targets(rows, [s // each for s in slots])
        return Batch(rows, {"scans": scans, "sources": sources}, targets, draws)

    def augment(self, batch: Batch) -> Batch:
        inputs = dict(batch.inputs)
        inputs["volumes"] = inputs.pop("scans").index_select(0, inputs.pop("sources"))
        return super().augment(replace(batch, inputs=inputs))

    def targets(self, rows: list[int], subjects: list[int]) -> dict[str, Tensor]:
        labels = {"labels": torch.tensor(subjects)}
        return labels if self._y is None else labels | {"y": torch.tensor(self._y[rows])}

    def contrast(self, z: Tensor, targets: dict[str, Tensor], anchors: slice = ALL) -> Tensor:
        task = self.settings.task
        if task.loss == "y_aware":
            return y_aware(z, targets["y"], task.temperature, task.sigma, anchors=anchors)
        if task.loss == "sup_con":
            return sup_con(z, targets["labels"], task.temperature, anchors=anchors)
        return eps_sup_info_nce(z, targets["labels"], task.temperature, task.epsilon, anchors=anchors)

    def chance(self, views: int, views_per_subject: int) -> float:
        """The loss of an encoder that finds all views equally alike."""
        if self.settings.task.loss == "eps_sup_info_nce":
            return math.log(math.exp(-self.settings.task.epsilon) + views - views_per_subject)
        return math.log(views - 1)

    def loss(self, outputs: Tensor, targets: dict[str, Tensor], step: int) -> Loss:
        views = self.settings.train.batch_size
        sizes, mine = [len(part) for part in split(range(views), world_size())], share(views)
        z = gather_with_grad(outputs, sizes)
        targets = {name: gather_with_grad(values, sizes) for name, values in targets.items()}
        anchors, labels = slice(mine.start, mine.stop), targets["labels"]
        with torch.no_grad():
            logs = {
                "chance": z.new_full((), self.chance(views, self.settings.sampler.views_per_subject) * len(mine)),
                "top1": (labels[nearest_other(z, anchors)] == labels[anchors]).sum(),
                "spread": unit(z).var(0, correction=0).sum() * len(mine),
            }
        return Loss(self.contrast(z, targets, anchors) * views, views, logs)

    def evaluate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        return self._validation.evaluate(model, device)

    def collapse(self, figures: Mapping[str, float]) -> str | None:
        if (spread := figures["spread"]) >= _COLLAPSED_SPREAD:
            return None
        return (
            f"all views map to nearly one point (spread {spread:.1e} of at most 1). "
            "Try a lower optim.lr or a longer warm-up."
        )

    @classmethod
    def trained_model(cls, saved: SavedModel) -> TrainedModel:
        model = ProjectionModel(saved.encoder(), len(saved.weights("head.")["2.bias"]))
        load_weights(model.head, saved.weights("head."), saved.path)
        return TrainedModel(model, saved.preprocessing)

"""Classification or regression on a label column, from scratch or from a trained encoder."""

import logging
import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pandas as pd
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from neurocl.augment.draw import Draw
from neurocl.config.settings import BelowOne, Fraction, PredictOptions, TaskSettings
from neurocl.data.prepare.source import open_source
from neurocl.data.sampling.sampler import Stream, random_for, shuffled_rows
from neurocl.data.splits import Splits
from neurocl.data.store import Store
from neurocl.data.store.batches import read_volumes
from neurocl.distributed.ranks import gather_lists, share
from neurocl.engine.task import Batch, Loss
from neurocl.errors import NeuroclError, some
from neurocl.models.heads.predictor import Predictor
from neurocl.models.inference import best_device, run_on_scans
from neurocl.models.saved.loading import SavedModel, load_weights
from neurocl.tasks.encoder_task import EncoderTask, EncoderTaskSettings
from neurocl.tasks.supervised.labels import Labels, find_classes
from neurocl.tasks.supervised.prediction import LabelModel, write_predictions

log = logging.getLogger(__name__)


class LabelOptions(TaskSettings):
    target: str = ""
    label_fraction: Fraction = 1.0
    labelled_subjects: PositiveInt | None = None
    label_smoothing: BelowOne = 0.0
    balance_classes: bool = False
    class_weights: tuple[PositiveFloat, ...] = ()
    mixup: NonNegativeFloat = 0.0
    top_k: Annotated[int, Field(ge=2)] = 2

    @model_validator(mode="after")
    def _check_alternatives(self) -> Self:
        if self.balance_classes and self.class_weights:
            raise ValueError("Set task.balance_classes or task.class_weights, not both")
        if self.labelled_subjects and self.label_fraction < 1:
            raise ValueError("Set task.labelled_subjects or task.label_fraction, not both")
        return self


class SupervisedOptions(LabelOptions):
    kind: Literal["auto", "classification", "regression"] = "auto"
    freeze_encoder: bool = False


class SupervisedSettings(EncoderTaskSettings):
    task: SupervisedOptions = SupervisedOptions()


def _read_labels(settings: Any, store: Store) -> Labels:
    if not settings.task.target:
        raise NeuroclError(f"Set task.target to a label of the store: {some(store.label_columns, 20) or 'none'}.")
    column = store.label(settings.task.target)
    return Labels(str(column.name), find_classes(column, settings.task.kind))


class Supervised(EncoderTask):
    Settings: ClassVar[type[EncoderTaskSettings]] = SupervisedSettings
    uses_labels = True
    result = "best"

    def __init__(self, settings: Any, store: Store) -> None:
        super().__init__(settings, store)
        self.labels = _read_labels(settings, store)
        self._truth = self.labels.encode(store.label(self.labels.target))
        self.train_rows, self.val_rows = self._choose_rows()
        self.steps_per_epoch = math.ceil(len(self.train_rows) / settings.train.batch_size)
        if self.labels.classes:
            self._prepare_classes(self.labels.classes)
        else:
            self._prepare_values()

    def _choose_rows(self) -> tuple[np.ndarray, np.ndarray]:
        target, scans, batch_size = self.labels.target, self.store.scans, self.settings.train.batch_size
        missing = np.isnan(self._truth)
        if missing.any():
            log.warning("%d of %d scans have no %s and are left out.", missing.sum(), len(scans), target)
        task, seed, strata = self.settings.task, self.settings.run.seed, self._truth if self.labels.classes else None
        splits = Splits.of(self.store).where(~missing)
        splits = splits.fraction(task.label_fraction, seed, strata).subjects(task.labelled_subjects, seed, strata)
        training, validation = splits.train, splits.val
        if len(np.unique(self._truth[training])) < 2:
            raise NeuroclError(
                f"The {len(training)} labelled training scans do not differ in {target}, so there is nothing to learn. "
                "Check task.target, task.label_fraction, task.labelled_subjects and the store's split."
            )
        if batch_size > len(training):
            raise NeuroclError(
                f"train.batch_size={batch_size} is more than the labelled training scans. "
                f"The nearest that works is {len(training)}."
            )
        if not len(validation) and not self.settings.data.splits:
            log.warning("No validation scan has %s, so the last checkpoint will be the result.", target)
        return training, validation

    def _prepare_values(self) -> None:
        task, values = self.settings.task, self._truth[self.train_rows]
        for key in ("label_smoothing", "balance_classes", "class_weights"):
            if getattr(task, key):
                raise NeuroclError(
                    f"task.{key} needs classes, and {task.target} is a value. Unset it, or see task.kind."
                )
        self.labels = replace(self.labels, mean=float(values.mean()), std=float(values.std()))
        self.metrics = {"val_mae": "min", "val_rmse": "min", "val_r2": "max"}
        self._constant = torch.zeros(1)
        log.info("Predicting %s as a value: mean %.4g, SD %.4g.", task.target, self.labels.mean, self.labels.std)

    def _prepare_classes(self, classes: list[str]) -> None:
        task, counts = self.settings.task, np.bincount(self._truth[self.train_rows].astype(int), minlength=len(classes))
        listed = some((f"{name} ({count} scans)" for name, count in zip(classes, counts, strict=True)), 20)
        log.info("Predicting %s as %d classes: %s.", task.target, len(classes), listed)
        if not counts.all():
            log.warning("These classes have no training scan: %s.", some(np.array(classes)[counts == 0]))
        if len(task.class_weights) not in (0, len(classes)):
            raise NeuroclError(f"task.class_weights needs one number for each class, in this order: {listed}.")
        weights = (counts > 0) / counts.clip(1) if task.balance_classes else task.class_weights or [1] * len(classes)
        self._class_weights = np.array(weights, float)
        self._constant = torch.tensor(np.log(self._soft_targets(counts[None] / counts.sum())[0] + 1e-9)).float()
        higher = ["accuracy", "auc", "f1", "precision", "recall"] + [f"top{task.top_k}"] * (task.top_k < len(classes))
        self.metrics = {f"val_{name}": "min" if name == "loss" else "max" for name in ("loss", *higher)}

    def _soft_targets(self, shares: np.ndarray) -> np.ndarray:
        """Smoothed and weighted `[N, classes]`. As in torch, the loss is divided by the batch's mean weight."""
        smoothing, weights = self.settings.task.label_smoothing, self._class_weights
        return ((1 - smoothing) * shares + smoothing / len(weights)) * weights / (shares @ weights).mean()

    def columns(self) -> list[str]:
        return [self.labels.target]

    def card(self) -> dict[str, Any]:
        return super().card() | {"labels": asdict(self.labels)}

    def build_model(self) -> nn.Module:
        return Predictor(self.build_encoder(), self.labels.outputs, self.settings.task.freeze_encoder)

    def initialise(self, model: Any, saved: SavedModel) -> set[str]:
        loaded = super().initialise(model, saved)
        before = (saved.card.model_extra or {}).get("labels", {})
        if (before.get("target"), before.get("classes")) == (self.labels.target, self.labels.classes):
            rest = {name: value for name, value in saved.weights().items() if not name.startswith("encoder.")}
            load_weights(model, rest, saved.path, absent=loaded)
            loaded |= rest.keys()
        elif self.settings.task.freeze_encoder:
            # The same 64 or so training views on every rank.
            device, slots = best_device(), range(min(self.settings.train.batch_size, 4))
            batches = (self.load(step, slots).map(lambda tensor: tensor.to(device)) for step in range(16))
            model.to(device).train().standardise(self.augment(batch).inputs["volumes"] for batch in batches)
            model.cpu()
        self.warn_if_seen(saved)
        return loaded

    def load(self, step: int, slots: range) -> Batch:
        seed, size, alpha = self.settings.run.seed, self.settings.train.batch_size, self.settings.task.mixup
        rows, mine = shuffled_rows(self.train_rows, size, seed, step), slice(slots.start, slots.stop)
        truth, volumes = self._truth[rows], read_volumes(self.store, rows[mine].tolist())
        if self.labels.classes:
            y = (truth[:, None] == np.arange(self.labels.outputs)).astype(float)
        else:
            y = (truth[:, None] - self.labels.mean) / self.labels.std
        if alpha:
            rng = random_for(seed, Stream.TASK, step)
            partners, blend = rng.permutation(size), rng.beta(alpha, alpha, (size, 1))
            y += blend * (y[partners] - y)
            others = read_volumes(self.store, rows[partners[mine]].tolist())
            volumes = volumes.float().lerp(others.float(), torch.tensor(blend[mine]).float().view(-1, 1, 1, 1, 1))
        targets = {"y": torch.tensor((self._soft_targets(y) if self.labels.classes else y)[mine]).float()}
        return Batch(rows[mine].tolist(), {"volumes": volumes}, targets, self.draws(step, slots))

    def draws(self, step: int, slots: range) -> list[Draw]:
        return self._draw_slots(step, slots)

    def _error(self, outputs: Tensor, y: Tensor) -> Tensor:
        return -(y * outputs.log_softmax(-1)).sum() if self.labels.classes else (outputs - y).square().sum()

    def chance(self, y: Tensor) -> Tensor:
        """The summed loss of the best prediction that ignores the scan."""
        self._constant = self._constant.to(y.device)
        return self._error(self._constant, y)

    def loss(self, outputs: Tensor, targets: dict[str, Tensor], step: int) -> Loss:
        y = targets["y"]
        return Loss(self._error(outputs, y), self.settings.train.batch_size, {"chance": self.chance(y)})

    def figures(self, truth: np.ndarray, outputs: np.ndarray) -> dict[str, float]:
        return {f"val_{name}": v for name, v in self.labels.figures(truth, outputs, self.settings.task.top_k).items()}

    def evaluate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        rows = self.val_rows
        if not len(rows):
            return {}
        mine = rows[share(len(rows))].tolist()
        parts = gather_lists([run_on_scans(model, self.store, mine, device)] if mine else [])
        return self.figures(self._truth[rows], torch.cat(parts).numpy())

    @classmethod
    def trained_model(cls, saved: SavedModel) -> LabelModel:
        model = Predictor(saved.untrained_encoder(), Labels(**saved.card["labels"]).outputs)
        load_weights(model, saved.weights(), saved.path)
        return LabelModel(model, saved)

    @classmethod
    def predict(cls, saved: SavedModel, source: Path, out: Path, options: PredictOptions) -> None:
        write_predictions(cls.trained_model(saved), saved, source, out, options.masks)

    @classmethod
    def strata(cls, settings: Any, store: Store) -> np.ndarray:
        labels = _read_labels(settings, store)
        truth = labels.encode(store.label(labels.target))
        return truth if labels.classes else 0 * truth

    @classmethod
    def cases(cls, saved: SavedModel, store: Store, rows: np.ndarray) -> pd.DataFrame:
        return cls.trained_model(saved).cases(store, rows)

    @classmethod
    def report(cls, saved: SavedModel, store: Store, out: Path, targets: Sequence[str], include_seen: bool) -> None:
        from neurocl.tasks.supervised.report import report_labels

        report_labels(cls.trained_model(saved), saved, store, out, targets, include_seen)

    @classmethod
    def explain(cls, saved: SavedModel, source: Path, out: Path, masks: Path | None) -> None:
        from neurocl.evaluation.head.saliency import write_maps

        model, network = cls.trained_model(saved), saved.card.encoder
        with open_source(source, saved.preprocessing, masks, saved.card.usual) as store:
            table = model.table(store, model.outputs(store, range(len(store))), saved.card, source)
            write_maps(model.network, store, table, out, bool(network and network.settings.get("skip_background")))

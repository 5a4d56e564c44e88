"""Segmentation: training on lesion-balanced patches, validation on whole scans."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
import torch
from monai.losses import DiceLoss
from pydantic import Field, PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from neurocl.augment.apply import augment_with_labels
from neurocl.augment.draw import draw_view
from neurocl.augment.settings import AugmentSettings, Transform
from neurocl.config.settings import BelowOne, Probability, Settings, TaskSettings
from neurocl.data.prepare.source import open_source
from neurocl.data.sampling.patches import Patches
from neurocl.data.sampling.sampler import Stream, random_for, shuffled_rows
from neurocl.data.splits import assign_splits
from neurocl.data.store import Store
from neurocl.data.store.native import mask_path, native_labels, write_native_mask
from neurocl.distributed.ranks import gather_lists, share
from neurocl.engine.task import Batch, Loss, Task
from neurocl.errors import NeuroclError
from neurocl.evaluation.metrics.lesions import dice_by_label, mean_of_defined
from neurocl.models.encoders.settings import encoder_kind
from neurocl.models.inference import best_device
from neurocl.models.saved.card import NetworkCard
from neurocl.models.saved.loading import SavedModel, open_trusted
from neurocl.models.saved.transfer import take_part
from neurocl.models.segmentation.inference import Ensemble, SegmenterCard, WholeScans, segmenter_card
from neurocl.models.segmentation.settings import NETWORKS, AnySegmenter
from neurocl.tasks.segmentation import Prediction
from neurocl.tasks.segmentation.sides import sided_pairs

log = logging.getLogger(__name__)

FOLDS = 5
_MOST_LOGGED_LABELS = 8
_SCANS_FOR_SIDES = 16


class SegmentationOptions(TaskSettings):
    patch: tuple[PositiveInt, PositiveInt, PositiveInt] = (96, 96, 96)
    lesion_probability: Probability = 2 / 3
    loss: Literal["dice", "dice_ce"] = "dice_ce"
    fold: Annotated[int, Field(ge=0, lt=FOLDS)] | None = None
    overlap: BelowOne = 0.25
    mirror: bool = False
    swap_labels: tuple[tuple[PositiveInt, PositiveInt], ...] = ()


class SegmentationSettings(Settings):
    task: SegmentationOptions = SegmentationOptions()
    model: AnySegmenter
    augment: AugmentSettings = AugmentSettings()

    @model_validator(mode="after")
    def _check_flips(self) -> Self:
        if self.task.mirror and not self.augment.flip.probability:
            raise ValueError("task.mirror needs a model that trains on flips. Set augment.flip.probability=0.5")
        swapped = [value for pair in self.task.swap_labels for value in pair]
        if len(set(swapped)) != len(swapped):
            raise ValueError("task.swap_labels names a label twice. Give distinct pairs, as in [[17, 53], [18, 54]]")
        return self


def split_rows(store: Store, fold: int | None) -> tuple[np.ndarray, np.ndarray]:
    """The training and validation rows that have a segmentation. Folds divide both splits anew, and never `test`."""
    pool = store.rows("train", "val")
    rows = pool[[store.has_segmentation(row) for row in pool]] if len(pool) else pool
    if not len(rows):
        raise NeuroclError(
            f"{store.path} has no training scan with a segmentation. Prepare a Decathlon or nnU-Net folder, "
            "or a manifest with a `segmentation` column."
        )
    if len(rows) < len(pool):
        log.warning("%d of %d scans have no segmentation and are left out.", len(pool) - len(rows), len(pool))
    scans = store.scans.iloc[rows]
    if fold is None:
        held_out = (scans["split"] == "val").to_numpy()
    else:
        folds = assign_splits(scans["subject"], {str(index): 1 / FOLDS for index in range(FOLDS)})
        if len(folds) < FOLDS:
            raise NeuroclError(f"task.fold needs {FOLDS} subjects outside the test split; there are {len(folds)}.")
        held_out = (scans["subject"].map(folds) == str(fold)).to_numpy()
    if held_out.all():
        raise NeuroclError(f"In {store.path} only validation scans have a segmentation. Set task.fold, or split anew.")
    return rows[~held_out], rows[held_out]


class Segmentation(Task):
    Settings = SegmentationSettings
    Prediction = Prediction
    uses_labels = True

    def __init__(self, settings: SegmentationSettings, store: Store) -> None:
        super().__init__(settings, store)
        task = settings.task
        self.metrics = {"val_dice": "max"}
        self.train_rows, self.val_rows = split_rows(store, task.fold)
        self.steps_per_epoch = math.ceil(len(self.train_rows) / settings.train.batch_size)
        settings.model.check_patch(task.patch)
        self.segmenter = SegmenterCard(
            settings=settings.model,
            channels=len(store.preprocessing.channels),
            values=sorted({0, *store.label_values}),
            names=store.label_names,
            **task.model_dump(include={"patch", "overlap", "mirror", "swap_labels"}),
        )
        self._check_labels()
        self._augment = settings.augment
        if settings.augment.flip.probability:
            self._avoid_confusing_flips()
        self._patches = Patches(store, task.patch, task.lesion_probability)
        # Without cross-entropy, only the background's Dice can punish a false lesion in an empty patch.
        self._dice = DiceLoss(include_background=task.loss == "dice", to_onehot_y=True, softmax=True, reduction="none")

    def _check_labels(self) -> None:
        values, swapped = self.segmenter.values, {value for pair in self.settings.task.swap_labels for value in pair}
        if len(values) < 2:
            raise NeuroclError(f"Every segmentation in {self.store.path} is empty, so there is nothing to learn.")
        if unknown := swapped - set(values):
            raise NeuroclError(f"task.swap_labels names {sorted(unknown)}, and the store's labels are {values[1:]}.")

    def _avoid_confusing_flips(self) -> None:
        swapped = {value for pair in self.settings.task.swap_labels for value in pair}
        rows = self.train_rows[:: math.ceil(len(self.train_rows) / _SCANS_FOR_SIDES)]
        if pairs := [pair for pair in sided_pairs(map(self.store.segmentation, rows)) if not swapped & set(pair)]:
            log.warning(
                "Flips and task.mirror are switched off, because the labels %d and %d look like left and right. "
                "To flip, give such pairs in task.swap_labels.",
                *pairs[0],
            )
            self._augment = self._augment.model_copy(update={"flip": Transform()})
            self.segmenter.mirror = False

    def build_model(self) -> nn.Module:
        return self.segmenter.build()

    def initialise(self, model: nn.Module, saved: SavedModel) -> set[str]:
        if "segmenter" in saved.card:
            theirs, ours = segmenter_card(saved).values, self.segmenter.values
            if theirs == ours:
                return take_part(model, "", saved, self.channels)
            if not saved.card.encoder:
                raise NeuroclError(f"{saved.path} predicts the labels {theirs}, and the store has {ours}.")
            log.warning("%s predicts the labels %s, not %s: only its encoder is taken.", saved.path, theirs, ours)
        return super().initialise(model, saved)

    def load(self, step: int, slots: range) -> Batch:
        settings, seed = self.settings, self.settings.run.seed
        rows = shuffled_rows(self.train_rows, settings.train.batch_size, seed, step)[slots.start : slots.stop].tolist()
        volumes, classes, draws = [], [], []
        for slot, row in zip(slots, rows, strict=True):
            voxels, labels = self._patches.draw(row, random_for(seed, Stream.TASK, step, slot))
            rng, spacing = random_for(seed, Stream.VIEW, step, slot), self.store.preprocessing.spacing
            draw = draw_view(self._augment, rng, settings.task.patch, spacing, int(rng.integers(1 << 30)))
            indices = np.searchsorted(self.segmenter.values, labels)
            if draw.mirrors:
                indices = np.take(self.segmenter.mirrored_classes(), indices)
            volumes.append(torch.from_numpy(voxels))
            classes.append(torch.from_numpy(indices.astype(np.int32)))
            draws.append(draw)
        return Batch(rows, {"volumes": torch.stack(volumes)}, {"classes": torch.stack(classes)}, draws)

    def augment(self, batch: Batch) -> Batch:
        spacing = self.store.preprocessing.spacing
        volumes, classes = augment_with_labels(batch.inputs["volumes"], batch.targets["classes"], batch.draws, spacing)
        assert classes is not None
        return replace(batch, inputs={"volumes": volumes}, targets={"classes": classes.long()})

    def loss(self, outputs: Tensor, targets: dict[str, Tensor], step: int) -> Loss:
        """Dice is of each patch by itself, since one over the batch would change with the ranks and chunks."""
        total = dice = self._dice(outputs, targets["classes"][:, None]).flatten(1).mean(1).sum()
        if self.settings.task.loss == "dice_ce":
            total = dice + functional.cross_entropy(outputs, targets["classes"], reduction="none").mean((1, 2, 3)).sum()
        return Loss(total, self.settings.train.batch_size, {"dice_loss": dice})

    def evaluate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        values, mine = np.array(self.segmenter.values), []
        for row in self.val_rows[share(len(self.val_rows))]:
            classes = self.segmenter.probabilities(model, self.store.voxels(row), device).max(0).indices.cpu().numpy()
            mine.append(dice_by_label(self.store.segmentation(row), values[classes], self.segmenter.values))
        cases = gather_lists(mine)
        figures = {"val_dice": mean_of_defined(mean_of_defined(case.values()) for case in cases)}
        if 1 < len(values[1:]) <= _MOST_LOGGED_LABELS:
            figures |= {f"val_dice_{value}": mean_of_defined(case[value] for case in cases) for value in values[1:]}
        defined = {name: figure for name, figure in figures.items() if not math.isnan(figure)}
        return defined | {"val_cases": len(cases)} if cases else {}

    def card(self) -> dict[str, Any]:
        segmenter = self.segmenter
        card: dict[str, Any] = {
            "segmenter": segmenter.model_dump(mode="json", exclude={"settings": {"init_from", "init_epoch", "trust"}})
        }
        if segmenter.settings.name not in NETWORKS:
            of_encoder = encoder_kind(segmenter.settings.name).model_fields
            settings = {key: value for key, value in segmenter.settings.architecture().items() if key in of_encoder}
            card["encoder"] = NetworkCard(settings=settings, channels=self.channels, shape=segmenter.patch)
        return card

    @classmethod
    def trained_model(cls, saved: SavedModel) -> WholeScans:
        return WholeScans(saved)

    @classmethod
    def predict(cls, saved: SavedModel, source: Path, out: Path, options: Any) -> None:
        others = [open_trusted(path, saved.trusted) for path in options.ensemble or ()]
        models = Ensemble([saved, *others], best_device())
        with open_source(source, saved.preprocessing, options.masks) as store:
            paths = [mask_path(store, row, out) for row in range(len(store))]
            for row, scan in enumerate(store.scans["path"]):
                labels = native_labels(store, row, models.probabilities(store.voxels(row), scan), models.card.values)
                write_native_mask(store, row, labels, out)
                log.info("%d/%d %s%s", row + 1, len(paths), paths[row], "" if labels.any() else " (empty)")

    @classmethod
    def report(cls, saved: SavedModel, store: Store, out: Path, targets: Sequence[str], include_seen: bool) -> None:
        from neurocl.evaluation.segmentation.report import report_segmentation

        if targets:
            raise NeuroclError(f"--target does not apply to a {saved.card.task} model.")
        print(*report_segmentation(saved, store, out, include_seen), sep="\n")

"""Validation of pretraining on views that depend on the store alone, so that figures compare across runs."""

import logging
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neurocl.augment.apply import augment
from neurocl.augment.draw import draw_view
from neurocl.augment.settings import AugmentSettings
from neurocl.data.sampler import Stream, random_for
from neurocl.distributed.ranks import gather_lists, share
from neurocl.losses.contrastive import unit
from neurocl.models.inference import read_volumes

if TYPE_CHECKING:
    from neurocl.tasks.contrastive import Contrastive

log = logging.getLogger(__name__)

BATCH_VIEWS = 50
_MILD = AugmentSettings(preset="mild")


class FixedViews:
    """Two mild views of each held-out subject, from two visits where there are two."""

    def __init__(self, task: "Contrastive", scans: pd.DataFrame) -> None:
        self._task, per_batch = task, BATCH_VIEWS // 2
        subjects = random_for(0, Stream.VALIDATION).permutation(scans["subject"].unique().tolist())
        whole_batches = min(len(subjects) // per_batch, task.settings.task.validation_batches)
        self._rows: list[int] = []
        if len(subjects) < 2:
            log.warning("The store has fewer than 2 validation subjects, so nothing is validated.")
            return
        for subject in subjects[: whole_batches * per_batch or None]:
            own = scans[scans["subject"] == subject]
            visits = own.drop_duplicates("session").index
            self._rows += np.resize(visits if len(visits) > 1 else own.index, 2).tolist()

    def _embed(self, model: Any, slots: range, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        task, spacing = self._task, self._task.store.preprocessing.spacing
        draws = [draw_view(_MILD, random_for(0, Stream.VALIDATION, slot), task.shape, spacing) for slot in slots]
        volumes = read_volumes(task.store, [self._rows[slot] for slot in slots]).to(device)
        features = model.encoder(augment(volumes, draws, spacing, task.settings.model.skip_background))
        return [(features.cpu(), model.head(features).cpu())]

    def evaluate(self, model: Any, device: torch.device) -> dict[str, float]:
        if not self._rows:
            return {}
        task, mine = self._task, share(len(self._rows))
        size = task.settings.train.chunk_size or len(share(task.settings.train.batch_size))
        parts = [
            part for start in range(0, len(mine), size) for part in self._embed(model, mine[start:][:size], device)
        ]
        features, z = (torch.cat(column) for column in zip(*gather_lists(parts), strict=True))
        targets = task.targets(self._rows, [slot // 2 for slot in range(len(self._rows))])
        batches = [slice(start, start + BATCH_VIEWS) for start in range(0, len(z), BATCH_VIEWS)]
        losses = [task.contrast(z[batch], {name: v[batch] for name, v in targets.items()}) for batch in batches]
        # Retrieval is of the features that users get: each first view among all second views, and the reverse.
        cosines, subjects = unit(features[::2]) @ unit(features[1::2]).T, torch.arange(len(z) // 2)
        hits = torch.cat([cosines.argmax(0), cosines.argmax(1)]) == subjects.repeat(2)
        return {
            "val_loss": float(torch.stack(losses).mean()),
            "val_chance": task.chance(min(len(z), BATCH_VIEWS), 2),
            "val_top1": float(hits.float().mean()),
            "val_gallery": len(subjects),
        }

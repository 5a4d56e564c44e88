"""Validation of pretraining on views that depend on the store alone, so that figures compare across runs."""

import logging
import math
from abc import abstractmethod
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from neurocl.data.sampling.sampler import Stream, random_for
from neurocl.data.store.batches import read_volumes
from neurocl.distributed.ranks import gather_lists, on_leaders, share
from neurocl.errors import NeuroclError
from neurocl.evaluation.encoder.features import mild_views
from neurocl.losses.contrastive import mutual_top1
from neurocl.models.inference import run_on_scans
from neurocl.tasks.encoder_task import EncoderTask

log = logging.getLogger(__name__)

BATCH_VIEWS = 50
MAX_PROBE_SUBJECTS = {"train": 400, "val": 200}


class Contrasting(EncoderTask):
    """What validation needs of a contrastive task."""

    @abstractmethod
    def targets(self, rows: list[int], subjects: list[int]) -> dict[str, Tensor]: ...

    @abstractmethod
    def contrast(self, z: Tensor, targets: dict[str, Tensor]) -> Tensor: ...

    @abstractmethod
    def chance(self, views: int, views_per_subject: int) -> float: ...


class LabelProbe:
    """`task.probe`: a linear probe, fitted on training subjects and scored on validation subjects, a scan of each."""

    def __init__(self, task: EncoderTask, column: str, held_out: pd.Index) -> None:
        # scikit-learn takes a second to import, and most runs need none of it.
        from neurocl.evaluation.encoder.targets import read_target

        store, scans = task.store, []
        try:
            for split, rows in (("train", task.train_rows), ("val", held_out)):
                labelled = store.scans["subject"].iloc[rows][store.label(column).iloc[rows].notna()]
                scans.append(
                    labelled.drop_duplicates().sample(frac=1, random_state=0).index[: MAX_PROBE_SUBJECTS[split]]
                )
            rows = np.concatenate(scans)
            self._target = target = read_target(store, column, rows, rows)
        except NeuroclError as error:
            raise NeuroclError(f"task.probe={column}: {error}") from None
        self._store, self._rows = store, rows[target.usable]
        self._fits = np.isin(self._rows, scans[0])
        for split, part in (("training", self._fits), ("validation", ~self._fits)):
            if len(set(target.y[part])) < 2:
                raise NeuroclError(
                    f"task.probe={column} needs at least two different values among the {split} subjects."
                )
        self.metric = "val_probe_auc" if target.classes else "val_probe_mae"

    def _score(self, features: np.ndarray) -> float:
        from neurocl.evaluation.encoder.probes import fit_probes
        from neurocl.evaluation.metrics.scores import probe_scores

        if not np.isfinite(features).all():
            return math.nan
        fits, y = self._fits, self._target.y
        fit = fit_probes(features[fits], y[fits], self._rows[fits], features[~fits], len(self._target.classes))
        scores = probe_scores(y[~fits], fit.linear[None], np.full((1, len(fit.linear)), 1 / len(fit.linear)))
        return float(scores[self.metric.removeprefix("val_probe_")][0])

    def evaluate(self, encoder: Any, device: torch.device) -> dict[str, float]:
        mine = self._rows[share(len(self._rows))].tolist()
        features = torch.cat(gather_lists([run_on_scans(encoder, self._store, mine, device)] if mine else []))
        # Fitted once, since ranks with different thread counts could round differently and then disagree on a stop.
        return {self.metric: on_leaders(lambda: self._score(features.numpy()))}


class FixedViews:
    """Two mild views of each held-out subject, from two visits where there are two."""

    def __init__(self, task: Contrasting, scans: pd.DataFrame) -> None:
        self._task, per_batch = task, BATCH_VIEWS // 2
        subjects = random_for(0, Stream.VALIDATION).permutation(scans["subject"].unique().tolist())
        whole_batches = min(len(subjects) // per_batch, task.settings.task.validation_batches)
        self._rows: list[int] = []
        self._probe = LabelProbe(task, column, scans.index) if (column := task.settings.task.probe) else None
        if self._probe:
            task.metrics = {**task.metrics, self._probe.metric: "min" if self._probe.metric.endswith("mae") else "max"}
        if len(subjects) < 2:
            log.warning("The store has fewer than 2 validation subjects, so nothing is validated.")
            return
        for subject in subjects[: whole_batches * per_batch or None]:
            own = scans[scans["subject"] == subject]
            visits = own.drop_duplicates("session").index
            self._rows += np.resize(visits if len(visits) > 1 else own.index, 2).tolist()

    def _embed(self, model: Any, slots: range, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        task, spacing = self._task, self._task.store.preprocessing.spacing
        volumes = read_volumes(task.store, [self._rows[slot] for slot in slots]).to(device)
        features = model.encoder(mild_views(volumes, slots, spacing, task.keeps_background))
        return [(features.cpu(), model.project(features).cpu())]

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
        return {
            "val_loss": float(torch.stack(losses).mean()),
            "val_chance": task.chance(min(len(z), BATCH_VIEWS), 2),
            "val_top1": mutual_top1(features),
            "val_gallery": len(z) // 2,
            **(self._probe.evaluate(model.encoder, device) if self._probe else {}),
        }

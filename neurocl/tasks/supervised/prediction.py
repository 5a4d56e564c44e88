"""`neurocl predict` for models of classes or values."""

import logging
from pathlib import Path

import numpy as np
from torch import Tensor, nn

from neurocl.data.prepare.source import open_source
from neurocl.data.store import Store
from neurocl.data.tables.files import column_named, write_table
from neurocl.errors import NeuroclError
from neurocl.models.inference import best_device, run_on_scans
from neurocl.models.saved.loading import SavedModel
from neurocl.models.trained import TrainedModel
from neurocl.tasks.supervised.labels import Labels

log = logging.getLogger(__name__)


class LabelModel(TrainedModel):
    """Gives logits `[B, len(classes)]`, or where `classes` is None a value `[B, 1]` in the label's unit."""

    def __init__(self, network: nn.Module, saved: SavedModel) -> None:
        super().__init__(network, saved.preprocessing)
        self._labels = Labels(**saved.card["labels"])
        self.classes = self._labels.classes

    def forward(self, volumes: Tensor) -> Tensor:
        return self.network(volumes) * self._labels.std + self._labels.mean


def _report_test_scans(labels: Labels, store: Store, outputs: np.ndarray, seen: set[str]) -> None:
    truth = labels.encode(store.label(labels.target))
    if rows := [row for row in store.rows("test") if not np.isnan(truth[row]) and store.digest(row) not in seen]:
        figures = "  ".join(f"{name} {v:.4g}" for name, v in labels.figures(truth[rows], outputs[rows]).items())
        log.info("On the %d labelled test scans that the model was not trained on: %s", len(rows), figures)


def write_predictions(model: nn.Module, saved: SavedModel, source: Path, out: Path, masks: Path | None) -> None:
    labels, device, file = Labels(**saved.card["labels"]), best_device(), out / "predictions.tsv"
    with open_source(source, saved.preprocessing, masks) as store:
        outputs = run_on_scans(model.to(device).eval(), store, range(len(store)), device).numpy()
        for path in store.scans["path"][~np.isfinite(outputs).all(1)]:
            raise NeuroclError(f"The output for {path} is not finite. Use an earlier checkpoint than {saved.path}.")
        out.mkdir(parents=True, exist_ok=True)
        write_table(store.scans[["path", "subject", "session"]].join(labels.table(outputs)), file)
        log.info("Wrote the predicted %s of %d scans to %s.", labels.target, len(store), file)
        if column_named(store.scans, labels.target):
            _report_test_scans(labels, store, outputs, set(saved.card.seen.scans))

"""`neurocl predict` for models of classes or values."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from torch import Tensor, nn

from neurocl.data.prepare.source import open_source
from neurocl.data.store import Store
from neurocl.data.tables.files import column_named, write_table
from neurocl.evaluation.exposure import HELD_OUT, exposures, provenance
from neurocl.models.inference import best_device, require_finite, run_on_scans
from neurocl.models.saved.card import ModelCard
from neurocl.models.saved.loading import SavedModel
from neurocl.models.trained import TrainedModel
from neurocl.storage.outputs import published, reserve
from neurocl.tasks.supervised.labels import Labels

log = logging.getLogger(__name__)


class LabelModel(TrainedModel):
    """Gives logits `[B, len(classes)]`, or where `classes` is None a value `[B, 1]` in the label's unit."""

    def __init__(self, network: nn.Module, saved: SavedModel) -> None:
        super().__init__(network, saved.preprocessing)
        self.labels = Labels(**saved.card["labels"])
        self.classes = self.labels.classes

    def forward(self, volumes: Tensor) -> Tensor:
        return self.network(volumes) * self.labels.std + self.labels.mean

    def outputs(self, store: Store, rows: Sequence[int]) -> np.ndarray:
        """Logits or standardised values."""
        device = best_device()
        return require_finite(run_on_scans(self.network.to(device).eval(), store, rows, device), store, rows).numpy()

    def truth(self, store: Store) -> pd.Series:
        """Each scan's label, spelt as predictions are; NaN where it has none."""
        if not column_named(store.scans, self.labels.target):
            return pd.Series(np.nan, store.scans.index, name="truth")
        return self.labels.spelt(store.label(self.labels.target)).rename("truth")

    def table(self, store: Store, outputs: np.ndarray, card: ModelCard, source: Path) -> pd.DataFrame:
        """What predictions.tsv holds."""
        parts = self.labels.table(outputs), self.truth(store), provenance(store, card, source)
        return pd.concat([store.scans[["path", "subject", "session"]], *parts], axis=1)

    def cases(self, store: Store, rows: np.ndarray) -> pd.DataFrame:
        predicted = self.labels.table(self.outputs(store, rows.tolist())).set_index(rows)
        return self.truth(store)[rows].to_frame().join(predicted)


def _report_test_scans(labels: Labels, table: pd.DataFrame, outputs: np.ndarray, is_held_out: pd.Series) -> None:
    truth, is_test = labels.encode(table["truth"]), table["split"] == "test"
    scored = (is_test & is_held_out & ~np.isnan(truth)).to_numpy()
    if scored.any():
        figures = "  ".join(f"{name} {v:.4g}" for name, v in labels.figures(truth[scored], outputs[scored]).items())
        log.info("On the %d labelled test scans that the model was not trained on: %s", scored.sum(), figures)
    counts = {
        "Of those, scans of subjects that it saw without labels": scored & (table["seen"] == "without labels"),
        "Test scans not scored, as their labels may have shaped the model": is_test & ~is_held_out,
        "Test scans not scored, as their label is missing or new to the model": is_test & is_held_out & ~scored,
    }
    for text, scans in counts.items():
        if scans.any():
            log.info("%s: %d.", text, scans.sum())


def write_predictions(model: LabelModel, saved: SavedModel, source: Path, out: Path, masks: Path | None) -> None:
    labels, file = model.labels, out / "predictions.tsv"
    reserve([file])
    with open_source(source, saved.preprocessing, masks, saved.card.usual) as store:
        outputs = model.outputs(store, range(len(store)))
        table = model.table(store, outputs, saved.card, source)
        write_table(table, file)
        log.info("Wrote the predicted %s of %d scans to %s.", labels.target, len(store), published(file))
        if table["truth"].notna().any():
            _report_test_scans(labels, table, outputs, exposures(store, saved.card).isin(HELD_OUT))

"""`neurocl predict` for segmenters."""

import logging
from functools import reduce
from operator import or_
from pathlib import Path

import numpy as np
import pandas as pd

from neurocl.data.prepare.source import open_source
from neurocl.data.store import Store
from neurocl.data.store.native import native_labels, reserve_masks, write_native_mask
from neurocl.data.tables.files import write_table
from neurocl.evaluation.exposure import provenance
from neurocl.evaluation.metrics.lesions import dice_by_label, mean_of_defined
from neurocl.models.inference import best_device
from neurocl.models.saved.loading import SavedModel, open_trusted
from neurocl.models.segmentation.inference import Ensemble, SegmenterCard
from neurocl.storage.outputs import published, reserve
from neurocl.tasks.segmentation import Prediction

log = logging.getLogger(__name__)


def write_masks(saved: SavedModel, source: Path, out: Path, options: Prediction) -> None:
    others = [open_trusted(path, saved.trusted) for path in options.ensemble or ()]
    models = Ensemble([saved, *others], best_device())
    with open_source(source, saved.preprocessing, options.masks, saved.card.usual) as store:
        paths = reserve_masks(store, out)
        reserve([out / "predictions.tsv"])
        table = store.scans[["path", "subject", "session"]].assign(prediction=[str(p.relative_to(out)) for p in paths])
        table = table.assign(truth=store.scans.get("segmentation", ""), dice=np.nan)
        for row, scan in enumerate(store.scans["path"]):
            probabilities = models.probabilities(store.voxels(row), scan)
            labels = native_labels(store, row, probabilities, models.card.values)
            write_native_mask(store, row, labels, out)
            if store.has_segmentation(row):
                table.loc[row, "dice"] = mean_of_defined(stored_dice(models.card, store, row, probabilities).values())
            log.info("%d/%d %s%s", row + 1, len(paths), published(paths[row]), "" if labels.any() else " (empty)")
        seen = reduce(or_, (other.card.seen for other in others), saved.card.seen)
        card = saved.card.model_copy(update={"seen": seen})
        write_table(table.join(provenance(store, card, source)), out / "predictions.tsv")


def stored_dice(card: SegmenterCard, store: Store, row: int, probabilities: np.ndarray) -> dict[int, float]:
    """For each label, on the store's grid."""
    predicted = np.take(card.values, probabilities.argmax(0))
    return dice_by_label(card.relabelled(store.segmentation(row)), predicted, card.values)


def dice_table(saved: SavedModel, store: Store, rows: np.ndarray) -> pd.DataFrame:
    """Where both the scan and the prediction are empty, `dice` is 1, so that every model has a score for every scan."""
    model, cases = Ensemble([saved], best_device()), []
    for row in rows.tolist():
        probabilities = model.probabilities(store.voxels(row), store.scans["path"].iloc[row])
        dice = stored_dice(model.card, store, row, probabilities)
        cases.append({"dice": mean_of_defined(dice.values())} | {f"dice_{value}": own for value, own in dice.items()})
    return pd.DataFrame(cases, rows).fillna({"dice": 1.0})

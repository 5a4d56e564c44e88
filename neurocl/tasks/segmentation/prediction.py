"""`neurocl predict` for segmenters."""

import logging
from pathlib import Path

from neurocl.data.prepare.source import open_source
from neurocl.data.store.native import mask_path, native_labels, write_native_mask
from neurocl.models.inference import best_device
from neurocl.models.saved.loading import SavedModel, open_trusted
from neurocl.models.segmentation.inference import Ensemble
from neurocl.tasks.segmentation import Prediction

log = logging.getLogger(__name__)


def write_masks(saved: SavedModel, source: Path, out: Path, options: Prediction) -> None:
    others = [open_trusted(path, saved.trusted) for path in options.ensemble or ()]
    models = Ensemble([saved, *others], best_device())
    with open_source(source, saved.preprocessing, options.masks) as store:
        paths = [mask_path(store, row, out) for row in range(len(store))]
        for row, scan in enumerate(store.scans["path"]):
            labels = native_labels(store, row, models.probabilities(store.voxels(row), scan), models.card.values)
            write_native_mask(store, row, labels, out)
            log.info("%d/%d %s%s", row + 1, len(paths), paths[row], "" if labels.any() else " (empty)")

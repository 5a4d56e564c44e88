"""The figures of one case, measured on the scan's own grid."""

import logging
from typing import Any

import numpy as np

from neurocl.data.images.reader import UnusableScan, Volume
from neurocl.data.images.resampling import Grid, resample, resample_labels
from neurocl.data.images.volumes import read_header, read_volume, read_voxels
from neurocl.data.preprocessing import modality_of
from neurocl.data.store import Store
from neurocl.data.store.native import native_labels
from neurocl.evaluation.metrics.lesions import (
    dice_by_label,
    lesion_measures,
    mean_of_defined,
    millilitres,
    pet_measures,
)
from neurocl.evaluation.metrics.surfaces import surface_measures
from neurocl.models.segmentation.inference import SegmenterCard

log = logging.getLogger(__name__)


def pet_channel(store: Store) -> str | None:
    """The first channel that is named as PET and kept in its own units."""
    pairs = zip(store.preprocessing.channels, store.preprocessing.normalisation, strict=True)
    return next((name for name, method in pairs if method == "none" and modality_of(name) == "PET"), None)


def _read_sources(store: Store, row: int, pet: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The true labels and the SUV from their files, on the first channel's grid. Raises `UnusableScan`."""
    grid, paths = Grid(*store.source_grid(row)), store.source_paths(row)
    array, affine = read_volume(paths["segmentation"])
    truth = array.round().astype(np.int32)
    if truth.shape != grid.shape or not np.allclose(affine, grid.affine, atol=1e-3):
        truth = resample_labels(Volume(truth, affine), grid, np.unique(truth).tolist())
    if pet is None:
        return truth, None
    in_same_file = [name for name in store.preprocessing.channels if paths[name] == paths[pet]]
    header = read_header(paths[pet], len(in_same_file))
    suv = Volume(read_voxels(paths[pet], header)[in_same_file.index(pet)], header.affine)
    return truth, resample(suv, grid, smooth=False)


def _with_mean(name: str, by_label: dict[int, float]) -> dict[str, float]:
    return {name: mean_of_defined(by_label.values())} | {f"{name}_{value}": own for value, own in by_label.items()}


def measure_case(store: Store, row: int, probabilities: np.ndarray, card: SegmenterCard) -> dict[str, Any]:
    """The figures of `probabilities [K, X, Y, Z]` on the store's grid."""
    pet, values = pet_channel(store), card.values
    try:
        truth, suv = _read_sources(store, row, pet)
        grid, affine, predicted = "source", store.source_grid(row)[1], native_labels(store, row, probabilities, values)
    except UnusableScan as error:
        log.warning("%s. This case is measured on the store's grid instead.", error)
        truth, grid, affine = store.segmentation(row), "store", store.affine(row)
        suv = store.voxels(row)[store.preprocessing.channels.index(pet)] if pet else None
        predicted = np.take(values, probabilities.argmax(0))
    truth = card.relabelled(truth)
    dice = dice_by_label(truth, predicted, sorted({*values, *store.label_values} - card.relabelling.keys()))
    figures: dict[str, Any] = {"grid": grid} | _with_mean("dice", dice)
    figures |= lesion_measures(truth > 0, predicted > 0, affine)
    if suv is not None:
        true, given = (pet_measures(labels > 0, suv, affine) for labels in (truth, predicted))
        for name in true:
            figures |= {f"{name}_true": true[name], f"{name}_predicted": given[name]}
    tolerance = store.preprocessing.spacing
    surfaces = {value: surface_measures(truth == value, predicted == value, affine, tolerance) for value in dice}
    for name in ("hd95", "surface_dice"):
        figures |= _with_mean(name, {value: own[name] for value, own in surfaces.items()})
    return figures | {"volume_true_ml": millilitres(int(np.count_nonzero(truth)), affine)}

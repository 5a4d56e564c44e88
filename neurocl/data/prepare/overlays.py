"""Masks and segmentations: reading them, and asking whether they can be what they are given as."""

import nibabel as nib
import numpy as np

from neurocl.data.images.reader import UnusableScan, Volume
from neurocl.data.images.resampling import Grid, resample_labels, to_ras
from neurocl.data.images.volumes import read_header, read_voxels
from neurocl.data.prepare.heads import mask_on
from neurocl.data.prepare.plausibility import flatness

MAX_LABELS = 4096


def _is_bare(affine: np.ndarray) -> bool:
    """As a script leaves it that saves an array with `np.eye(4)`."""
    return bool(np.allclose(np.abs(affine), np.eye(4)))


def read_overlay(path: str, role: str, scan: Grid, doubts: list[str]) -> Volume:
    """`scan` is the grid of the image's file."""
    header = read_header(path)
    if (
        header.shape == scan.shape
        and _is_bare(header.affine)
        and not np.allclose(header.affine, scan.affine, atol=0.01)
    ):
        raise UnusableScan(path, "has its scan's shape but has lost the affine; save it with the scan's")
    volume = to_ras(Volume(read_voxels(path, header)[0], header.affine))
    doubts += [f"{role}: {doubt}" for doubt in header.doubts]
    return volume


def inside_of(mask: Volume, image: Volume, path: str) -> np.ndarray:
    if not (inside := mask_on(mask, image)).any():
        raise UnusableScan(path, "does not overlap the scan" if mask.array.max() > 0 else "empty: no voxel is above 0")
    return inside


def doubts_of_mask(mask: Volume, inside: np.ndarray, tissue: np.ndarray) -> list[str]:
    """`inside` is the mask on the grid of the scan's `tissue`."""
    if (mask.array > 0).mean() > 0.9:
        return ["the mask is above 0 nearly everywhere, so it may not be a brain mask"]
    if (air := 1 - tissue[inside].mean()) > 0.5:
        return [f"the mask lies on air, so it may be inverted or another scan's: {air:.0%}"]
    if (share := inside.sum() / tissue.sum()) < 0.05:
        return [f"the mask is too small for a brain, as a share of the head: {share:.1%}"]
    return []


def _whole_numbers(path: str, array: np.ndarray) -> list[int]:
    """Labels that were scaled into bytes come back a little off, but each as one value."""
    found = np.unique(array)
    values, off = np.unique(found.round()), np.abs(found - found.round()).max()
    if off > (0.3 if len(values) == len(found) > 2 else 0.02) or values[0] < 0 or len(found) > MAX_LABELS:
        seen = f"{len(found)} values from {found[0]:g} to {found[-1]:g}"
        raise UnusableScan(path, f"not a label image ({seen}); labels are up to {MAX_LABELS} whole numbers from 0")
    return [int(value) for value in values]


def stored_labels(
    path: str, labels: Volume, tissue: Volume, is_mri: bool, grid: Grid, doubts: list[str]
) -> tuple[np.ndarray, list[int]]:
    """On the stored `grid`, with the values that the file has. `tissue` is its scan's."""
    values = _whole_numbers(path, labels.array)
    array = labels.array.round().astype(np.min_scalar_type(values[-1]))
    if values[-1]:
        index = np.argwhere(array)
        points = nib.affines.apply_affine(labels.affine, index[:: 1 + len(index) // 100_000])
        if not (within := Grid(tissue.array.shape, tissue.affine).contains(points)).any():
            raise UnusableScan(path, "does not overlap the scan; compare their affines")
        if outside := 100 * (~grid.contains(points)).mean():
            doubts.append(f"labelled voxels lie outside the stored field of view: {outside:.3g}%")
        voxels = nib.affines.apply_affine(np.linalg.inv(tissue.affine), points[within]).round().astype(int)
        on_tissue = tissue.array[tuple(voxels.clip(0, np.subtract(tissue.array.shape, 1)).T)].mean()
        # Lungs are air to CT, and a cold lesion is to PET.
        if is_mri and on_tissue < 0.25:
            doubts.append(f"the segmentation lies on air, so it may be inverted or another scan's: {1 - on_tissue:.0%}")
        if len(values) > 50 and flatness(array) < 0.3:
            doubts.append("the segmentation changes from voxel to voxel, so it may be a scan and not labels")
    stored = resample_labels(Volume(array, labels.affine), grid, values)
    if lost := set(values) - set(np.unique(stored).tolist()) - {0}:
        doubts.append(f"labels are lost at this spacing and shape: {', '.join(map(str, sorted(lost)))}")
    return stored, values

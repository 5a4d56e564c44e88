"""One scan's files to the arrays that the store keeps, with the facts that the report needs."""

import base64
import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np

from neurocl.data.images import framing
from neurocl.data.images.intensity import Normalised, normalise
from neurocl.data.images.reader import Header, UnusableScan, Volume
from neurocl.data.images.resampling import Grid, centred_grid, resample, resample_labels, to_ras
from neurocl.data.images.volumes import read_header, read_voxels
from neurocl.data.preprocessing import MAX_STORED_VOXELS, Preprocessing

MAX_LABELS = 4096
SKETCH_SIDE = 6
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class ScanFiles(NamedTuple):
    images: tuple[str, ...]  # one for each channel, or one 4D file that holds them all
    mask: str = ""
    segmentation: str = ""


class Converted(NamedTuple):
    content: bytes  # float16 [C, X, Y, Z], then the segmentation
    facts: dict[str, Any]  # docs/formats.md lists them


def _channels(files: ScanFiles, count: int) -> Iterator[tuple[str, Header, Volume]]:
    for path in files.images:
        header = read_header(path, count // len(files.images))
        for array in read_voxels(path, header):
            if array.min() == array.max():
                raise UnusableScan(path, f"constant image: every voxel is {array.flat[0]:g}")
            yield path, header, to_ras(Volume(array, header.affine))


def _read_overlay(path: str, role: str, doubts: list[str]) -> Volume:
    header = read_header(path)
    volume = to_ras(Volume(read_voxels(path, header)[0], header.affine))
    doubts += [f"{role}: {doubt}" for doubt in header.doubts]
    return volume


def _inside(mask: Volume, image: Volume, path: str) -> np.ndarray:
    brain = Volume(mask.array > 0, mask.affine)
    inside = resample(brain, Grid(image.array.shape, image.affine), smooth=False) >= 0.5
    if not inside.any():
        raise UnusableScan(path, "does not overlap the scan" if brain.array.any() else "empty: no voxel is above 0")
    return inside


def _frame(tissue: Volume, header: Header, settings: Preprocessing) -> tuple[Grid, float]:
    """The stored grid, and the share of the head that it cuts off."""
    whole = Grid(tissue.array.shape, tissue.affine)
    if settings.shape is None:
        return framing.covering_grid(framing.foreground_box(tissue) if settings.crop_to else whole, settings.spacing), 0
    points, weights = framing.head_points(tissue)
    if settings.crop_to:
        grid = framing.covering_grid(framing.foreground_box(tissue), settings.spacing, settings.shape)
    else:
        centre = framing.head_centre(points, weights, whole, header.in_mni_space)
        grid = centred_grid(centre, settings.shape, settings.spacing)
    return grid, float(np.average(~grid.contains(points), weights=weights))


def _segmentation(path: str, source: Grid, grid: Grid, doubts: list[str]) -> tuple[np.ndarray, list[int]]:
    array, affine = _read_overlay(path, "segmentation", doubts)
    found = np.unique(array)
    if np.abs(found - found.round()).max() > 0.02 or found[0] < -0.02 or len(found) > MAX_LABELS:
        seen = f"{len(found)} values from {found[0]:g} to {found[-1]:g}"
        raise UnusableScan(path, f"not a label image ({seen}); labels are up to {MAX_LABELS} whole numbers from 0")
    values = sorted({round(float(value)) for value in found})
    array = array.round().astype(np.min_scalar_type(values[-1]))
    if values[-1]:
        index = np.argwhere(array)
        points = nib.affines.apply_affine(affine, index[:: 1 + len(index) // 100_000])
        if not source.contains(points).any():
            raise UnusableScan(path, "does not overlap the scan; compare their affines")
        if outside := 100 * (~grid.contains(points)).mean():
            doubts.append(f"labelled voxels lie outside the stored field of view: {outside:.3g}%")
    labels = resample_labels(Volume(array, affine), grid, values)
    if lost := set(values) - set(np.unique(labels).tolist()) - {0}:
        doubts.append(f"labels are lost at this spacing and shape: {', '.join(map(str, sorted(lost)))}")
    return labels, values


def _sketch(array: np.ndarray) -> str:
    """A few hundred bytes of the image, by which the report finds the scans that look unlike the rest."""
    blocks = array
    for _ in range(3):
        edges = np.arange(SKETCH_SIDE) * len(blocks) // SKETCH_SIDE
        sizes = np.maximum(1, np.diff(edges, append=len(blocks)))
        blocks = np.moveaxis(np.add.reduceat(blocks, edges), 0, -1) / sizes
    levels = (blocks - blocks.min()) / (np.ptp(blocks) or 1) * 255
    return base64.b64encode(levels.astype(np.uint8).tobytes()).decode()


def convert(files: ScanFiles, settings: Preprocessing) -> Converted:
    """Raises `UnusableScan`, naming whichever of the files is at fault."""
    doubts: list[str] = []
    mask = _read_overlay(files.mask, "mask", doubts) if files.mask else None
    if mask is not None and (mask.array > 0).mean() > 0.9:
        doubts.append("the mask is above 0 nearly everywhere, so it may not be a brain mask")
    digest = hashlib.sha256()
    channels: list[tuple[str, Header, np.ndarray, Normalised]] = []
    insides = []
    sources = _channels(files, len(settings.channels))
    for (path, header, volume), method in zip(sources, settings.normalisation, strict=True):
        digest.update(str(volume.array.shape).encode())
        digest.update(volume.array.data)
        inside = None if mask is None else _inside(mask, volume, files.mask)
        try:
            channels.append((path, header, volume.affine, normalise(volume.array, method, inside)))
        except ValueError as error:
            raise UnusableScan(path, str(error)) from None
        insides.append(inside)
        doubts += header.doubts

    leading = settings.channels.index(settings.crop_to) if settings.crop_to else 0
    path, header, affine, guide = channels[leading]
    tissue = guide.array > guide.threshold if (brain := insides[leading]) is None else brain
    if not tissue.any():
        raise UnusableScan(path, "no voxel lies in or above the intensity window")
    grid, cut_off = _frame(Volume(tissue, affine), header, settings)
    if math.prod(grid.shape) > MAX_STORED_VOXELS:
        raise UnusableScan(path, f"too large at this spacing: {grid.shape} is over {MAX_STORED_VOXELS:,} voxels")

    voxels = np.empty((len(channels), *grid.shape), "<f2")
    for index, (path, _, affine, channel) in enumerate(channels):
        # A faint rim around a stripped brain would keep a ViT from skipping those patches.
        array = resample(Volume(channel.array, affine), grid, channel.background, spill=False)
        if not (peak := np.abs(array).max()) <= _FLOAT16_MAX:
            raise UnusableScan(path, f"values up to {peak:.3g} overflow float16; convert PET to SUV or use --normalise")
        if array.min() == array.max() == np.float32(channel.background):
            low, high = Grid(channel.array.shape, affine).bounds()
            if (thickness := min(high - low)) < settings.spacing:
                raise UnusableScan(path, f"too small: {thickness:.3g} mm across is less than one stored voxel")
            raise UnusableScan(path, "nothing of it lies in the stored field of view; check its affine")
        voxels[index] = array
        if index == 0:
            sketch = _sketch(array)

    _, header, _, _ = channels[0]
    facts = {
        "shape": voxels.shape,
        "origin": grid.affine[:3, 3].tolist(),
        "source_shape": header.shape,
        "source_affine": header.affine[:3].tolist(),
        "digest": digest.hexdigest()[:32],
        "cut_off": round(cut_off, 4),
        "sketch": sketch,
    }
    content = voxels.tobytes()
    if files.segmentation:
        labels, values = _segmentation(files.segmentation, Grid(header.shape, header.affine), grid, doubts)
        labels = labels.astype("<u1" if values[-1] < 256 else "<i4")
        facts |= {"label_type": labels.dtype.str, "label_values": values}
        content += labels.tobytes()
    return Converted(content, facts | {"doubts": list(dict.fromkeys(doubts))})

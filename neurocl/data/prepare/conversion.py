"""One scan's files to the arrays that the store keeps, with the facts that the report needs."""

import base64
import hashlib
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from neurocl.data.images import framing
from neurocl.data.images.intensity import Normalised, normalise
from neurocl.data.images.reader import Header, UnusableScan, Volume
from neurocl.data.images.resampling import Grid, centred_grid, resample, to_ras
from neurocl.data.images.volumes import read_header, read_voxels
from neurocl.data.prepare import overlays
from neurocl.data.prepare.heads import Anchor, blaming, without_bias
from neurocl.data.prepare.plausibility import doubts_of_intensities, profile_of
from neurocl.data.preprocessing import MAX_STORED_VOXELS, Preprocessing, modality_of, window_of

SKETCH_SIDE = 6
_FLOAT16_MAX = float(np.finfo(np.float16).max)


class ScanFiles(NamedTuple):
    images: tuple[str, ...]  # one for each channel, empty if it is missing; or one 4D file that holds them all
    mask: str = ""
    segmentation: str = ""
    anchor: str = ""  # another contrast of the visit, on which the mask, the labels and the alignment rest

    @property
    def first(self) -> str:
        return next(filter(None, self.images))


class Converted(NamedTuple):
    content: bytes  # float16 [C, X, Y, Z], then the segmentation
    facts: dict[str, Any]  # docs/formats.md lists them


class _Channel(NamedTuple):
    number: int
    path: str
    header: Header
    affine: np.ndarray  # of the arrays, in the store's world
    scaled: Normalised
    inside: np.ndarray | None

    @property
    def tissue(self) -> Volume:
        return Volume(self.scaled.array > self.scaled.threshold if self.inside is None else self.inside, self.affine)


def _volumes(paths: tuple[str, ...], count: int) -> Iterator[tuple[int, str, Header, Volume]]:
    for first, path in enumerate(paths):
        if not path:
            continue
        header = read_header(path, count // len(paths))
        for number, array in enumerate(read_voxels(path, header), first):
            if array.min() == array.max():
                raise UnusableScan(path, f"constant image: every voxel is {array.flat[0]:g}")
            yield number, path, header, to_ras(Volume(array, header.affine))


def _anchor(
    files: ScanFiles, own: tuple[int, str, Header, Volume], settings: Preprocessing, doubts: list[str]
) -> Anchor:
    _, path, header, volume = next(_volumes((files.anchor,), 1)) if files.anchor else own
    grid = Grid(header.shape, header.affine)
    mask = overlays.read_overlay(files.mask, "mask", grid, doubts) if files.mask else None
    if mask is not None and modality_of(settings.channels[own[0]]) == "MRI":
        with blaming(path):
            whole = normalise(volume.array, "percentile")
        inside = overlays.inside_of(mask, volume, files.mask)
        doubts += overlays.doubts_of_mask(mask, inside, whole.array > whole.threshold)
    return Anchor(path, volume, mask, settings, doubts)


def _channel(
    number: int, path: str, header: Header, volume: Volume, anchor: Anchor, mask: str, settings: Preprocessing
) -> _Channel:
    name, method, volume = settings.channels[number], settings.normalisation[number], anchor.beside(path, volume)
    inside = None if anchor.mask is None else overlays.inside_of(anchor.mask, volume, mask or path)
    with blaming(path):
        corrected = without_bias(volume, inside) if settings.bias_corrected and modality_of(name) == "MRI" else volume
        scaled = normalise(corrected.array, method, inside)
    header.doubts.extend(doubts_of_intensities(volume.array, scaled, name, method))
    return _Channel(number, path, header, anchor.stored(volume).affine, scaled, inside)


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
        grid = centred_grid(framing.MNI_CENTRE if settings.registered else centre, settings.shape, settings.spacing)
    return grid, float(np.average(~grid.contains(points), weights=weights))


def _stored(channel: _Channel, grid: Grid, settings: Preprocessing) -> np.ndarray:
    volume, background = Volume(channel.scaled.array, channel.affine), channel.scaled.background
    # A faint rim around a stripped brain would keep a ViT from skipping those patches.
    array = resample(volume, grid, background, spill=False)
    if settings.registered and channel.inside is not None:
        array[resample(channel.tissue, grid, smooth=False) == 0] = 0
    if not (peak := np.abs(array).max()) <= _FLOAT16_MAX:
        reason = f"values up to {peak:.3g} overflow float16; convert PET to SUV or use --normalise"
        raise UnusableScan(channel.path, reason)
    if array.min() == array.max() == np.float32(background):
        low, high = Grid(volume.array.shape, volume.affine).bounds()
        if (thickness := min(high - low)) < settings.spacing:
            raise UnusableScan(channel.path, f"too small: {thickness:.3g} mm across is less than one stored voxel")
        raise UnusableScan(channel.path, "nothing of it lies in the stored field of view; check its affine")
    return array


def _doubts_of_size(guide: _Channel, grid: Grid, spacing: float) -> list[str]:
    """The default field of view is a human head's."""
    low, high = Grid(guide.scaled.array.shape, guide.affine).bounds()
    if (across := (high - low).max()) > max(grid.shape) * spacing / 4:
        return []
    remedy = "give a smaller --spacing, and a --shape that fits"
    return [f"it fills a small part of the stored field of view; {remedy}. Millimetres across: {across:.0f}"]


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
    doubts, digest, anchor, channels = list[str](), hashlib.sha256(), None, list[_Channel]()
    for source in _volumes(files.images, len(settings.channels)):
        digest.update(str(source[3].array.shape).encode())
        digest.update(source[3].array.data)
        if anchor is None:
            anchor, first_affine = _anchor(files, source, settings, doubts), source[3].affine
        channels.append(_channel(*source, anchor, files.mask, settings))
        doubts += source[2].doubts
    assert anchor is not None

    first = channels[0]
    guide = next((own for own in channels if settings.channels[own.number] == settings.crop_to), first)
    if not (tissue := guide.tissue).array.any():
        raise UnusableScan(guide.path, "no voxel lies in or above the intensity window")
    grid, cut_off = _frame(tissue, guide.header, settings)
    if math.prod(grid.shape) > MAX_STORED_VOXELS:
        raise UnusableScan(guide.path, f"too large at this spacing: {grid.shape} is over {MAX_STORED_VOXELS:,} voxels")
    doubts += _doubts_of_size(guide, grid, settings.spacing)

    voxels, facts = np.zeros((len(settings.channels), *grid.shape), "<f2"), dict[str, Any](anchor.facts)
    for channel in channels:
        voxels[channel.number] = array = _stored(channel, grid, settings)
        if channel is first:
            facts["sketch"] = _sketch(array)
        if channel.number == 0 and modality_of(settings.channels[0]) == "MRI":
            facts["profile"] = profile_of(array, channel.scaled.background, settings.spacing)
    if settings.registered:
        facts["to_template"] = (first.affine @ np.linalg.inv(first_affine))[:3].tolist()
    if missing := [name for name, path in zip(settings.channels, files.images, strict=False) if not path]:
        facts["missing"] = missing
    facts |= {
        "shape": voxels.shape,
        "origin": grid.affine[:3, 3].tolist(),
        "source_shape": first.header.shape,
        "source_affine": first.header.affine[:3].tolist(),
        "digest": digest.hexdigest()[:32],
        "cut_off": round(cut_off, 4),
    }
    content = voxels.tobytes()
    if path := files.segmentation:
        drawn = overlays.read_overlay(path, "segmentation", Grid(first.header.shape, first.header.affine), doubts)
        is_mri = modality_of(settings.channels[first.number]) == "MRI" and not window_of(
            settings.normalisation[first.number]
        )
        labels, values = overlays.stored_labels(path, anchor.stored(drawn), first.tissue, is_mri, grid, doubts)
        labels = labels.astype("<u1" if values[-1] < 256 else "<i4")
        facts |= {"label_type": labels.dtype.str, "label_values": values}
        content += labels.tobytes()
    return Converted(content, facts | {"doubts": list(dict.fromkeys(doubts))})

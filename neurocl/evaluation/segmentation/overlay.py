"""A picture of one case, with the outlines of the true and the predicted labels."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

TRUTH, PREDICTION, BOTH = (0, 220, 90), (255, 60, 220), (255, 230, 0)
_SIDE, _MARGIN = 256, 16
_VIEWS = ("sagittal (A right)", "coronal (R right)", "axial (R right)", "projection (R right)")


def _focus(truth: np.ndarray, predicted: np.ndarray) -> list[int]:
    """Along each axis the fullest slice of the truth; failing that, of the prediction."""
    mask = truth > 0 if truth.any() else predicted > 0
    if not mask.any():
        return [size // 2 for size in mask.shape]
    return [int(mask.sum(others).argmax()) for others in ((1, 2), (0, 2), (0, 1))]


def _planes(volume: np.ndarray, focus: Sequence[int], projected: np.ndarray) -> list[np.ndarray]:
    """The views as screen images of one scale, with superior or anterior at the top."""
    planes = [*(volume.take(index, axis) for axis, index in enumerate(focus)), projected.max(1)]
    scale = _SIDE / max(volume.shape)
    return [
        ndimage.zoom(plane.T[::-1].astype(np.float32), scale, order=0, mode="nearest", grid_mode=True)
        for plane in planes
    ]


def _outline(labels: np.ndarray) -> np.ndarray:
    return (ndimage.maximum_filter(labels, 3) != ndimage.minimum_filter(labels, 3, mode="constant")) & (labels > 0)


def overlay(voxels: np.ndarray, channels: Sequence[str], truth: np.ndarray, predicted: np.ndarray) -> Image.Image:
    """Of `voxels [C, X, Y, Z]` in RAS: a row for each channel, with three planes and a projection of all lesions."""
    focus, cell = _focus(truth, predicted), _SIDE + _MARGIN
    outlines = [[_outline(plane) for plane in _planes(labels, focus, labels > 0)] for labels in (truth, predicted)]
    picture = Image.new("RGB", (len(_VIEWS) * cell, len(channels) * cell + _MARGIN))
    pen = ImageDraw.Draw(picture)
    for row, (name, channel) in enumerate(zip(channels, voxels.astype(np.float32), strict=True)):
        low, high = np.percentile(channel, [0.5, 99.9])
        for column, (plane, true, given) in enumerate(zip(_planes(channel, focus, channel), *outlines, strict=True)):
            grey = np.clip((plane - low) / (high - low or 1), 0, 1) * 255
            colours = grey.astype(np.uint8)[..., None].repeat(3, axis=2)
            colours[true], colours[given], colours[true & given] = TRUTH, PREDICTION, BOTH
            picture.paste(Image.fromarray(colours), (column * cell, row * cell + _MARGIN))
            pen.text((column * cell, row * cell + 2), f"{name}, {_VIEWS[column]}")
    for index, (text, colour) in enumerate({"truth": TRUTH, "prediction": PREDICTION, "both": BOTH}.items()):
        pen.text((index * 80, len(channels) * cell + 2), text, colour)
    return picture

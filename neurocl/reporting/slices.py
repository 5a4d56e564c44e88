"""Drawing volumes `[X, Y, Z]` in RAS: cut planes, give them greys and colours, and tile them into a picture."""

import base64
import io
from collections.abc import Iterable, Sequence

import numpy as np
from PIL import Image

_THUMBNAIL_SIDE, _HEAT_SIDE = 112, 256
_TINTS = np.array([[230, 60, 50], [60, 170, 240], [250, 200, 40], [80, 200, 110], [200, 110, 230]])


def fullest_slices(labels: np.ndarray) -> list[int] | None:
    """Along each axis the slice with the most labelled voxels. None if there are none."""
    if not labels.any():
        return None
    return [int(np.count_nonzero(labels, axis=others).argmax()) for others in ((1, 2), (0, 2), (0, 1))]


def planes(volume: np.ndarray, centre: Sequence[int] | None = None, projection: bool = False) -> np.ndarray:
    """Sagittal, coronal and axial slices, and on request the coronal maximum, on squares `[3 or 4, S, S]`.

    Superior or anterior is at the top, and the subject's right on the right.
    """
    side, (x, y, z) = max(volume.shape), centre or [size // 2 for size in volume.shape]
    squares = []
    for plane in (volume[x], volume[:, y], volume[:, :, z], *([volume.max(1)] if projection else [])):
        margins = [((side - size) // 2, (side - size + 1) // 2) for size in plane.shape]
        squares.append(np.rot90(np.pad(plane, margins, constant_values=plane.min())))
    return np.stack(squares)


def grey(values: np.ndarray, window: tuple[float, float] | None = None) -> np.ndarray:
    """RGB bytes `[..., 3]`. Without a `window`, black is the minimum and the few brightest voxels are clipped."""
    values = values.astype(np.float32)
    low, high = window or (values.min(), np.percentile(values, 99.8))
    span = high - low or np.ptp(values) or 1
    return (np.clip((values - low) / span, 0, 1) * 255).astype(np.uint8)[..., None].repeat(3, axis=-1)


def tile(rows: Iterable[Iterable[np.ndarray]]) -> np.ndarray:
    """Rows of cells `[S, S, 3]` as one picture `[H, W, 3]`."""
    return np.vstack([np.hstack(list(cells)) for cells in rows])


def thumbnail(voxels: np.ndarray, labels: np.ndarray | None = None, values: Sequence[int] = ()) -> str:
    """The data address of a JPEG with a strip for each of the first channels of `[C, X, Y, Z]`.

    It cuts through the `labels` and tints each by its place in `values`.
    """
    centre = None if labels is None else fullest_slices(labels)
    strips = np.stack([grey(planes(channel, centre)) for channel in voxels[:3]])
    if labels is not None:
        drawn = planes(labels, centre)
        tint = _TINTS[(np.searchsorted(values, drawn) - 1) % len(_TINTS)]
        strips = np.where(drawn[..., None] > 0, 0.6 * strips + 0.4 * tint, strips).astype(np.uint8)
    size, encoded = (3 * _THUMBNAIL_SIDE, len(strips) * _THUMBNAIL_SIDE), io.BytesIO()
    Image.fromarray(tile(strips)).resize(size, Image.Resampling.BILINEAR).save(encoded, "JPEG", quality=80)
    return "data:image/jpeg;base64," + base64.b64encode(encoded.getvalue()).decode()


def heat_picture(scan: np.ndarray, heat: np.ndarray) -> Image.Image:
    """Three planes through the peak of `heat`, which goes from clear over red to yellow."""
    centre = [int(index) for index in np.unravel_index(heat.argmax(), heat.shape)]
    level = planes(heat / (heat.max() or 1), centre)[..., None]
    colour = np.clip(level * [3, 1.6, 0] - [0, 0.7, 0], 0, 1) * 255
    cells = grey(planes(scan, centre)) * (1 - 0.8 * level) + 0.8 * level * colour
    return Image.fromarray(tile([cells]).astype(np.uint8)).resize(
        (3 * _HEAT_SIDE, _HEAT_SIDE), Image.Resampling.BILINEAR
    )

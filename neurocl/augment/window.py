"""The part of a view that can hold tissue. A skull-stripped scan is mostly empty, and zeros need no work."""

import numpy as np

from neurocl.augment.draw import Draw

Window = tuple[slice, ...]
WHOLE: Window = (slice(0, None),) * 3


def foreground_window(volume: np.ndarray, draw: Draw, spacing: float) -> Window:
    """A box outside which the warp of `volume [C, X, Y, Z]` is exactly 0."""
    tissue, size = (volume != 0).any(0), np.array(volume.shape[1:])
    x, y = np.nonzero(tissue.any(2))
    if len(x) == 0 or len(x) > 0.9 * size[0] * size[1]:
        return WHOLE
    # The extremes of an affine image lie among the two ends of each column.
    columns = tissue[x, y]
    ends = np.hstack([[x, y, columns.argmax(1)], [x, y, size[2] - 1 - columns[:, ::-1].argmax(1)]])
    matrix, centre = draw.get("matrix", np.eye(3, 4)), (size[:, None] - 1) / 2
    inverse = np.linalg.inv(matrix[:, :3])
    moved = inverse @ (ends - centre - matrix[:, 3:] / spacing) + centre
    # Interpolation reaches one voxel further, and the elastic field by at most its largest knot.
    reach = np.abs(inverse).sum(1) * (1 + np.abs(draw.get("elastic", 0)).max() / spacing)
    starts = np.clip(np.floor(moved.min(1) - reach), 0, size - 1).astype(int)
    stops = np.clip(np.ceil(moved.max(1) + reach) + 1, starts + 1, size).astype(int)
    return tuple(map(slice, starts.tolist(), stops.tolist()))

"""Flip, affine, crop-and-resize and elastic deformation as one resampling."""

import torch
from torch import Tensor
from torch.nn import functional

from neurocl.augment.separable import smooth_field
from neurocl.augment.window import Window

# Up to this height, float32 places a point in the tall picture to a hundredth of a voxel.
MOST_ROWS = 2**16


def sampling_grid(matrix: Tensor, elastic: Tensor | None, shape: torch.Size, spacing: float, window: Window) -> Tensor:
    """Where each voxel of `window` is read from, `[B, X, Y, Z, 3]` in the units and axis order of `grid_sample`."""
    centres = [(torch.arange(size, device=matrix.device) - (size - 1) / 2) * spacing for size in shape]
    x, y, z = (centre[part] for centre, part in zip(centres, window, strict=True))

    def normalised(millimetres: Tensor) -> Tensor:
        return torch.stack([millimetres[:, axis] * (2 / (shape[axis] * spacing)) for axis in (2, 1, 0)], dim=1)

    per_x, per_y, per_z, shift = normalised(matrix)[..., None, None, None].unbind(2)
    grid = (shift + per_x * x[:, None, None]) + (per_y * y[:, None] + per_z * z)
    if elastic is not None:
        grid += smooth_field(normalised(elastic), shape, window)
    return grid.permute(0, 2, 3, 4, 1)


def _between_slices(volume: Tensor, grid: Tensor) -> Tensor:
    """Trilinear values of `volume [X, Y, Z]` at `grid [x, y, z, 3]`, as a blend of two bilinear ones.

    A CPU's 2D kernel is vectorised and its 3D kernel is not. So the slices, with empty borders, lie end to end as one
    tall picture, whose second channel starts a slice later.
    """
    size_x, size_y, size_z = volume.shape
    height = (size_x + 2) * (size_y + 2)
    padded = functional.pad(volume, (0, 0, 1, 1, 1, 2)).contiguous()
    # Only the batch is spread over threads, so the output's slices pose as one.
    picture = padded.as_strided((len(grid), 2, height, size_z), (0, padded.stride(0), size_z, 1))
    z, y, x = grid.unbind(3)
    x = x.mul(size_x / 2).add_((size_x + 1) / 2).clamp_(0, size_x + 1)
    before, points = x.floor(), grid.new_empty(2, *x.shape)
    points[0] = z
    torch.clamp(y, -1 - 1 / size_y, 1 + 1 / size_y, out=points[1])
    points[1].mul_(size_y / height).add_(1 / (size_x + 2) - 1).add_(before, alpha=2 / (size_x + 2))
    both = functional.grid_sample(picture, points.movedim(0, 3), align_corners=False)
    return torch.lerp(both[:, 0], both[:, 1], x.sub_(before))


def resample(volumes: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """Read `volumes [B, C, X, Y, Z]` at `grid`; outside them is 0."""
    one_on_cpu = len(volumes) == 1 and volumes.device.type == "cpu"
    if one_on_cpu and mode == "bilinear" and volumes.shape[2] * volumes.shape[3] <= MOST_ROWS:
        return torch.stack([_between_slices(channel, grid[0]) for channel in volumes[0]])[None]
    return functional.grid_sample(volumes, grid, mode, align_corners=False)

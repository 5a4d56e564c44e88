"""Flip, affine, crop-and-resize and elastic deformation as one resampling."""

import torch
from torch import Tensor
from torch.nn import functional

from neurocl.augment.separable import smooth_field
from neurocl.augment.window import Window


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


def resample(volumes: Tensor, grid: Tensor, mode: str = "bilinear") -> Tensor:
    """Read `volumes [B, C, X, Y, Z]` at `grid`; outside them is 0."""
    if len(volumes) > 1 or volumes.device.type != "cpu":
        return functional.grid_sample(volumes, grid, mode, align_corners=False)
    # On a CPU only the batch is spread over threads, so one view's slices pose as a batch.
    slices = volumes.expand(grid.shape[1], -1, -1, -1, -1)
    return functional.grid_sample(slices, grid.transpose(0, 1), mode, align_corners=False).transpose(0, 2).contiguous()

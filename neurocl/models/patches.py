"""Volumes as a grid of cubes, padded evenly to whole ones, and back."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional


def patch_grid(shape: Sequence[int], side: int) -> list[int]:
    return [math.ceil(size / side) for size in shape]


def pad_evenly(volumes: Tensor, side: int) -> Tensor:
    gaps = [-size % side for size in reversed(volumes.shape[2:])]
    return (
        functional.pad(volumes, [part for gap in gaps for part in (gap // 2, gap - gap // 2)]) if any(gaps) else volumes
    )


def middle(volumes: Tensor, shape: Sequence[int]) -> Tensor:
    """The inverse of `pad_evenly`."""
    for axis, size in enumerate(shape, 2):
        if volumes.shape[axis] != size:
            volumes = volumes.narrow(axis, (volumes.shape[axis] - size) // 2, size)
    return volumes


def to_patches(volumes: Tensor, side: int) -> Tensor:
    """`[B, C, X, Y, Z]` to `[B, patches, C * side^3]`."""
    x, y, z = patch_grid(volumes.shape[2:], side)
    blocks = pad_evenly(volumes, side).reshape(volumes.shape[0], -1, x, side, y, side, z, side)
    return blocks.permute(0, 2, 4, 6, 1, 3, 5, 7).reshape(volumes.shape[0], x * y * z, -1)


def from_patches(patches: Tensor, shape: Sequence[int], side: int) -> Tensor:
    """The inverse of `to_patches`."""
    x, y, z = patch_grid(shape, side)
    blocks = patches.reshape(patches.shape[0], x, y, z, -1, side, side, side).permute(0, 4, 1, 5, 2, 6, 3, 7)
    return middle(blocks.reshape(patches.shape[0], -1, x * side, y * side, z * side), shape)


def voxels_of(indices: Tensor, shape: Sequence[int], side: int) -> Tensor:
    """The mask `[B, 1, X, Y, Z]` of the patches that `indices [B, K]` lists."""
    listed = torch.zeros(len(indices), math.prod(patch_grid(shape, side)), dtype=torch.bool, device=indices.device)
    return from_patches(listed.scatter(1, indices, True)[..., None].expand(-1, -1, side**3), shape, side)

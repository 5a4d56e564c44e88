"""Cubes of voxels as channels, and back. Nothing is lost, and a network has far fewer positions to work on."""

import torch
from torch import Tensor


def fold(volumes: Tensor, stride: int, quick_layout: bool = False) -> Tensor:
    """`[B, C, X, Y, Z]` to `[B, C * stride^3, X / stride, ...]`."""
    batch, channels, x, y, z = volumes.shape
    cubes = volumes.reshape(batch, channels, x // stride, stride, y // stride, stride, z // stride, stride)
    folded = cubes.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(1, 4)
    if quick_layout and folded.device.type == "cpu":
        # A CPU trains about a quarter faster in this layout. Its norms then lose digits on large maps, so
        # evaluation does without.
        return torch.empty_like(folded, memory_format=torch.channels_last_3d).copy_(folded)
    return folded


def unfold(volumes: Tensor, stride: int) -> Tensor:
    """The inverse of `fold`. It also takes `[B, C, stride^3, x, y, z]`."""
    batch, (x, y, z) = volumes.shape[0], volumes.shape[-3:]
    cubes = volumes.reshape(batch, -1, stride, stride, stride, x, y, z).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return cubes.reshape(batch, -1, x * stride, y * stride, z * stride)

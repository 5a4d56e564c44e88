"""A token for each patch."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from timm.layers import trunc_normal_
from torch import Tensor, nn
from torch.nn import functional

from neurocl.models.encoders.tissue import has_tissue, noted_counts
from neurocl.models.patches import patch_grid, to_patches


def resize_positions(positions: Tensor, grid: Sequence[int]) -> Tensor:
    """Interpolate `[X, Y, Z, D]` to another grid over the same field of view."""
    if tuple(positions.shape[:3]) == tuple(grid):
        return positions
    return functional.interpolate(positions.permute(3, 0, 1, 2)[None], tuple(grid), mode="trilinear")[0].movedim(0, 3)


class Embedded(NamedTuple):
    """`x [B, 1 + K, D]` begins with the class token, and `real [B, 1 + K]` masks what is not filler.

    `kept [B, K]` has the patches' indices, and `counts` the sums of `real`. All three are None where they say "all".
    """

    x: Tensor
    real: Tensor | None
    kept: Tensor | None
    counts: list[int] | None


class PatchTokens(nn.Module):
    def __init__(self, channels: int, shape: Sequence[int], side: int, width: int, learned_positions: bool) -> None:
        super().__init__()
        self.side = side
        # A matrix product is quicker than the equivalent strided convolution.
        self.project = nn.Linear(channels * side**3, width)
        positions = torch.empty(*patch_grid(shape, side), width)
        self.positions = nn.Parameter(trunc_normal_(positions, std=0.02)) if learned_positions else None
        self.class_token = nn.Parameter(trunc_normal_(torch.empty(width), std=0.02))

    def forward(self, volumes: Tensor, skip_background: bool, kept: Tensor | None = None) -> Embedded:
        patches, real, counts = to_patches(volumes, self.side), None, None
        views = torch.arange(len(volumes), device=volumes.device)[:, None]
        if skip_background:
            real = has_tissue(patches, kept)
            counts = [1 + count for count in noted_counts(volumes, self.side, kept) or real.sum(1).tolist()]
            order = real.sort(dim=1, descending=True, stable=True).indices[:, : max(counts) - 1]
            kept = order if kept is None else kept[views, order]
            real = functional.pad(real[views, order], (1, 0), value=True)
        tokens = self.project(patches if kept is None else patches[views, kept])
        if self.positions is not None:
            positions = resize_positions(self.positions, patch_grid(volumes.shape[2:], self.side)).flatten(0, 2)
            tokens = tokens + (positions if kept is None else functional.embedding(kept, positions))
        return Embedded(torch.cat([self.class_token.expand(len(tokens), 1, -1), tokens], dim=1), real, kept, counts)

"""A token for each patch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from timm.layers import trunc_normal_
from torch import Tensor, nn
from torch.nn import functional

from neurocl.errors import NeuroclError
from neurocl.models.capturing import is_captured
from neurocl.models.encoders.tissue import has_tissue, noted_counts
from neurocl.models.patches import patch_grid, to_patches


def resize_positions(positions: Tensor, grid: Sequence[int]) -> Tensor:
    """Interpolate `[X, Y, Z, D]` to another grid over the same field of view."""
    if tuple(positions.shape[:3]) == tuple(grid):
        return positions
    return functional.interpolate(positions.permute(3, 0, 1, 2)[None], tuple(grid), mode="trilinear")[0].movedim(0, 3)


def fit_positions(positions: Tensor, grid: Sequence[int]) -> Tensor:
    """Also of other tools' networks: a picture's `[X, Y, D]`, or a volume's `[N, D]` whose grid was not kept."""
    if positions.ndim == 3:
        # As the 2D networks resize them.
        flat = functional.interpolate(positions.permute(2, 0, 1)[None], tuple(grid[:2]), mode="bicubic")
        return flat[0].movedim(0, 2)[:, :, None].repeat(1, 1, grid[2], 1)
    if positions.ndim == 2:
        count = len(positions)
        theirs = grid if count == math.prod(grid) else [round(count ** (1 / 3))] * 3
        if math.prod(theirs) != count:
            raise NeuroclError(
                f"The weights have positions for {count} patches, on a grid that they do not give, and these views "
                f"have {'x'.join(map(str, grid))}. Use views of the shape that the network was trained on."
            )
        positions = positions.unflatten(0, tuple(theirs))
    return resize_positions(positions, grid)


class Embedded(NamedTuple):
    """`x [B, 1 + K, D]` begins with any class token, and `real [B, 1 + K]` masks what is not filler.

    `kept [B, K]` has the patches' indices, and `counts` the sums of `real`. All three are None where they say "all".
    """

    x: Tensor
    real: Tensor | None
    kept: Tensor | None
    counts: list[int] | None


class PatchTokens(nn.Module):
    def __init__(
        self, channels: int, shape: Sequence[int], side: int, width: int, learned_positions: bool, class_token: bool
    ) -> None:
        super().__init__()
        self.side = side
        # A matrix product is quicker than the equivalent strided convolution.
        self.project = nn.Linear(channels * side**3, width)
        positions = torch.empty(*patch_grid(shape, side), width)
        self.positions = nn.Parameter(trunc_normal_(positions, std=0.02)) if learned_positions else None
        self.class_token = nn.Parameter(trunc_normal_(torch.empty(width), std=0.02)) if class_token else None

    def forward(self, volumes: Tensor, skip_background: bool, kept: Tensor | None = None) -> Embedded:
        patches, real, counts = to_patches(volumes, self.side), None, None
        views = torch.arange(volumes.shape[0], device=volumes.device)[:, None]
        if skip_background and is_captured():
            real = has_tissue(patches)
            real = torch.cat([torch.ones_like(real[:, :1]), real], dim=1)
        elif skip_background:
            real = has_tissue(patches, kept)
            counts = [1 + count for count in noted_counts(volumes, self.side, kept) or real.sum(1).tolist()]
            order = real.sort(dim=1, descending=True, stable=True).indices[:, : max(counts) - 1]
            kept = order if kept is None else kept[views, order]
            real = functional.pad(real[views, order], (1, 0), value=True)
        tokens = self.project(patches if kept is None else patches[views, kept])
        if self.positions is not None:
            positions = resize_positions(self.positions, patch_grid(volumes.shape[2:], self.side)).flatten(0, 2)
            tokens = tokens + (positions if kept is None else functional.embedding(kept, positions))
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(tokens.shape[0], 1, -1), tokens], dim=1)
        return Embedded(tokens, real, kept, counts)

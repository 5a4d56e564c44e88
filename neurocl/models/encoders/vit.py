"""3D vision transformers on timm's blocks."""

import math
from collections.abc import Iterator, Sequence

import torch
from timm.layers import trunc_normal_
from timm.models import named_apply
from timm.models.vision_transformer import init_weights_vit_timm
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from neurocl.errors import NeuroclError
from neurocl.models.encoders.base import Encoder, EncoderSettings
from neurocl.models.encoders.packing import PackedBlock, Packing

# width, depth
SIZES = {"vit-tiny": (192, 12), "vit-small": (384, 12), "vit-base": (768, 12), "vit-large": (1024, 24)}
HEAD_WIDTH = 64


def _resize_positions(positions: Tensor, grid: Sequence[int]) -> Tensor:
    """Interpolate `[X, Y, Z, D]` to another grid over the same field of view."""
    if tuple(positions.shape[:3]) == tuple(grid):
        return positions
    return functional.interpolate(positions.permute(3, 0, 1, 2)[None], tuple(grid), mode="trilinear")[0].movedim(0, 3)


class PatchTokens(nn.Module):
    """A class token, then a token for each patch. Volumes are padded evenly to whole patches."""

    def __init__(self, channels: int, shape: Sequence[int], side: int, width: int) -> None:
        super().__init__()
        self.side = side
        # A matrix product is quicker than the equivalent strided convolution.
        self.project = nn.Linear(channels * side**3, width)
        self.positions = nn.Parameter(trunc_normal_(torch.empty(*self.grid(shape), width), std=0.02))
        self.class_token = nn.Parameter(trunc_normal_(torch.empty(width), std=0.02))

    def grid(self, shape: Sequence[int]) -> list[int]:
        return [math.ceil(size / self.side) for size in shape]

    def _patches(self, volumes: Tensor) -> Tensor:
        """`[B, patches, C * side^3]`."""
        gaps = [-size % self.side for size in reversed(volumes.shape[2:])]
        padded = functional.pad(volumes, [part for gap in gaps for part in (gap // 2, gap - gap // 2)])
        x, y, z = self.grid(volumes.shape[2:])
        blocks = padded.reshape(len(volumes), -1, x, self.side, y, self.side, z, self.side)
        return blocks.permute(0, 2, 4, 6, 1, 3, 5, 7).reshape(len(volumes), x * y * z, -1)

    @torch.compiler.disable
    def forward(self, volumes: Tensor, skip_background: bool) -> tuple[Tensor, Tensor | None]:
        """Tokens `[B, T, D]`, and when skipping, the mask `[B, T]` of those that are not filler."""
        patches = self._patches(volumes)
        positions = _resize_positions(self.positions, self.grid(volumes.shape[2:])).flatten(0, 2)
        real = None
        if skip_background:
            real = (patches.amax(2) != 0) | (patches.amin(2) != 0)
            kept = real.sort(dim=1, descending=True, stable=True).indices[:, : int(real.sum(1).max())]
            views = torch.arange(len(volumes), device=volumes.device)[:, None]
            patches, positions = patches[views, kept], functional.embedding(kept, positions)
            real = functional.pad(real[views, kept], (1, 0), value=True)
        tokens = self.project(patches) + positions
        return torch.cat([self.class_token.expand(len(tokens), 1, -1), tokens], dim=1), real


class ViT3d(Encoder):
    def __init__(self, settings: EncoderSettings, channels: int, shape: Sequence[int]) -> None:
        super().__init__()
        width, depth = settings.width or SIZES[settings.name][0], settings.depth or SIZES[settings.name][1]
        if width > HEAD_WIDTH and width % HEAD_WIDTH:
            raise NeuroclError(f"A ViT's model.width must be a multiple of {HEAD_WIDTH} or below it, not {width}.")
        self.tokens = PatchTokens(channels, shape, settings.patch_size, width)
        heads = max(width // HEAD_WIDTH, 1)
        self.blocks = nn.ModuleList(
            PackedBlock(width, heads, qkv_bias=True, proj_drop=settings.dropout, drop_path=rate)
            for rate in (settings.drop_path * index / max(depth - 1, 1) for index in range(depth))
        )
        self.norm = nn.LayerNorm(width)
        named_apply(init_weights_vit_timm, self)
        self.skip_background, self.recompute = settings.skip_background, settings.activation_checkpointing
        self._map_depths = sorted({math.ceil(depth * quarter / 4) for quarter in range(1, 5)})
        self.map_channels = [width] * len(self._map_depths)
        self.map_strides = [settings.patch_size] * len(self._map_depths)
        self.out_features = self.pooled_features = width

    def layers(self) -> list[nn.Module]:
        return [self.tokens, *self.blocks]

    def fit_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if "tokens.positions" not in weights:
            return weights
        positions = _resize_positions(weights["tokens.positions"], self.tokens.positions.shape[:3])
        return {**weights, "tokens.positions": positions}

    def _through_blocks(self, x: Tensor, packing: Packing | None = None) -> Iterator[Tensor]:
        for block in self.blocks:
            recompute = self.recompute and torch.is_grad_enabled()
            x = checkpoint(block, x, packing, use_reentrant=False) if recompute else block(x, packing)
            yield x

    def feature_maps(self, volumes: Tensor) -> list[Tensor]:
        """Every patch is kept, since a map needs a value everywhere. The last map is normalised."""
        outputs = self._through_blocks(self.tokens(volumes, False)[0])
        maps = [x for depth, x in enumerate(outputs, 1) if depth in self._map_depths]
        maps[-1] = self.norm(maps[-1])
        return [x[:, 1:].mT.unflatten(2, self.tokens.grid(volumes.shape[2:])) for x in maps]

    def forward(self, volumes: Tensor) -> Tensor:
        x, real = self.tokens(volumes, self.skip_background)
        packing = None if real is None else Packing(real)
        for output in self._through_blocks(packing.pack(x) if packing else x, packing):
            x = output
        x = self.norm(x)
        return packing.unpack(x).sum(1) / packing.real.sum(1, keepdim=True) if packing else x.mean(1)

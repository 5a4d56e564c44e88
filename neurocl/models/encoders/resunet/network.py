"""A U-Net as nnU-Net's residual presets build it: basic blocks, instance normalisation and a light decoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from neurocl.models.encoders.base import Encoder
from neurocl.models.folding import fold, unfold
from neurocl.models.norms import ViewNorm
from neurocl.models.patches import pad_evenly

_DETAIL_WIDTH = 16


def _normalised(inputs: int, outputs: int, side: int = 3, stride: int = 1) -> list[nn.Module]:
    return [nn.Conv3d(inputs, outputs, side, stride, side // 2, bias=False), ViewNorm(outputs)]


def _activated(inputs: int, outputs: int, stride: int = 1) -> list[nn.Module]:
    return [*_normalised(inputs, outputs, stride=stride), nn.LeakyReLU(inplace=True)]


class _BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(*_activated(inputs, outputs, stride), *_normalised(outputs, outputs))
        pooling = [nn.AvgPool3d(stride)] if stride > 1 else []
        self.shortcut = nn.Sequential(*pooling, *(_normalised(inputs, outputs, 1) if inputs != outputs else []))

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self.branch(x) + self.shortcut(x), inplace=True)


class _Detail(nn.Module):
    """Features for each voxel of a folded cube. The image joins again, to place the edges within it."""

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self._stride = stride
        self.features = nn.Linear(width, stride**3 * _DETAIL_WIDTH)
        self.image = nn.Linear(channels * stride**3, stride**3 * _DETAIL_WIDTH, bias=False)

    def forward(self, x: Tensor, volumes: Tensor) -> Tensor:
        """From `[B, x, y, z, width]` to `[B, x, y, z, stride^3, _DETAIL_WIDTH]`."""
        image = fold(volumes, self._stride).movedim(1, 4)
        return functional.leaky_relu(self.features(x) + self.image(image), inplace=True).unflatten(
            4, (-1, _DETAIL_WIDTH)
        )


class UNetDecoder(nn.Module):
    def __init__(self, channels: int, widths: Sequence[int], stride: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.enlargements = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in pairwise(widths))
        self.blocks = nn.ModuleList(nn.Sequential(*_activated(2 * width, width)) for width in widths[:-1])
        self.detail = _Detail(channels, widths[0], stride) if stride > 1 else None
        self.head = nn.Sequential(nn.Dropout(dropout), nn.Linear(_DETAIL_WIDTH if self.detail else widths[0], outputs))
        self._stride = stride

    def layers(self) -> list[nn.Module]:
        return [*self.enlargements, *self.blocks]

    def forward(self, volumes: Tensor, maps: list[Tensor]) -> Tensor:
        x = maps[-1]
        for level in reversed(range(len(self.blocks))):
            x = self.blocks[level](torch.cat([self.enlargements[level](x), maps[level]], dim=1))
        x = x.movedim(1, 4)
        x = self.head(self.detail(x, volumes) if self.detail else x[..., None, :])
        return unfold(x.permute(0, 5, 4, 1, 2, 3), self._stride).contiguous()


class ResidualEncoder(Encoder):
    """Its features are the deepest map's mean. Volumes are padded evenly to whole strides."""

    def __init__(
        self,
        channels: int,
        widths: list[int],
        blocks: Sequence[int],
        *,
        stem_stride: int,
        dropout: float,
        activation_checkpointing: bool,
    ) -> None:
        super().__init__()
        self.stem = nn.Sequential(*_activated(channels * stem_stride**3, widths[0]))
        self.stages = nn.ModuleList(
            nn.Sequential(
                _BasicBlock(widths[max(level - 1, 0)], width, 2 if level else 1),
                *(_BasicBlock(width, width, 1) for _ in range(count - 1)),
            )
            for level, (width, count) in enumerate(zip(widths, blocks, strict=True))
        )
        self.dropout, self.recompute = nn.Dropout(dropout), activation_checkpointing
        self.map_channels, self.map_strides = widths, [stem_stride << level for level in range(len(widths))]
        self._channels, self.out_features = channels, widths[-1]

    def layers(self) -> list[nn.Module]:
        return [self.stem, *self.stages]

    def build_decoder(self, outputs: int) -> nn.Module:
        return UNetDecoder(self._channels, self.map_channels, self.map_strides[0], outputs, self.dropout.p)

    def feature_maps(self, volumes: Tensor) -> list[Tensor]:
        padded = pad_evenly(volumes, self.map_strides[-1])
        x, maps = self.stem(fold(padded, self.map_strides[0], quick_layout=self.training)), []
        for stage in self.stages:
            x = checkpoint(stage, x, use_reentrant=False) if self.recompute and torch.is_grad_enabled() else stage(x)
            maps.append(x)
        return maps

    def forward(self, volumes: Tensor) -> Tensor:
        return self.dropout(self.feature_maps(volumes)[-1].mean((2, 3, 4)))

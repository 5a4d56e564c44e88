"""A U-Net as nnU-Net's residual presets build it: basic blocks, instance normalisation and a light decoder."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from neurocl.models.encoders.base import Encoder
from neurocl.models.folding import fold

_DETAIL_WIDTH = 16


def _normalised(inputs: int, outputs: int, side: int = 3, stride: int = 1) -> list[nn.Module]:
    # A group for each channel is instance normalisation that keeps a channels-last layout.
    return [nn.Conv3d(inputs, outputs, side, stride, side // 2, bias=False), nn.GroupNorm(outputs, outputs)]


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
    """From a folded network's features to the voxels, where the image joins again to place the edges."""

    def __init__(self, channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.enlarge = nn.ConvTranspose3d(width, _DETAIL_WIDTH, stride, stride)
        self.image = nn.Conv3d(channels, _DETAIL_WIDTH, 3, padding=1, bias=False)

    def forward(self, x: Tensor, volumes: Tensor) -> Tensor:
        return functional.leaky_relu(self.enlarge(x) + self.image(fold(volumes, 1, quick_layout=True)), inplace=True)


class UNetDecoder(nn.Module):
    def __init__(self, channels: int, widths: Sequence[int], stride: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.enlargements = nn.ModuleList(nn.ConvTranspose3d(coarse, fine, 2, 2) for fine, coarse in pairwise(widths))
        self.blocks = nn.ModuleList(nn.Sequential(*_activated(2 * width, width)) for width in widths[:-1])
        self.detail = _Detail(channels, widths[0], stride) if stride > 1 else None
        self.head = nn.Sequential(
            nn.Dropout3d(dropout), nn.Conv3d(_DETAIL_WIDTH if self.detail else widths[0], outputs, 1)
        )

    def layers(self) -> list[nn.Module]:
        return [*self.enlargements, *self.blocks]

    def forward(self, volumes: Tensor, maps: list[Tensor]) -> Tensor:
        x = maps[-1]
        for level in reversed(range(len(self.blocks))):
            x = self.blocks[level](torch.cat([self.enlargements[level](x), maps[level]], dim=1))
        return self.head(self.detail(x, volumes) if self.detail else x).contiguous()


class ResidualEncoder(Encoder):
    """Its features are the deepest map's mean. Volumes are padded at their far ends to whole strides."""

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
        gaps = [part for size in reversed(volumes.shape[2:]) for part in (0, -size % self.map_strides[-1])]
        padded = functional.pad(volumes, gaps) if any(gaps) else volumes
        x, maps = self.stem(fold(padded, self.map_strides[0], quick_layout=True)), []
        for stage in self.stages:
            x = checkpoint(stage, x, use_reentrant=False) if self.recompute and torch.is_grad_enabled() else stage(x)
            maps.append(x)
        return maps

    def forward(self, volumes: Tensor) -> Tensor:
        return self.dropout(self.feature_maps(volumes)[-1].mean((2, 3, 4)))

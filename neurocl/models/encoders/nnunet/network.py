"""nnU-Net's plain and residual U-Nets. The modules have its names, so that weights pass both ways."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from neurocl.models.encoders.base import Encoder, Tokens
from neurocl.models.norms import ViewNorm
from neurocl.models.patches import pad_evenly

Sides = tuple[int, int, int]
_ONE = (1, 1, 1)


def _named(**parts: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(parts))


def _layer(inputs: int, outputs: int, kernel: Sides, stride: Sides = _ONE, bias: bool = True) -> nn.Sequential:
    x, y, z = (side // 2 for side in kernel)
    return _named(conv=nn.Conv3d(inputs, outputs, kernel, stride, (x, y, z), bias=bias), norm=ViewNorm(outputs))


def _activated(inputs: int, outputs: int, kernel: Sides, stride: Sides = _ONE) -> nn.Sequential:
    return _layer(inputs, outputs, kernel, stride).append(nn.LeakyReLU(inplace=True))


def _plain(depth: int, inputs: int, outputs: int, kernel: Sides, stride: Sides = _ONE) -> nn.Sequential:
    first = _activated(inputs, outputs, kernel, stride)
    return _named(convs=nn.Sequential(first, *(_activated(outputs, outputs, kernel) for _ in range(depth - 1))))


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: Sides, stride: Sides = _ONE) -> None:
        super().__init__()
        self.conv1, self.conv2 = _activated(inputs, outputs, kernel, stride), _layer(outputs, outputs, kernel)
        pooling = [nn.AvgPool3d(stride)] if stride != _ONE else []
        self.skip = nn.Sequential(*pooling, *([_layer(inputs, outputs, _ONE, bias=False)] if inputs != outputs else []))

    def forward(self, x: Tensor) -> Tensor:
        return functional.leaky_relu(self.conv2(self.conv1(x)) + self.skip(x), inplace=True)


def _residual(depth: int, inputs: int, outputs: int, kernel: Sides, stride: Sides) -> nn.Sequential:
    first = _Block(inputs, outputs, kernel, stride)
    return _named(blocks=nn.Sequential(first, *(_Block(outputs, outputs, kernel) for _ in range(depth - 1))))


def _start_as_nnunet(network: nn.Module) -> None:
    for module in network.modules():
        if isinstance(module, nn.Conv3d | nn.ConvTranspose3d):
            nn.init.kaiming_normal_(module.weight, a=0.01)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        if isinstance(module, _Block):
            nn.init.zeros_(module.conv2.get_parameter("norm.weight"))


def _turned(x: Tensor, axes: Sequence[int]) -> Tensor:
    return x.permute(0, 1, *(axis + 2 for axis in axes))


def _turned_back(x: Tensor, axes: Sequence[int]) -> Tensor:
    return _turned(x, [axes.index(axis) for axis in range(3)])


class PlannedDecoder(nn.Module):
    def __init__(self, encoder: "PlannedEncoder", outputs: int) -> None:
        super().__init__()
        self.stages, self.transpconvs, self._axes = nn.ModuleList(), nn.ModuleList(), encoder.axes
        levels = reversed(list(enumerate(pairwise(encoder.map_channels))))
        for depth, (level, (fine, coarse)) in zip(encoder.decoder_depths, levels, strict=True):
            stride = encoder.strides[level + 1]
            self.transpconvs.append(nn.ConvTranspose3d(coarse, fine, stride, stride))
            self.stages.append(_plain(depth, 2 * fine, fine, encoder.kernels[level]))
        self.head = nn.Sequential(nn.Dropout(encoder.dropout.p), nn.Conv3d(encoder.map_channels[0], outputs, 1))
        _start_as_nnunet(self)

    def layers(self) -> list[nn.Module]:
        return [*self.transpconvs, *self.stages]

    def forward(self, volumes: Tensor, maps: list[Tensor]) -> Tensor:
        x, *skips = (_turned(each, self._axes) for each in reversed(maps))
        for enlarge, stage, skip in zip(self.transpconvs, self.stages, skips, strict=True):
            x = stage(torch.cat([enlarge(x), skip], dim=1))
        return _turned_back(self.head(x), self._axes).contiguous()


class PlannedEncoder(Encoder):
    """Its features are the deepest map's mean. Within, the volumes' axes are in the order `axes`."""

    def __init__(
        self,
        channels: int,
        *,
        features: Sequence[int],
        kernels: Sequence[Sides],
        strides: Sequence[Sides],
        encoder_depths: Sequence[int],
        decoder_depths: Sequence[int],
        residual: bool,
        axes: Sequence[int],
        dropout: float,
        activation_checkpointing: bool,
    ) -> None:
        super().__init__()
        self.stem = _plain(1, channels, features[0], kernels[0]) if residual else nn.Sequential()
        inputs = [features[0] if residual else channels, *features[:-1]]
        stages = zip(encoder_depths, inputs, features, kernels, strides, strict=True)
        self.stages = nn.ModuleList(_residual(*own) if residual else nn.Sequential(_plain(*own)) for own in stages)
        self.kernels, self.strides, self.decoder_depths, self.axes = kernels, strides, decoder_depths, list(axes)
        self.dropout, self.recompute = nn.Dropout(dropout), activation_checkpointing
        totals = [[*map(math.prod, zip(*strides[: stage + 1], strict=True))] for stage in range(len(strides))]
        self.map_channels, self.map_strides = list(features), [math.lcm(*total) for total in totals]
        self._to_cubes = [self.map_strides[-1] // totals[-1][self.axes.index(axis)] for axis in range(3)]
        self.out_features = features[-1]
        _start_as_nnunet(self)

    def layers(self) -> list[nn.Module]:
        return [*self.stem, *self.stages]

    def build_decoder(self, outputs: int) -> nn.Module:
        return PlannedDecoder(self, outputs)

    def feature_maps(self, volumes: Tensor) -> list[Tensor]:
        """Along an axis that the plans halve less often, a map is finer than its `map_strides` says."""
        x, maps = self.stem(_turned(pad_evenly(volumes, self.map_strides[-1]), self.axes)), []
        for stage in self.stages:
            x = checkpoint(stage, x, use_reentrant=False) if self.recompute and torch.is_grad_enabled() else stage(x)
            maps.append(_turned_back(x, self.axes))
        return maps

    def encode(self, volumes: Tensor) -> Tokens:
        grid = functional.avg_pool3d(self.feature_maps(volumes)[-1], self._to_cubes).flatten(2).mT
        return Tokens(grid.mean(1), grid)

    def forward(self, volumes: Tensor) -> Tensor:
        return self.dropout(self.feature_maps(volumes)[-1].mean((2, 3, 4)))

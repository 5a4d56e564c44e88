"""3D ResNets from MONAI, with a strided stem and normalisation that does not depend on the rank count."""

import math
from functools import partial

import torch
from monai.networks.nets import ResNet
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from neurocl.models.batch_norm import GlobalBatchNorm
from neurocl.models.capturing import is_captured
from neurocl.models.encoders.base import Encoder


def replace_norms(network: nn.Module, norm: str) -> None:
    """MONAI's `norm` argument reaches only the stem, so the blocks' BatchNorm is swapped here."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm3d):
                width = child.num_features
                groups = math.gcd(max(width // 2, 1), width, 8)
                setattr(parent, name, GlobalBatchNorm(width) if norm == "batch" else nn.GroupNorm(groups, width))


class StemConvolution(nn.Module):
    """A 3D convolution without bias. A CPU runs one with few input channels faster as a 2D one."""

    def __init__(self, weight: nn.Parameter, stride: int = 2) -> None:
        super().__init__()
        self.weight, self.stride = weight, stride

    def forward(self, volumes: Tensor) -> Tensor:
        side = self.weight.shape[2]
        if volumes.device.type != "cpu" or is_captured():
            return functional.conv3d(volumes, self.weight, stride=self.stride, padding=side // 2)
        # Each slice takes its neighbours as channels. The result is channels-last, which later layers keep: that is
        # faster on a CPU too, whereas CUDA's GroupNorm has no such kernel and would copy back and forth.
        slabs = functional.pad(volumes, (0, 0, 0, 0, side // 2, side // 2)).unfold(2, side, self.stride)
        slices = slabs.movedim(1, 4).flatten(4).flatten(0, 1).movedim(3, 1)
        slices = slices.contiguous(memory_format=torch.channels_last)
        maps = functional.conv2d(slices, self.weight.flatten(1, 2), stride=self.stride, padding=side // 2)
        maps = maps.unflatten(0, (len(volumes), -1)).transpose(1, 2)
        # In that layout a CPU's GroupNorm loses digits on large maps, which only training can spare.
        return maps if self.training else maps.contiguous()


class PaddedShortcut(nn.Module):
    """Every other voxel, with zeros for the new channels. MONAI's own passes no gradient back."""

    def __init__(self, stride: int, planes: int, **_: int) -> None:
        super().__init__()
        self._step, self._planes = slice(None, None, stride), planes

    def forward(self, x: Tensor) -> Tensor:
        return functional.pad(x[..., self._step, self._step, self._step], (*[0] * 7, self._planes - x.shape[1]))


def _regional_means(maps: Tensor, regions: int) -> Tensor:
    if not is_captured():
        return functional.adaptive_avg_pool3d(maps, regions)
    # ONNX pools only in windows of one size.
    for size in map(int, maps.shape[2:]):
        bounds = ((index * size // regions, math.ceil((index + 1) * size / regions)) for index in range(regions))
        maps = torch.stack([maps[:, :, start:stop].mean(2) for start, stop in bounds], dim=4)
    return maps


class ResNet3d(Encoder):
    def __init__(
        self,
        channels: int,
        block: str,
        depths: list[int],
        width: int,
        *,
        norm: str,
        stem: str,
        shortcut: str,
        regions: int | None,
        dropout: float,
        activation_checkpointing: bool,
    ) -> None:
        super().__init__()
        widths, light = [width << stage for stage in range(4)], stem == "light"
        stride, kind = 1 if stem == "unstrided" else 2, "A" if shortcut == "padded" else "B"
        net = ResNet(block, depths, widths, 3, channels, 5 if light else 7, shortcut_type=kind, feed_forward=False)
        for first in (net.layer1[0], net.layer2[0], net.layer3[0], net.layer4[0]):
            if isinstance(first.downsample, partial):
                first.downsample = PaddedShortcut(**first.downsample.keywords)
        replace_norms(net, norm)
        # The light stem pools first, so that norm and activation touch an eighth of the voxels.
        self.stem = nn.Sequential(
            StemConvolution(net.conv1.weight, stride), *([net.maxpool] if light else []), net.bn1, net.act
        )
        self.pool = nn.Identity() if light else net.maxpool
        self.stages = nn.ModuleList([net.layer1, net.layer2, net.layer3, net.layer4])
        self.dropout = nn.Dropout(dropout)
        self.recompute = activation_checkpointing
        self.map_channels = [widths[0], *(width * (4 if block == "bottleneck" else 1) for width in widths)]
        self.map_strides = [4 if light else stride, *(stride << stage for stage in range(1, 5))]
        self.regions = regions or 0
        self.out_features = self.pooled_features + widths[0] * self.regions**3

    @property
    def pooled_features(self) -> int:
        return self.map_channels[-1]

    def layers(self) -> list[nn.Module]:
        return [self.stem, *self.stages]

    def _run(self, part: nn.Module, x: Tensor) -> Tensor:
        return checkpoint(part, x, use_reentrant=False) if self.recompute and torch.is_grad_enabled() else part(x)

    def feature_maps(self, volumes: Tensor) -> list[Tensor]:
        maps = [self._run(self.stem, volumes)]
        x = self.pool(maps[0])
        for stage in self.stages:
            x = self._run(stage, x)
            maps.append(x)
        return maps

    def forward(self, volumes: Tensor) -> Tensor:
        maps = self.feature_maps(volumes)
        features = maps[-1].mean((2, 3, 4))
        if self.regions:
            # All regions together weigh as much as one pooled map, so distances still follow the deep features.
            regional = _regional_means(maps[0], self.regions).flatten(1) / self.regions**1.5
            features = torch.cat([features, regional], dim=1)
        return self.dropout(features)

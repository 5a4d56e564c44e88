"""3D ResNets from MONAI, with a strided stem and normalisation that does not depend on the rank count."""

import math

import torch
from monai.networks.nets import ResNet
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from neurocl.models.batch_norm import GlobalBatchNorm
from neurocl.models.encoder import Encoder, EncoderSettings

BLOCKS = {
    "resnet10": ("basic", [1, 1, 1, 1]),
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
}
DEFAULT_WIDTH = 64


def replace_norms(network: nn.Module, norm: str) -> None:
    """MONAI's `norm` argument reaches only the stem, so the blocks' BatchNorm is swapped here."""
    for parent in list(network.modules()):
        for name, child in parent.named_children():
            if isinstance(child, nn.BatchNorm3d):
                width = child.num_features
                groups = math.gcd(max(width // 2, 1), width, 8)
                setattr(parent, name, GlobalBatchNorm(width) if norm == "batch" else nn.GroupNorm(groups, width))


class ResNet3d(Encoder):
    def __init__(self, settings: EncoderSettings, channels: int) -> None:
        super().__init__()
        block, depths = BLOCKS[settings.name]
        widths = [(settings.width or DEFAULT_WIDTH) << stage for stage in range(4)]
        light = settings.stem == "light"
        net = ResNet(block, depths, widths, 3, channels, 5 if light else 7, conv1_t_stride=2, feed_forward=False)
        replace_norms(net, settings.norm)
        # The light stem pools first, so that norm and activation touch an eighth of the voxels.
        self.stem = nn.Sequential(net.conv1, *([net.maxpool] if light else []), net.bn1, net.act)
        self.pool = nn.Identity() if light else net.maxpool
        self.stages = nn.ModuleList([net.layer1, net.layer2, net.layer3, net.layer4])
        self.dropout = nn.Dropout(settings.dropout)
        self.recompute = settings.activation_checkpointing
        self.map_channels = [widths[0], *(width * (4 if block == "bottleneck" else 1) for width in widths)]
        self.map_strides = [4 if light else 2, 4, 8, 16, 32]
        self.regions, self.pooled_features = settings.regions or 0, self.map_channels[-1]
        self.out_features = self.pooled_features + widths[0] * self.regions**3

    def layers(self) -> list[nn.Module]:
        return [self.stem, *self.stages]

    def _run(self, part: nn.Module, x: Tensor) -> Tensor:
        return checkpoint(part, x, use_reentrant=False) if self.recompute and torch.is_grad_enabled() else part(x)

    def feature_maps(self, volumes: Tensor) -> list[Tensor]:
        if volumes.device.type == "cpu":
            # Measured faster on a CPU. CUDA's GroupNorm has no such kernel and would copy back and forth.
            volumes = torch.empty_like(volumes, memory_format=torch.channels_last_3d).copy_(volumes)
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
            regional = nn.functional.adaptive_avg_pool3d(maps[0], self.regions).flatten(1) / self.regions**1.5
            features = torch.cat([features, regional], dim=1)
        return self.dropout(features)

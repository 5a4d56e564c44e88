"""A segmentation decoder on the feature maps of a neurocl ResNet or ViT."""

import math
from collections.abc import Sequence
from itertools import pairwise

from monai.networks.blocks import UnetResBlock
from torch import Tensor, nn
from torch.nn import functional

from neurocl.models.encoders.base import Encoder


def _resize(x: Tensor, shape: Sequence[int]) -> Tensor:
    return x if x.shape[2:] == tuple(shape) else functional.interpolate(x, tuple(shape), mode="trilinear")


class Decoder(nn.Module):
    """A feature pyramid from the encoder's deepest stride down to `stride`, where the image itself joins.

    The deepest map feeds the coarsest level, and each earlier map the next finer one. A map that is coarser than
    its level, as a ViT's are, is enlarged.
    """

    def __init__(
        self, encoder: Encoder, inputs: int, outputs: int, stride: int, widths: list[int], norm: tuple, dropout: float
    ) -> None:
        super().__init__()
        self.scales = [1]
        while stride * self.scales[-1] < encoder.map_strides[-1]:
            self.scales.append(2 * self.scales[-1])
        levels, maps = len(self.scales), len(encoder.map_channels)
        widths = [widths[min(level, len(widths) - 1)] for level in range(levels)]
        self.level_of = [max(levels - maps + index, 0) for index in range(maps)]
        self.image = UnetResBlock(3, inputs, widths[0], 3, 1, norm)
        self.laterals = nn.ModuleList(
            nn.Conv3d(channels, widths[level], 1)
            for channels, level in zip(encoder.map_channels, self.level_of, strict=True)
        )
        self.narrowings = nn.ModuleList(nn.Conv3d(coarse, fine, 1) for fine, coarse in pairwise(widths))
        self.blocks = nn.ModuleList(UnetResBlock(3, width, width, 3, 1, norm) for width in widths)
        self.head = nn.Sequential(nn.Dropout3d(dropout), nn.Conv3d(widths[0], outputs, 1))

    def forward(self, image: Tensor, maps: list[Tensor]) -> Tensor:
        """`image [B, inputs, X, Y, Z]` lies on the finest level, as do the logits `[B, outputs, X, Y, Z]`."""
        arriving: list[list[Tensor]] = [[self.image(image)], *([] for _ in self.scales[1:])]
        for lateral, features, level in zip(self.laterals, maps, self.level_of, strict=True):
            arriving[level].append(lateral(features))
        for level, scale in reversed(list(enumerate(self.scales))):
            shape = [math.ceil(size / scale) for size in image.shape[2:]]
            x = self.blocks[level](sum(_resize(part, shape) for part in arriving[level]))
            if level:
                arriving[level - 1].append(self.narrowings[level - 1](x))
        return self.head(x)

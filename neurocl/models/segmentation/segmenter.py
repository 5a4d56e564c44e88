"""Segmentation networks: four from MONAI, and a decoder on a neurocl encoder."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

import torch
from monai.networks.nets import DynUNet, SegResNet, SwinUNETR, UNet
from pydantic import BeforeValidator, Field, PositiveInt, model_validator
from torch import Tensor, nn

from neurocl.errors import NeuroclError
from neurocl.models.encoders.base import NAMES, EncoderSettings, build_encoder, canonical_name
from neurocl.models.segmentation.decoder import Decoder

NETWORKS = ("dynunet", "segresnet", "unet", "swinunetr")
_WIDEST = 320
_SWIN_STRIDE = 32
_BACKGROUND_ODDS = 20
_LAST_CONVOLUTIONS = {
    "dynunet": "network.output_block.conv.conv",
    "segresnet": "network.conv_final.2.conv",
    "unet": "network.model.2.1.conv.unit0.conv",
    "swinunetr": "network.out.conv.conv",
}


class SegmenterSettings(EncoderSettings):
    name: Annotated[Literal[NETWORKS + NAMES], BeforeValidator(canonical_name)] = "dynunet"  # type: ignore[valid-type]
    filters: Annotated[int, Field(ge=2)] = 24
    levels: Annotated[int, Field(ge=3, le=7)] = 4
    stem_stride: PositiveInt = 1

    @model_validator(mode="after")
    def _check_network(self) -> Self:
        if self.name in NETWORKS and self.width:
            raise ValueError(f"model.width is an encoder's. The width of {self.name} is model.filters")
        if self.name in NETWORKS and self.name != "swinunetr" and self.activation_checkpointing:
            raise ValueError(f"{self.name} has no model.activation_checkpointing. Lower train.chunk_size instead")
        if self.name == "swinunetr" and self.filters % 12:
            raise ValueError(f"swinunetr needs model.filters in multiples of 12, not {self.filters}")
        return self

    def check_patch(self, patch: Sequence[int]) -> None:
        """Refuse a patch that the network cannot halve as often as it must."""
        if self.name in NETWORKS:
            unit = self.stem_stride * (_SWIN_STRIDE if self.name == "swinunetr" else 2 ** (self.levels - 1))
        else:
            unit = math.lcm(self.stem_stride, self.patch_size if self.name.startswith("vit") else 1)
        if any(side % unit for side in patch):
            raise NeuroclError(
                f"task.patch={list(patch)} does not fit this {self.name}, which needs multiples of {unit}. "
                f"Use task.patch={[math.ceil(side / unit) * unit for side in patch]}."
            )


def fold(volumes: Tensor, stride: int) -> Tensor:
    """`[B, C, X, Y, Z]` to `[B, C * stride^3, X / stride, ...]`: each cube of voxels becomes channels."""
    batch, channels, x, y, z = volumes.shape
    cubes = volumes.reshape(batch, channels, x // stride, stride, y // stride, stride, z // stride, stride)
    return cubes.permute(0, 1, 3, 5, 7, 2, 4, 6).flatten(1, 4)


def unfold(volumes: Tensor, stride: int) -> Tensor:
    """The inverse of `fold`."""
    batch, _, x, y, z = volumes.shape
    cubes = volumes.unflatten(1, (-1, stride, stride, stride)).permute(0, 1, 5, 2, 6, 3, 7, 4)
    return cubes.reshape(batch, -1, x * stride, y * stride, z * stride)


def _monai_network(settings: SegmenterSettings, inputs: int, outputs: int, widths: list[int], norm: tuple) -> nn.Module:
    levels, dropout = settings.levels, settings.dropout
    halvings = [2] * (levels - 1)
    if settings.name == "unet":
        # UNet also normalises its logits, whose count need not divide into groups.
        return UNet(
            3, inputs, outputs, widths, halvings, num_res_units=2, norm=("group", {"num_groups": 1}), dropout=dropout
        )
    if settings.name == "segresnet":
        down, up = [1, *halvings[1:], 4], [1] * (levels - 1)
        return SegResNet(3, widths[0], inputs, outputs, dropout or None, norm=norm, blocks_down=down, blocks_up=up)
    if settings.name == "swinunetr":
        options = {"norm_name": norm, "drop_rate": dropout, "use_checkpoint": settings.activation_checkpointing}
        return SwinUNETR(inputs, outputs, feature_size=widths[0], **options)
    network = DynUNet(
        3, inputs, outputs, [3] * levels, [1, *halvings], halvings, widths, dropout or None, norm, res_block=True
    )
    # These are second names for the parts of `skip_layers`, under which every weight would be saved twice.
    del network.input_block, network.downsamples, network.bottleneck, network.upsamples
    return network


class Segmenter(nn.Module):
    """Maps patches `[B, C, X, Y, Z]` to logits `[B, classes, X, Y, Z]`. Every norm is of one sample.

    With `stem_stride` 2 the network works on folded voxels: nothing is lost, and it has an eighth of the positions.
    """

    def __init__(self, settings: SegmenterSettings, channels: int, classes: int, patch: Sequence[int]) -> None:
        super().__init__()
        self.stride, self.name = settings.stem_stride, settings.name
        inputs, outputs = channels * self.stride**3, classes * self.stride**3
        widths = [min(settings.filters << level, max(_WIDEST, settings.filters)) for level in range(settings.levels)]
        norm = ("group", {"num_groups": math.gcd(settings.filters, 8)})
        if settings.name in NETWORKS:
            self.network = _monai_network(settings, inputs, outputs, widths, norm)
        else:
            self.encoder = build_encoder(settings, channels, patch)
            self.decoder = Decoder(self.encoder, inputs, outputs, self.stride, widths, norm, settings.dropout)
        self._start_as_background(self.get_submodule(_LAST_CONVOLUTIONS.get(self.name, "decoder.head.1")), classes)

    @torch.no_grad()
    def _start_as_background(self, head: Any, classes: int) -> None:
        """From even odds, early training spends the features on learning that most voxels are background.

        The voxels of a folded cube start with the same weights, so that the first masks are no chequerboard.
        """
        weights, biases = head.weight.unflatten(0, (classes, -1)), head.bias.view(classes, -1)
        weights.copy_(weights[:, :1].clone())
        biases.zero_()[0] = math.log(_BACKGROUND_ODDS * (classes - 1))

    def forward(self, volumes: Tensor) -> Tensor:
        x = fold(volumes, self.stride)
        if x.device.type == "cpu" and self.name not in ("unet", "swinunetr"):
            # A CPU's convolutions take about a quarter less time in this layout.
            x = torch.empty_like(x, memory_format=torch.channels_last_3d).copy_(x)
        logits = self.network(x) if self.name in NETWORKS else self.decoder(x, self.encoder.feature_maps(volumes))
        return unfold(logits, self.stride).contiguous()

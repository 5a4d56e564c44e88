"""3D ResNets."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, Self

from pydantic import PositiveInt, model_validator

from neurocl.models.encoders.settings import EncoderSettings

if TYPE_CHECKING:
    from neurocl.models.encoders.base import Encoder

BLOCKS = {
    "resnet10": ("basic", [1, 1, 1, 1]),
    "resnet18": ("basic", [2, 2, 2, 2]),
    "resnet34": ("basic", [3, 4, 6, 3]),
    "resnet50": ("bottleneck", [3, 4, 6, 3]),
}


class ResNetSettings(EncoderSettings):
    family = "a resnet"

    width: PositiveInt | None = None
    norm: Literal["group", "batch"] = "group"
    stem: Literal["standard", "light", "unstrided"] = "standard"
    shortcut: Literal["projected", "padded"] = "projected"
    regions: PositiveInt | None = None

    @model_validator(mode="after")
    def _check_norm(self) -> Self:
        if self.norm == "batch" and self.activation_checkpointing:
            raise ValueError("model.activation_checkpointing would update BatchNorm twice. Use model.norm=group")
        return self

    def first_width(self) -> int:
        return self.width or 64

    def build(self, channels: int, shape: Sequence[int]) -> "Encoder":
        from neurocl.models.encoders.resnet.network import ResNet3d

        names = {"norm", "stem", "shortcut", "regions", "dropout", "activation_checkpointing"}
        options = self.model_dump(include=names)
        return ResNet3d(channels, *BLOCKS[self.name], self.first_width(), **options)


REGISTERED = dict.fromkeys(BLOCKS, ResNetSettings)

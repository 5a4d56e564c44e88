"""What every encoder offers, and the settings that choose one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, PositiveInt, model_validator
from torch import Tensor, nn

from neurocl.config.settings import FAMILY_KEYS, BelowOne, ModelSettings

NAMES = ("resnet10", "resnet18", "resnet34", "resnet50", "vit-tiny", "vit-small", "vit-base", "vit-large")
_SPELLINGS = {re.sub("-", "", name): name for name in NAMES} | {f"vit{name[4]}": name for name in NAMES[4:]}

# The keys that decide what the weights mean. A model that starts from saved weights takes them from there.
ARCHITECTURE = ("name", "width", "norm", "stem", "regions", "patch_size", "depth", "skip_background")


def canonical_name(name: Any) -> Any:
    """`ResNet-18` and `vit_b` are as good as `resnet18` and `vit-base`."""
    return _SPELLINGS.get(re.sub("[-_]", "", str(name).lower()), name)


class EncoderSettings(ModelSettings):
    name: Annotated[Literal[NAMES], BeforeValidator(canonical_name)] = "resnet18"  # type: ignore[valid-type]
    width: PositiveInt | None = None
    norm: Literal["group", "batch"] = "group"
    stem: Literal["standard", "light"] = "standard"
    regions: PositiveInt | None = None
    patch_size: PositiveInt = 16
    depth: PositiveInt | None = None
    skip_background: bool = False
    dropout: BelowOne = 0.0
    drop_path: BelowOne = 0.0
    activation_checkpointing: bool = False

    @model_validator(mode="after")
    def _check_family(self) -> Self:
        for family, keys in FAMILY_KEYS.items():
            for key in keys:
                if not self.name.startswith(family) and getattr(self, key) != type(self).model_fields[key].default:
                    raise ValueError(f"model.{key} applies to a {family}, not to model.name={self.name}")
        if self.norm == "batch" and self.activation_checkpointing:
            raise ValueError("model.activation_checkpointing would update BatchNorm twice. Use model.norm=group")
        return self


class Encoder(nn.Module, ABC):
    """Maps volumes `[B, C, X, Y, Z]` to features `[B, out_features]`."""

    out_features: int
    # The leading features, pooled over the whole volume. Any others are tied to a place in it.
    pooled_features: int
    map_channels: list[int]
    map_strides: list[int]

    @abstractmethod
    def feature_maps(self, volumes: Tensor) -> list[Tensor]:
        """Unpooled features from shallow to deep, each `[B, map_channels[i], ...]` at `map_strides[i]`."""

    @abstractmethod
    def layers(self) -> list[nn.Module]:
        """The parts from input to output, for layer-wise rates."""

    def fit_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """Adapt weights that were trained on volumes of another shape."""
        return weights


def build_encoder(settings: EncoderSettings, channels: int, shape: Sequence[int]) -> Encoder:
    # MONAI and timm each take seconds to import, and a run needs only one of them.
    if settings.name.startswith("vit"):
        from neurocl.models.encoders.vit import ViT3d

        return ViT3d(settings, channels, shape)
    from neurocl.models.encoders.resnet import ResNet3d

    return ResNet3d(settings, channels)


def describe_encoder(settings: EncoderSettings, channels: int, shape: Sequence[int]) -> dict[str, Any]:
    """The arguments of `build_encoder`, as the `encoder` entry of a model card."""
    return {"settings": settings.model_dump(include=set(ARCHITECTURE)), "channels": channels, "shape": list(shape)}

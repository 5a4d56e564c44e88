"""The networks that nnU-Net plans."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, PositiveInt, model_validator

from neurocl.errors import NeuroclError
from neurocl.models.encoders.nnunet.plans import read_plans
from neurocl.models.encoders.settings import EncoderSettings

if TYPE_CHECKING:
    from neurocl.models.encoders.base import Encoder

Sides = tuple[PositiveInt, PositiveInt, PositiveInt]


class NnUNetSettings(EncoderSettings):
    family = "an nnunet"

    # It stands for the keys that follow, so that a model needs no file beside it.
    plans: Path | None = Field(None, exclude=True)
    features: tuple[PositiveInt, ...] = ()
    kernels: tuple[Sides, ...] = ()
    strides: tuple[Sides, ...] = ()
    encoder_depths: tuple[PositiveInt, ...] = ()
    decoder_depths: tuple[PositiveInt, ...] = ()
    residual: bool = False
    axes: tuple[int, int, int] = (0, 1, 2)

    @model_validator(mode="before")
    @classmethod
    def _from_plans(cls, given: Any) -> Any:
        planned = read_plans(str(given["plans"])) if given.get("plans") else {}
        for key in (key for key, value in planned.items() if given.get(key, value) != value):
            raise ValueError(f"model.plans has {key}={planned[key]}, and the weights or your keys have {given[key]}")
        return {**given, **planned}

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        stages = {*map(len, (self.features, self.kernels, self.strides, self.encoder_depths))}
        if self.features and (stages != {len(self.decoder_depths) + 1} or self.strides[0] != (1, 1, 1)):
            raise ValueError("An nnunet needs an entry for each stage in each list, and a first stage without stride")
        if sorted(self.axes) != [0, 1, 2]:
            raise ValueError("model.axes is an order of 0, 1 and 2")
        return self

    def stride(self) -> int:
        return math.lcm(*map(math.prod, zip(*self.strides, strict=True)))

    def build(self, channels: int, shape: Sequence[int]) -> "Encoder":
        from neurocl.models.encoders.nnunet.network import PlannedEncoder

        if not self.features:
            raise NeuroclError("model.name=nnunet needs model.plans, the plans file that nnU-Net wrote.")
        names = {*NnUNetSettings.own_keys(), "dropout", "activation_checkpointing"}
        return PlannedEncoder(channels, **self.model_dump(include=names))


REGISTERED = {"nnunet": NnUNetSettings}

"""The residual-encoder U-Net."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from pydantic import Field, PositiveInt

from neurocl.config.section import Section
from neurocl.models.encoders.settings import EncoderSettings

if TYPE_CHECKING:
    from neurocl.models.encoders.base import Encoder

_WIDEST = 320


class UNetShape(Section):
    """The keys that every network with a dense output has."""

    filters: Annotated[int, Field(ge=2)] = 24
    levels: Annotated[int, Field(ge=3, le=7)] = 4
    stem_stride: PositiveInt = 1

    def widths(self) -> list[int]:
        return [min(self.filters << level, max(_WIDEST, self.filters)) for level in range(self.levels)]


class ResUNetSettings(UNetShape, EncoderSettings):
    family = "a resunet"

    # Residual blocks at each level; the last number also serves any further levels.
    blocks: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (1,)

    def stride(self) -> int:
        return self.stem_stride << (self.levels - 1)

    def build(self, channels: int, shape: Sequence[int]) -> "Encoder":
        from neurocl.models.encoders.resunet.network import ResidualEncoder

        blocks = [self.blocks[min(level, len(self.blocks) - 1)] for level in range(self.levels)]
        options = self.model_dump(include={"stem_stride", "dropout", "activation_checkpointing"})
        return ResidualEncoder(channels, self.widths(), blocks, **options)


REGISTERED = {"resunet": ResUNetSettings}

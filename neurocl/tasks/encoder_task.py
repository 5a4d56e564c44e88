"""What the tasks share that feed whole, augmented scans to a neurocl encoder."""

from dataclasses import replace
from typing import Any

from neurocl.augment.apply import augment
from neurocl.augment.draw import Draw, draw_view
from neurocl.augment.settings import AugmentSettings
from neurocl.config.settings import Settings
from neurocl.data.sampling.sampler import Stream, random_for
from neurocl.engine.task import Batch, Task
from neurocl.errors import NeuroclError
from neurocl.models.encoders.base import Encoder, EncoderSettings, build_encoder, describe_encoder


class EncoderTaskSettings(Settings):
    model: EncoderSettings = EncoderSettings()
    augment: AugmentSettings = AugmentSettings()


class EncoderTask(Task):
    @property
    def shape(self) -> tuple[int, int, int]:
        if self.store.preprocessing.shape is None:
            raise NeuroclError(f"The scans in {self.store.path} differ in extent. Prepare them again with --shape.")
        return self.store.preprocessing.shape

    def build_encoder(self) -> Encoder:
        return build_encoder(self.settings.model, len(self.store.preprocessing.channels), self.shape)

    def draw(self, step: int, slot: int, turn: int | None = None) -> Draw:
        rng = random_for(self.settings.run.seed, Stream.VIEW, step, slot)
        turn = int(rng.integers(1 << 30)) if turn is None else turn
        return draw_view(self.settings.augment, rng, self.shape, self.store.preprocessing.spacing, turn)

    def augment(self, batch: Batch) -> Batch:
        spacing, keep_background = self.store.preprocessing.spacing, self.settings.model.skip_background
        return replace(
            batch, inputs={"volumes": augment(batch.inputs["volumes"], batch.draws, spacing, keep_background)}
        )

    def card(self) -> dict[str, Any]:
        return {"encoder": describe_encoder(self.settings.model, len(self.store.preprocessing.channels), self.shape)}

"""Masked pretraining: each scan is its own sample, and the network fills in what was hidden of it."""

from dataclasses import replace

from torch import Tensor, nn

from neurocl.data.store import Store
from neurocl.engine.task import Batch, Loss
from neurocl.tasks.cropping import CropOptions, CropTask
from neurocl.tasks.encoder_task import EncoderTaskSettings
from neurocl.tasks.masked.masking import MaskOptions
from neurocl.tasks.masked.reconstructing import Reconstructing


class MaskedOptions(MaskOptions, CropOptions):
    pass


class MaskedSettings(EncoderTaskSettings):
    task: MaskedOptions = MaskedOptions()


class Masked(Reconstructing, CropTask):
    Settings = MaskedSettings
    uses_labels = False
    figures_logged, views_pictured = 2, 12

    def __init__(self, settings: MaskedSettings, store: Store) -> None:
        super().__init__(settings, store)
        self.metrics = {"val_loss": "min"}

    def load(self, step: int, slots: range) -> Batch:
        rows, generators = self.rows(step, slots), [self.random(step, slot) for slot in slots]
        inputs = {"volumes": self.read(rows, generators), "visible": self.masking.draw(generators)}
        return Batch(rows, inputs, {}, self._draw_slots(step, slots))

    def augment(self, batch: Batch) -> Batch:
        views = self.views(batch.inputs["volumes"], batch.draws, self.shape)
        return self.masking.with_targets(replace(batch, inputs={**batch.inputs, "volumes": views}))

    def loss(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], step: int) -> Loss:
        figures = self.masking.figures(outputs["reconstruction"], targets)
        return Loss(figures.pop("error"), self.settings.train.batch_size, figures)

    def validate(self, model: nn.Module, volumes: Tensor, row: int) -> dict[str, float]:
        batch = self.masking.fixed(volumes, [row])
        figures = self.masking.figures(model(**batch.inputs)["reconstruction"], batch.targets)
        return {"val_loss": float(figures["error"]), "val_chance": float(figures["chance"])}

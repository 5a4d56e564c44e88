"""Hybrid pretraining: masked views are reconstructed, and those of one subject are each other's positives."""

from dataclasses import replace

from pydantic import PositiveFloat
from torch import Tensor

from neurocl.engine.task import Batch, Loss
from neurocl.models.encoders.base import Encoder
from neurocl.models.heads.projection import projection_head
from neurocl.tasks.contrastive.task import Contrastive, ContrastiveOptions, ContrastiveSettings
from neurocl.tasks.masked.masking import MaskOptions
from neurocl.tasks.masked.model import Reconstructor
from neurocl.tasks.masked.reconstructing import Reconstructing


class HybridOptions(MaskOptions, ContrastiveOptions):
    temperature: PositiveFloat = 0.5
    reconstruction_weight: PositiveFloat = 5.0
    contrastive_weight: PositiveFloat = 0.1


class HybridSettings(ContrastiveSettings):
    task: HybridOptions = HybridOptions()


class HybridModel(Reconstructor):
    def __init__(self, encoder: Encoder, channels: int, options: HybridOptions) -> None:
        super().__init__(encoder, channels, options)
        self.head = projection_head(encoder.pooled_features, options.projection_size)

    def project(self, features: Tensor) -> Tensor:
        return self.head(features[:, : self.encoder.pooled_features])

    def forward(self, volumes: Tensor, visible: Tensor) -> dict[str, Tensor]:
        outputs = super().forward(volumes, visible)
        return {"reconstruction": outputs["reconstruction"], "projections": self.project(outputs["features"])}


class Hybrid(Reconstructing, Contrastive):
    Settings = HybridSettings
    Model = HybridModel
    figures_logged, views_pictured = 6, 12

    def load(self, step: int, slots: range) -> Batch:
        batch, visible = super().load(step, slots), self.masking.draw(self.random(step, slot) for slot in slots)
        return replace(batch, inputs={**batch.inputs, "visible": visible})

    def augment(self, batch: Batch) -> Batch:
        return self.masking.with_targets(super().augment(batch))

    def coupled_part(self, outputs: dict[str, Tensor], targets: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        return outputs["projections"], {name: targets[name] for name in ("labels", "y") if name in targets}

    def loss(self, outputs: Tensor, targets: dict[str, Tensor], step: int) -> Loss:
        (total, count, logs), weight = super().loss(outputs, targets, step), self.settings.task.contrastive_weight
        return Loss(weight * total, count, {**logs, "chance": weight * logs["chance"], "contrastive_loss": total})

    def separate_loss(self, outputs: dict[str, Tensor], targets: dict[str, Tensor], step: int) -> Loss:
        error, chance, detail = self.masking.figures(outputs["reconstruction"], targets).values()
        weight = self.settings.task.reconstruction_weight
        logs = {"chance": weight * chance, "reconstruction_loss": error, "detail": detail}
        return Loss(weight * error, self.settings.train.batch_size, logs)

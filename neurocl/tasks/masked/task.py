"""Masked pretraining: each scan is its own sample, and the network fills in what was hidden of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from neurocl.data.store import Store
from neurocl.engine.task import Batch, Loss
from neurocl.models.saved.loading import SavedModel
from neurocl.tasks.cropping import CropOptions, CropTask
from neurocl.tasks.encoder_task import EncoderTaskSettings
from neurocl.tasks.masked.masking import Masking, MaskOptions, Reconstructor, flat_reconstruction


class MaskedOptions(MaskOptions, CropOptions):
    pass


class MaskedSettings(EncoderTaskSettings):
    task: MaskedOptions = MaskedOptions()


class Masked(CropTask):
    Settings = MaskedSettings
    uses_labels = False

    def __init__(self, settings: MaskedSettings, store: Store) -> None:
        super().__init__(settings, store)
        self.metrics = {"val_loss": "min"}

    def build_model(self) -> nn.Module:
        model = Reconstructor(self.build_encoder(), self.channels, self.settings.task)
        self.masking = Masking(self.settings.task, self.shape, model.side)
        self.training_only = ["decoder."] if model.on_tokens else []
        return model

    def initialise(self, model: Any, saved: SavedModel) -> set[str]:
        return super().initialise(model, saved) | model.take_decoder(saved, self.channels)

    def card(self) -> dict[str, Any]:
        return super().card() | {"reconstructs": self.settings.task.model_dump(include=set(MaskOptions.model_fields))}

    def load(self, step: int, slots: range) -> Batch:
        rows, generators = self.rows(step, slots), [self.random(step, slot) for slot in slots]
        inputs = {"volumes": self.read(rows, generators), "visible": self.masking.draw(generators)}
        return Batch(rows, inputs, {}, [self.draw(step, slot) for slot in slots])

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

    def pictures(self, model: nn.Module, device: torch.device) -> dict[str, Tensor]:
        rows = self.pictured_rows()
        return self.masking.pictures(model, self.masking.fixed(self.central(rows, device), rows))

    def collapse(self, figures: Mapping[str, float]) -> str | None:
        return flat_reconstruction(figures)

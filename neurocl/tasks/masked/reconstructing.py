"""What the tasks share that reconstruct hidden voxels."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from neurocl.models.saved.card import PUBLISHED
from neurocl.models.saved.loading import SavedModel
from neurocl.models.saved.transfer import take_part
from neurocl.tasks.encoder_task import EncoderTask
from neurocl.tasks.masked.masking import Masking, MaskOptions
from neurocl.tasks.masked.model import Reconstructor

_COLLAPSED_DETAIL = 0.01


class Reconstructing(EncoderTask):
    Model: ClassVar[type[Reconstructor]] = Reconstructor

    @property
    def keeps_background(self) -> bool:
        return super().keeps_background or self.settings.task.ignore_background

    def build_model(self) -> nn.Module:
        model = self.Model(self.build_encoder(), self.channels, self.settings.task)
        may_lack_channels = self.store.preprocessing.allow_missing or self.settings.augment.channel_dropout > 0
        self.masking = Masking(self.settings.task, self.shape, model.side, may_lack_channels)
        self.training_only = ["decoder."] if model.on_tokens else []
        return model

    def initialise(self, model: Any, saved: SavedModel) -> set[str]:
        """With the decoder of an earlier reconstruction or a published U-Net, if that was kept."""
        loaded = super().initialise(model, saved)
        if ((reconstructs := "reconstructs" in saved.card) or saved.card.task == PUBLISHED) and saved.weights(
            "decoder."
        ):
            has_same_outputs = reconstructs and len(saved.preprocessing.channels) == self.channels
            loaded |= take_part(model, "decoder", saved, self.channels, except_for=() if has_same_outputs else "head.")
        return loaded

    def card(self) -> dict[str, Any]:
        return super().card() | {"reconstructs": self.settings.task.model_dump(include=set(MaskOptions.model_fields))}

    def pictures(self, model: nn.Module, device: torch.device) -> dict[str, Tensor]:
        rows = self.pictured_rows()
        inputs = self.masking.fixed(self.central(rows, device), rows).inputs
        volumes, shown = inputs["volumes"], self.masking.shown(inputs["visible"])
        filled = torch.where(shown, volumes, model(**inputs)["reconstruction"])
        return {"masking/input": volumes, "masking/mask": volumes * shown, "masking/reconstruction": filled}

    def collapse(self, figures: Mapping[str, float]) -> str | None:
        if figures["detail"] >= _COLLAPSED_DETAIL:
            return super().collapse(figures)
        return (
            f"the reconstructions are flat, with {figures['detail']:.1e} of the scans' variance. "
            "Try another optim.lr or a lower task.mask_ratio."
        )

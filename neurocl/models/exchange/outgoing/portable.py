"""The part of a trained model that goes to other tools, and the check that it arrived."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from neurocl.errors import NeuroclError
from neurocl.models.saved.loading import SavedModel
from neurocl.models.segmentation.inference import SegmenterCard, WholeScans
from neurocl.registry import TASKS

TOLERANCE = 1e-4


@dataclass(frozen=True)
class Portable:
    """`network` takes `[B, *shape]`. `meaning` says what it gives, and `names` what each index of its axis 1 is."""

    network: nn.Module
    shape: tuple[int, ...]
    meaning: str
    names: list[str]
    segmenter: SegmenterCard | None = None

    def views(self, count: int) -> Tensor:
        """Noise, with another share of empty background in each view."""
        views = torch.rand(count, *self.shape, generator=torch.Generator().manual_seed(count))
        for index, view in enumerate(views, 1):
            view[:, : index * self.shape[1] // (count + 1)] = 0
        return views

    def description(self) -> dict[str, Any]:
        return {"input": ["batch", *self.shape], "output": self.meaning, "output_names": self.names}

    @torch.no_grad()
    def check(self, exported: Callable[[Tensor], Tensor], what: str) -> None:
        """At other batch sizes than it was captured with. The error counts against the outputs' size, if above 1."""
        for views in map(self.views, (1, 3)):
            ours, theirs = self.network(views), exported(views)
            if ours.shape != theirs.shape:
                raise NeuroclError(f"{what} gives {list(theirs.shape)} for {len(views)} views, so it is not written.")
            if not (error := (ours - theirs).abs().max() / ours.abs().max().clamp(min=1)) <= TOLERANCE:
                raise NeuroclError(f"{what} differs from the model by {error:.1e}, so it is not written.")


def portable(saved: SavedModel) -> Portable:
    """A segmenter's network for a patch, a fine-tuned model with its head, or else the encoder."""
    channels, whole = len(saved.preprocessing.channels), saved.preprocessing.shape
    if "segmenter" in saved.card:
        model = WholeScans(saved).eval()
        names = [model.card.names.get(value, str(value)) for value in model.values]
        meaning = f"for each voxel of a patch, a logit for each of the label values {model.values}"
        return Portable(model.network, (channels, *model.card.patch), meaning, names, model.card)
    if whole and "labels" in saved.card:
        target, classes = saved.card["labels"]["target"], saved.card["labels"]["classes"]
        meaning = f"a logit for each class of {target}" if classes else f"{target}, in the label's own unit"
        predictor = TASKS.find(saved.card.task).trained_model(saved).eval()
        return Portable(predictor, (channels, *whole), meaning, classes or [target])
    if not saved.card.encoder:
        raise NeuroclError(f"A {saved.card.task} model takes more than volumes, and exports only as --format neurocl.")
    encoder = saved.encoder()
    names = [f"f{index}" for index in range(encoder.out_features)]
    return Portable(encoder, (channels, *(whole or saved.card.encoder.shape)), f"{len(names)} features", names)

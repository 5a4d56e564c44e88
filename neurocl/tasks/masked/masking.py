"""Hiding parts of a view and scoring their reconstruction, for `masked` and `hybrid` alike."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from neurocl.config.section import Section
from neurocl.data.sampling.sampler import Stream, random_for
from neurocl.engine.task import Batch
from neurocl.errors import NeuroclError
from neurocl.models.encoders.base import Encoder
from neurocl.models.patches import middle, pad_evenly, patch_grid, voxels_of
from neurocl.models.saved.loading import SavedModel
from neurocl.models.saved.transfer import take_part

_VOXELS = (1, 2, 3, 4)
_CUBE = 8
_DECODER_DEPTH = 2
_COLLAPSED_DETAIL = 0.01


class MaskOptions(Section):
    mask_ratio: Annotated[float, Field(gt=0, lt=1)] = 0.75
    cube: PositiveInt | None = None
    decoder_depth: PositiveInt | None = None
    ignore_background: bool = False


def hidden_mean(values: Tensor, counted: Tensor) -> Tensor:
    """Each view's mean of `values [B, C, X, Y, Z]` over the `counted` voxels; 0 if there are none."""
    return (values * counted).sum(_VOXELS) / counted.expand_as(values).sum(_VOXELS).clamp(min=1)


class Reconstructor(nn.Module):
    """A ViT never gets the hidden patches. Another encoder gets zeros in their place, and has its own decoder."""

    def __init__(self, encoder: Encoder, channels: int, options: MaskOptions) -> None:
        super().__init__()
        self.encoder, self.on_tokens = encoder, encoder.can("encode_visible")
        if self.on_tokens:
            from neurocl.tasks.masked.token_decoder import TokenDecoder

            self.side = encoder.map_strides[-1]
            if options.cube not in (None, self.side):
                raise NeuroclError("A ViT hides whole patches. Unset task.cube, and set model.patch_size.")
            depth = options.decoder_depth or _DECODER_DEPTH
            self.decoder: nn.Module = TokenDecoder(encoder.map_channels[-1], channels, self.side, depth)
        else:
            encoder.require("build_decoder", "Reconstruction, unless by a ViT or a resunet,")
            if options.decoder_depth:
                raise NeuroclError("task.decoder_depth is for a ViT. A U-Net reconstructs with its own decoder.")
            self.side, self.decoder = options.cube or _CUBE, encoder.build_decoder(channels)

    def forward(self, volumes: Tensor, visible: Tensor) -> dict[str, Tensor]:
        """`visible [B, K]` has the indices of the patches that are shown."""
        shape = volumes.shape[2:]
        if self.on_tokens:
            tokens = self.encoder.encode_visible(volumes, visible)
            return {"reconstruction": self.decoder(tokens, shape), "features": tokens.pooled}
        shown = pad_evenly(volumes * voxels_of(visible, shape, self.side), self.encoder.map_strides[-1])
        maps = self.encoder.feature_maps(shown)
        return {"reconstruction": middle(self.decoder(shown, maps), shape), "features": maps[-1].mean((2, 3, 4))}

    def take_decoder(self, saved: SavedModel, channels: int) -> set[str]:
        """That of an earlier reconstruction, if its export has kept it."""
        if "reconstructs" not in saved.card or not saved.weights("decoder."):
            return set()
        has_same_outputs = len(saved.preprocessing.channels) == channels
        return take_part(self, "decoder", saved, channels, except_for=() if has_same_outputs else "head.")


class Masking:
    def __init__(self, options: MaskOptions, shape: Sequence[int], side: int) -> None:
        self._shape, self._side, self._ignore_background = shape, side, options.ignore_background
        self._places = math.prod(patch_grid(shape, side))
        self._shown = round(self._places * (1 - options.mask_ratio))
        if not 0 < self._shown < self._places:
            raise NeuroclError(
                f"task.mask_ratio={options.mask_ratio} shows {self._shown} of a view's {self._places} patches. "
                "Change it, or use a smaller task.cube or model.patch_size."
            )

    def draw(self, generators: Iterable[np.random.Generator]) -> Tensor:
        """For each view, the indices of the patches that it shows."""
        return torch.from_numpy(np.stack([np.sort(rng.permutation(self._places)[: self._shown]) for rng in generators]))

    def with_targets(self, batch: Batch) -> Batch:
        """Of an augmented batch whose inputs are `volumes` and `visible`."""
        volumes = batch.inputs["volumes"]
        hidden = ~voxels_of(batch.inputs["visible"], self._shape, self._side)
        counted = hidden & (volumes != 0) if self._ignore_background else hidden
        return replace(batch, targets={**batch.targets, "volumes": volumes, "counted": counted})

    def figures(self, reconstruction: Tensor, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Sums over the views: the squared `error`, that of the best flat guess, and the share of `detail` shown."""
        truth, counted = targets["volumes"], targets["counted"]

        def variance(volumes: Tensor) -> Tensor:
            return hidden_mean((volumes - hidden_mean(volumes, counted).view(-1, 1, 1, 1, 1)).square(), counted)

        chance = variance(truth)
        detail = (variance(reconstruction.detach()) / chance.clamp(min=1e-12)).clamp(max=1)
        error = hidden_mean((reconstruction - truth).square(), counted)
        return {"error": error.sum(), "chance": chance.sum(), "detail": detail.sum()}

    def fixed(self, volumes: Tensor, rows: list[int]) -> Batch:
        """With masks that depend on the rows alone, so that figures compare across runs."""
        visible = self.draw(random_for(0, Stream.VALIDATION, row) for row in rows).to(volumes.device)
        return self.with_targets(Batch(rows, {"volumes": volumes, "visible": visible}, {}))

    def pictures(self, model: Any, batch: Batch) -> dict[str, Tensor]:
        volumes, shown = batch.inputs["volumes"], voxels_of(batch.inputs["visible"], self._shape, self._side)
        filled = torch.where(shown, volumes, model(**batch.inputs)["reconstruction"])
        return {"masking/input": volumes, "masking/mask": volumes * shown, "masking/reconstruction": filled}


def flat_reconstruction(figures: Mapping[str, float]) -> str | None:
    if figures["detail"] >= _COLLAPSED_DETAIL:
        return None
    return (
        f"the reconstructions are flat, with {figures['detail']:.1e} of the scans' variance. "
        "Try another optim.lr or a lower task.mask_ratio."
    )

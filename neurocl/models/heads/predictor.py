"""An encoder with a linear head, for classes or values."""

from collections.abc import Iterable
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from neurocl.models.batch_norm import hold_frozen_statistics
from neurocl.models.encoders.base import Encoder

# The head sees features as long as this many unit values, so that one rate suits narrow and wide encoders.
_USUAL_FEATURES = 128


class Predictor(nn.Module):
    """Maps volumes `[B, C, X, Y, Z]` to logits `[B, classes]`, or to a standardised value `[B, 1]`."""

    centre: Tensor
    spread: Tensor

    def __init__(self, encoder: Encoder, outputs: int, frozen: bool = False) -> None:
        super().__init__()
        self.encoder = encoder.requires_grad_(False) if frozen else encoder
        self.head = nn.Linear(encoder.out_features, outputs)
        # A head that starts near zero does not tear up pretrained features with its random errors.
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)
        self.register_buffer("centre", torch.zeros(encoder.out_features))
        self.register_buffer("spread", torch.ones(encoder.out_features))

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        hold_frozen_statistics(self)
        return self

    def _features(self, volumes: Tensor) -> Tensor:
        return functional.layer_norm(self.encoder(volumes), self.centre.shape)

    @torch.no_grad()
    def standardise(self, batches: Iterable[Tensor]) -> None:
        """For a frozen encoder: scans differ little beside what their features share, which slows the head down."""
        features = torch.cat([self._features(volumes) for volumes in batches])
        spread = features.std(0)
        # The floor keeps nearly dead features from being blown up.
        self.centre, self.spread = features.mean(0), spread + 0.1 * spread.mean() + 1e-6

    def forward(self, volumes: Tensor) -> Tensor:
        features = (self._features(volumes) - self.centre) / self.spread
        return self.head(features * (_USUAL_FEATURES / len(self.centre)) ** 0.5)

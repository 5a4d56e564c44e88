"""An encoder with a linear head, for classes or values."""

from typing import Self

from torch import Tensor, nn
from torch.nn import functional

from neurocl.models.encoder import Encoder

# The head sees features as long as this many unit values, so that one rate suits narrow and wide encoders.
_USUAL_FEATURES = 128


class Predictor(nn.Module):
    """Maps volumes `[B, C, X, Y, Z]` to logits `[B, classes]`, or to a standardised value `[B, 1]`."""

    def __init__(self, encoder: Encoder, outputs: int, frozen: bool = False) -> None:
        super().__init__()
        self.encoder, self._frozen = encoder.requires_grad_(not frozen), frozen
        self.head = nn.Linear(encoder.out_features, outputs)
        # A head that starts near zero does not tear up pretrained features with its random errors.
        nn.init.normal_(self.head.weight, std=0.01)
        nn.init.zeros_(self.head.bias)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.encoder.modules():
            if self._frozen and isinstance(module, nn.BatchNorm3d):
                module.eval()
        return self

    def forward(self, volumes: Tensor) -> Tensor:
        features = self.encoder(volumes)
        width = features.shape[1]
        return self.head(functional.layer_norm(features, (width,)) * (_USUAL_FEATURES / width) ** 0.5)

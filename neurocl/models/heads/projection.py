"""An encoder with the head that the contrastive loss sees."""

from torch import Tensor, nn

from neurocl.models.encoders.base import Encoder


def projection_head(width: int, size: int) -> nn.Module:
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, size))


class ProjectionModel(nn.Module):
    """Gives projections `[B, size]`. The losses scale them to unit length, in float32."""

    def __init__(self, encoder: Encoder, size: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = projection_head(encoder.pooled_features, size)

    def forward(self, volumes: Tensor) -> Tensor:
        return self.project(self.encoder(volumes))

    def project(self, features: Tensor) -> Tensor:
        return self.head(features[:, : self.encoder.pooled_features])

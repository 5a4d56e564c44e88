"""An encoder with the head that the contrastive loss sees."""

from torch import Tensor, nn

from neurocl.models.encoders.base import Encoder


class ProjectionModel(nn.Module):
    """Gives projections `[B, size]`. The losses scale them to unit length, in float32."""

    def __init__(self, encoder: Encoder, size: int) -> None:
        super().__init__()
        self.encoder = encoder
        width = encoder.pooled_features
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, size))

    def forward(self, volumes: Tensor) -> Tensor:
        return self.project(self.encoder(volumes))

    def project(self, features: Tensor) -> Tensor:
        return self.head(features[:, : self.encoder.pooled_features])

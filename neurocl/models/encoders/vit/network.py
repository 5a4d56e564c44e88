"""A 3D vision transformer on timm's blocks."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
from timm.models import named_apply
from timm.models.vision_transformer import init_weights_vit_timm
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from neurocl.models.encoders.base import Encoder, Tokens
from neurocl.models.encoders.packing import Packing, Padding
from neurocl.models.encoders.vit.block import TokenBlock, rotary_angles
from neurocl.models.encoders.vit.tokens import Embedded, PatchTokens, fit_positions
from neurocl.models.patches import patch_grid
from neurocl.models.view_draws import uniform_for_views


class ViT3d(Encoder):
    def __init__(
        self,
        channels: int,
        shape: Sequence[int],
        width: int,
        depth: int,
        heads: int,
        *,
        patch_size: int,
        positions: str,
        skip_background: bool,
        mlp_width: int | None,
        norm_eps: float | None,
        layer_scale: bool,
        class_token: bool,
        dropout: float,
        drop_path: float,
        activation_checkpointing: bool,
    ) -> None:
        super().__init__()
        self.tokens = PatchTokens(channels, shape, patch_size, width, positions == "learned", class_token)
        norm, self._leading = partial(nn.LayerNorm, eps=norm_eps or 1e-6), int(class_token)
        # timm rounds the MLP's width down.
        ratio, scale = (mlp_width + 0.5) / width if mlp_width else 4, 1.0 if layer_scale else None
        options = {"qkv_bias": True, "proj_drop": dropout, "init_values": scale, "norm_layer": norm}
        self.blocks = nn.ModuleList(TokenBlock(width, heads, ratio, **options) for _ in range(depth))
        self.norm = nn.LayerNorm(width, norm_eps or 1e-5)
        named_apply(init_weights_vit_timm, self)
        self.skip_background, self.recompute = skip_background, activation_checkpointing
        self._drop_path, self._head_width = drop_path, width // heads
        self._map_depths = sorted({math.ceil(depth * quarter / 4) for quarter in range(1, 5)})
        self.map_channels = [width] * len(self._map_depths)
        self.map_strides = [patch_size] * len(self._map_depths)
        self._is_rotary, self.out_features = positions == "rotary", width

    def layers(self) -> list[nn.Module]:
        return [self.tokens, *self.blocks]

    def fit_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        if "tokens.positions" not in weights or self.tokens.positions is None:
            return weights
        positions = fit_positions(weights["tokens.positions"], self.tokens.positions.shape[:3])
        return {**weights, "tokens.positions": positions}

    def _grid(self, volumes: Tensor) -> list[int]:
        return patch_grid(volumes.shape[2:], self.tokens.side)

    def _gates(self, volumes: Tensor) -> Sequence[Tensor | None]:
        """Stochastic depth: for each block `[B, 2]`, which is 0 where a view skips a branch."""
        depth = len(self.blocks)
        if not (self.training and self._drop_path):
            return [None] * depth
        survival = 1 - torch.linspace(0, self._drop_path, depth)[:, None]
        gates = (uniform_for_views(len(volumes), depth, 2) < survival) / survival
        return gates.to(volumes.device, non_blocking=True).unbind(1)

    def _angles(self, volumes: Tensor, kept: Tensor | None) -> Tensor | None:
        if not self._is_rotary:
            return None
        angles = rotary_angles(self._grid(volumes), self._head_width, volumes.device)
        # The class token has no place, and is not turned.
        return functional.pad(angles if kept is None else angles[kept], (0, 0, self._leading, 0))

    def _through_blocks(
        self, volumes: Tensor, embedded: Embedded, packing: Packing | Padding | None = None
    ) -> Iterator[Tensor]:
        x, angles = embedded.x, self._angles(volumes, embedded.kept)
        if packing:
            x, angles = packing.pack(x), None if angles is None else packing.pack(angles)
        for block, gates in zip(self.blocks, self._gates(volumes), strict=True):
            if self.recompute and torch.is_grad_enabled():
                x = checkpoint(block, x, packing, angles, gates, use_reentrant=False)
            else:
                x = block(x, packing, angles, gates)
            yield x

    def _run(self, volumes: Tensor, visible: Tensor | None = None) -> tuple[Tensor, Embedded]:
        """The pooled features, and the tokens as the last block leaves them."""
        embedded = self.tokens(volumes, self.skip_background, visible)
        packing: Packing | Padding | None = None
        if embedded.real is not None:
            packing = Packing(embedded.real, embedded.counts) if embedded.counts else Padding(embedded.real)
        for output in self._through_blocks(volumes, embedded, packing):
            x = output
        x = packing.unpack(self.norm(x)) if packing else self.norm(x)
        return x.sum(1) / packing.real.sum(1, keepdim=True) if packing else x.mean(1), embedded._replace(x=x)

    def _on_grid(self, volumes: Tensor, visible: Tensor | None) -> Tokens:
        pooled, (x, real, kept, _) = self._run(volumes, visible)
        if kept is None:
            return Tokens(pooled, x[:, self._leading :])
        places, x = math.prod(self._grid(volumes)), x.narrow(1, self._leading, kept.shape[1])
        real = torch.ones_like(kept, dtype=torch.bool) if real is None else real[:, 1:]
        grid = x.new_zeros(len(x), places, x.shape[2]).scatter(1, kept[..., None].expand_as(x), x)
        return Tokens(pooled, grid, real.new_zeros(len(x), places).scatter(1, kept, real))

    def encode(self, volumes: Tensor) -> Tokens:
        return self._on_grid(volumes, None)

    def encode_visible(self, volumes: Tensor, visible: Tensor) -> Tokens:
        return self._on_grid(volumes, visible)

    def feature_maps(self, volumes: Tensor) -> list[Tensor]:
        """Every patch is kept, since a map needs a value everywhere. The last map is normalised."""
        outputs = self._through_blocks(volumes, self.tokens(volumes, False))
        maps = [x for depth, x in enumerate(outputs, 1) if depth in self._map_depths]
        maps[-1] = self.norm(maps[-1])
        return [x[:, self._leading :].mT.unflatten(2, self._grid(volumes)) for x in maps]

    def forward(self, volumes: Tensor) -> Tensor:
        return self._run(volumes)[0]

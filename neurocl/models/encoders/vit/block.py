"""timm's transformer block, with packed tokens, rotary positions and stochastic depth that is drawn outside it."""

from collections.abc import Sequence

import torch
from timm.models.vision_transformer import Block
from torch import Tensor
from torch.nn import functional

from neurocl.models.encoders.packing import Packing

# Wavelengths run from 2 pi patches to nearly this many times that.
_ROTARY_BASE = 100.0


def rotary_angles(grid: Sequence[int], head_width: int, device: torch.device) -> Tensor:
    """`[patches, pairs]`: each axis turns its own third of a head's pairs of features, by the patch's index on it."""
    each = head_width // 6
    frequencies = _ROTARY_BASE ** -(torch.arange(each, device=device) / each)
    axes = [torch.arange(size, device=device) - (size - 1) / 2 for size in grid]
    places = torch.stack(torch.meshgrid(*axes, indexing="ij"), dim=3).flatten(0, 2)
    return (places[..., None] * frequencies).flatten(1)


def rotate(qkv: Tensor, angles: Tensor) -> Tensor:
    """Turn the queries and keys of `[..., 3, heads, d]` by `angles [..., pairs]`."""
    pairs, angles = angles.shape[-1], angles[..., None, None, :]
    first, second, rest = qkv[..., :2, :, :].split([pairs, pairs, qkv.shape[-1] - 2 * pairs], dim=-1)
    cos, sin = angles.cos().to(qkv.dtype), angles.sin().to(qkv.dtype)
    turned = torch.cat([first * cos - second * sin, first * sin + second * cos, rest], dim=-1)
    return torch.cat([turned, qkv[..., 2:, :, :]], dim=-3)


class TokenBlock(Block):
    def forward(
        self, x: Tensor, packing: Packing | None = None, angles: Tensor | None = None, gates: Tensor | None = None
    ) -> Tensor:
        """`x` is `[B, T, D]`, or `[N, D]` with a `packing`. `gates [B, 2]` scale each view's two branches."""
        qkv = self.attn.qkv(self.norm1(x)).unflatten(-1, (3, self.attn.num_heads, -1))
        if angles is not None:
            qkv = rotate(qkv, angles)
        if packing is None:
            attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2)
        else:
            attended = packing.attend_in_turn(qkv) if x.device.type == "cpu" else packing.attend_together(qkv)
        if gates is not None:
            gates = gates[:, None] if packing is None else gates[packing.views]

        def add(x: Tensor, branch: Tensor, index: int) -> Tensor:
            return x + branch if gates is None else x.addcmul(branch, gates[..., index, None])

        x = add(x, self.attn.proj_drop(self.attn.proj(attended.flatten(-2))), 0)
        return add(x, self.mlp(self.norm2(x)), 1)

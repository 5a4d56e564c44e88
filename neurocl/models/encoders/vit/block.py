"""timm's transformer block, with packed tokens, rotary positions and stochastic depth that is drawn outside it."""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from timm.models.vision_transformer import Block
from torch import Tensor, nn
from torch.nn import functional

from neurocl.models.encoders.packing import Packing, Padding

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


def _before_attention(block: Block, x: Tensor, angles: Tensor | None) -> Tensor:
    qkv = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, block.attn.num_heads, -1))
    return qkv if angles is None else rotate(qkv, angles)


def _after_attention(block: Block, x: Tensor, attended: Tensor, gates: Tensor | None) -> Tensor:
    def add(x: Tensor, branch: Tensor, index: int) -> Tensor:
        return x + branch if gates is None else x.addcmul(branch, gates[..., index, None])

    x = add(x, block.ls1(block.attn.proj_drop(block.attn.proj(attended))), 0)
    return add(x, block.ls2(block.mlp(block.norm2(x))), 1)


@cache
def _compiled(part: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """One graph serves all blocks, and any number of views or packed tokens."""
    graph = torch.compile(part)

    def run(block: Block, *tensors: Tensor | None) -> Tensor:
        for tensor in (each for each in tensors if each is not None):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return graph(block, *tensors)

    return run


class TokenBlock(Block):
    # Attention is one kernel already, and only it depends on the views' token counts. So it stays outside the graphs.
    compiles = False

    def _part(self, part: Callable[..., Tensor], x: Tensor, *rest: Tensor | None) -> Tensor:
        # Validation, in float32, would need graphs of its own.
        is_in_step = self.training or torch.is_autocast_enabled("cuda")
        return (_compiled(part) if self.compiles and is_in_step else part)(self, x, *rest)

    def forward(
        self,
        x: Tensor,
        packing: Packing | Padding | None = None,
        angles: Tensor | None = None,
        gates: Tensor | None = None,
    ) -> Tensor:
        """`x` is `[B, T, D]`, or `[N, D]` with a `packing`. `gates [B, 2]` scale each view's two branches."""
        qkv = self._part(_before_attention, x, angles)
        if packing is None:
            attended = functional.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2)
        else:
            attended = packing.attend(qkv)
        if gates is not None:
            gates = gates[packing.views] if isinstance(packing, Packing) else gates[:, None]
        return self._part(_after_attention, x, attended.flatten(-2), gates)


def compile_blocks(model: nn.Module) -> bool:
    """Whether the model has any."""
    blocks = [module for module in model.modules() if isinstance(module, TokenBlock)]
    for block in blocks:
        block.compiles = True
    return bool(blocks)

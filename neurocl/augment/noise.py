"""Seeded Gaussian noise."""

import numpy as np
import torch
from torch import Tensor

_QUANTILES = torch.special.ndtri((torch.arange(2**16, dtype=torch.float64) + 0.5) / 2**16).float().numpy()


def standard_noise(like: Tensor, seed: int) -> Tensor:
    if like.device.type != "cpu":
        return torch.randn(like.shape, generator=torch.Generator(like.device).manual_seed(seed), device=like.device)
    # Looking 16 random bits up in a table is several times quicker than torch.randn on a CPU.
    bits = np.random.SFC64(seed).random_raw(like.numel() // 4 + 1).view(np.uint16)[: like.numel()]
    return torch.from_numpy(_QUANTILES.take(bits, mode="wrap")).view(like.shape)

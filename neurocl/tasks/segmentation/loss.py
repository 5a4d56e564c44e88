"""Dice and cross-entropy of each patch by itself, since a Dice over the batch would change with ranks and chunks."""

import torch
from torch import Tensor

_SMOOTHING = 1e-5


def dice_and_cross_entropy(logits: Tensor, classes: Tensor, with_background: bool) -> tuple[Tensor, Tensor]:
    """Two losses `[B]`, of `logits [B, K, X, Y, Z]` and true `classes [B, X, Y, Z]`."""
    scores, classes = logits.flatten(2).log_softmax(1), classes.flatten(1)[:, None]
    own, is_class = scores.gather(1, classes), classes == torch.arange(scores.shape[1], device=scores.device)[:, None]
    is_class = is_class.to(scores.dtype)
    overlap, sizes = (own.exp() * is_class).sum(2), scores.exp().sum(2) + is_class.sum(2)
    dice = 1 - (2 * overlap + _SMOOTHING) / (sizes + _SMOOTHING)
    return dice[:, 0 if with_background else 1 :].mean(1), -own.mean((1, 2))

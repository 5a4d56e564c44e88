"""Apply drawn parameters to a batch. A view's result does not depend on its batch-mates."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neurocl.augment.backends.choice import backend_for
from neurocl.augment.draw import Draw
from neurocl.augment.plan import Plan

Shape = Sequence[int] | None


def _kept_channels(plan: Plan, volumes: Tensor) -> Tensor:
    """`[B, C, 1, 1, 1]`. A missing channel stays empty under noise, and one of the others always remains."""
    chances, seeds = zip(*(draw.dropout or (0, 0) for draw in plan.draws), strict=True)
    luck = (
        np.array([np.random.default_rng(seed).random(volumes.shape[1]) for seed in seeds]) - np.array(chances)[:, None]
    )
    present = volumes.flatten(2).any(2)
    scores = plan.upload(luck.astype(np.float32)).masked_fill(~present, -2)
    return (present & ((scores >= 0) | (scores == scores.amax(1, keepdim=True))))[..., None, None, None]


@torch.no_grad()
def augment_with_labels(
    volumes: Tensor,
    labels: Tensor | None,
    draws: Sequence[Draw],
    spacing: float,
    keep_background: bool = False,
    shape: Shape = None,
) -> tuple[Tensor, Tensor | None]:
    """Float32 views of `volumes [B, C, X, Y, Z]`, and integer `labels [B, X, Y, Z]` warped with them.

    With `keep_background`, voxels that are 0 after the warp stay 0, so that a ViT can skip them.
    With `shape`, for which the draws were made, a view is that many voxels from `(size - shape) // 2` on, and
    a warp brings in their surroundings.
    """
    if len(draws) != len(volumes):
        raise ValueError(f"{len(volumes)} volumes need as many draws, not {len(draws)}.")
    plan = Plan(draws, tuple(volumes.shape[2:] if shape is None else shape), spacing, keep_background, volumes.device)
    views, labels = backend_for(volumes.device)(plan, volumes, labels)
    return views.mul_(_kept_channels(plan, volumes)) if any(draw.dropout for draw in draws) else views, labels


def augment(
    volumes: Tensor, draws: Sequence[Draw], spacing: float, keep_background: bool = False, shape: Shape = None
) -> Tensor:
    return augment_with_labels(volumes, None, draws, spacing, keep_background, shape)[0]

"""Apply drawn parameters to a batch. A view's result does not depend on its batch-mates."""

from collections.abc import Sequence

import torch
from torch import Tensor

from neurocl.augment.backends.choice import backend_for
from neurocl.augment.draw import Draw
from neurocl.augment.plan import Plan

Shape = Sequence[int] | None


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
    return backend_for(volumes.device)(plan, volumes, labels)


def augment(
    volumes: Tensor, draws: Sequence[Draw], spacing: float, keep_background: bool = False, shape: Shape = None
) -> Tensor:
    return augment_with_labels(volumes, None, draws, spacing, keep_background, shape)[0]

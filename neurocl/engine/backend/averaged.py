"""Moving averages of weights, such as a teacher's.

An average is a frozen part of the model. So checkpoints carry it by name, and ZeRO-3 shards it as it does the source.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def paired_tensors(model: nn.Module, sources: Mapping[str, str]) -> list[tuple[Tensor, Tensor]]:
    """(average, source) for each weight and buffer of the submodules that `sources` pairs by name."""
    pairs = []
    for average, source in sources.items():
        followed = model.get_submodule(source).state_dict(keep_vars=True)
        pairs += [
            (own, followed[name]) for name, own in model.get_submodule(average).state_dict(keep_vars=True).items()
        ]
    return pairs


def _held_here(tensor: Any) -> Tensor:
    return getattr(tensor, "ds_tensor", tensor)


@torch.no_grad()
def follow(pairs: list[tuple[Tensor, Tensor]], momentum: float) -> None:
    """Each average keeps `momentum` of itself. Under ZeRO-3 a rank moves only its shard, without a collective."""
    moving = [(average, source) for average, source in pairs if average.is_floating_point()]
    if moving:
        averages, sources = ([_held_here(tensor) for tensor in side] for side in zip(*moving, strict=True))
        torch._foreach_lerp_(averages, sources, 1 - momentum)
    for average, _ in moving:
        # ZeRO-3 keeps small weights gathered, and that copy is now out of date.
        if hasattr(average, "ds_tensor") and average.numel():
            average.partition()  # type: ignore[attr-defined]

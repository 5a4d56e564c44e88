"""What the families' converters share."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


@dataclass
class Converted:
    """`weights` have the names of a neurocl model. `notes` say what was reshaped, and `guesses` what was assumed."""

    settings: dict[str, Any]
    channels: int
    weights: dict[str, Tensor]
    notes: list[str] = field(default_factory=list)
    guesses: list[str] = field(default_factory=list)


def renamed(weights: Mapping[str, Tensor], rules: Sequence[tuple[str, str]]) -> dict[str, Tensor]:
    """Each rule is a regular expression and its replacement, applied in turn."""
    result = {}
    for name, tensor in weights.items():
        for pattern, replacement in rules:
            name = re.sub(pattern, replacement, name)
        result[name] = tensor
    return result


def count(weights: Mapping[str, Tensor], prefix: str) -> int:
    """How many numbered modules there are under `prefix`."""
    return len({found[1] for name in weights if (found := re.match(rf"{re.escape(prefix)}\.(\d+)\.", name))})


def inflated(kernel: Tensor, length: int) -> Tensor:
    """`[O, I, X, Y]` to `[O, I, X, Y, length]`, with the same result on a volume that is constant along Z."""
    return kernel[..., None].repeat(1, 1, 1, 1, length) / length


def resized(kernel: Tensor, side: int) -> Tensor:
    """A patch's kernel that sees a patch of `side` as the given one sees that patch interpolated to its own size."""
    for axis, size in enumerate(kernel.shape[2:], 2):
        interpolation = functional.interpolate(torch.eye(side)[None], size, mode="linear")[0]
        kernel = (kernel.movedim(axis, -1) @ interpolation.T).movedim(-1, axis)
    return kernel

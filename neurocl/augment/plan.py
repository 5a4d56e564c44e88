"""What a backend is asked to do: the draws of a batch, and their parameters as tensors on its device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from neurocl.augment.draw import Draw


@dataclass(frozen=True)
class Plan:
    """Each tensor is a field of `Draw` with a leading batch axis, or None if no view has that field."""

    draws: Sequence[Draw]
    shape: tuple[int, ...]
    spacing: float
    keep_background: bool
    device: torch.device

    def matrix(self) -> Tensor | None:
        return self._stack([np.eye(3, 4) if draw.matrix is None and draw.warps else draw.matrix for draw in self.draws])

    def elastic(self) -> Tensor | None:
        return self._stack([draw.elastic for draw in self.draws], np.zeros)

    def bias(self) -> Tensor | None:
        return self._stack([draw.bias for draw in self.draws], np.ones)

    def gamma(self) -> Tensor | None:
        return self._stack([draw.gamma for draw in self.draws], np.ones)

    def filter(self, axis: int) -> Tensor | None:
        return self._stack([draw.filter(axis, self.shape[axis]) for draw in self.draws])

    def holes(self) -> Tensor | None:
        return self._stack([draw.holes for draw in self.draws], np.zeros)

    def _stack(self, values: list[Any], neutral: Callable = lambda shape: np.eye(*shape)) -> Tensor | None:
        """Views without the parameter get the `neutral` value, which changes nothing."""
        if not (given := [value for value in values if value is not None]):
            return None
        filled = [neutral(np.shape(given[0])) if value is None else value for value in values]
        return self.upload(np.array(filled, dtype=np.float32))

    def upload(self, array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        return (tensor.pin_memory() if self.device.type == "cuda" else tensor).to(self.device, non_blocking=True)

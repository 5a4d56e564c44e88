"""Operations that act on one axis at a time, as matrix products."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from neurocl.augment.window import Window

BAND_ROWS = 16


def along(volumes: Tensor, matrices: Tensor, axis: int) -> Tensor:
    """Multiply spatial `axis` of `volumes [B, C, X, Y, Z]` by `matrices [B or 1, m, n]`."""
    shape = list(volumes.shape)
    if axis == 2:
        product = volumes.flatten(1, 3) @ matrices.mT
    else:
        product = matrices[:, None] @ volumes.flatten(1, 1 + axis).flatten(3)
    shape[2 + axis] = matrices.shape[1]
    return product.reshape(shape)


def _span(matrix: np.ndarray) -> slice:
    """The columns from the first to the last that is not all 0."""
    used = np.flatnonzero(matrix.any(0))
    return slice(int(used[0]), int(used[-1]) + 1) if len(used) else slice(0, 0)


def filter_window(view: Tensor, window: Window, filters: Sequence[Tensor | None]) -> tuple[Tensor, Window]:
    """On a CPU, what `along` gives for each axis's matrix, without multiplying by zeros.

    `view [C, x, y, z]` is the `window` of an otherwise empty volume. Returns the window that it spreads to as well.
    """
    if all(matrix is None for matrix in filters):
        return view, window
    spread = list(window)
    # Each turn consumes the last axis and puts its result first.
    for axis in (2, 1, 0):
        if (matrix := filters[axis]) is None:
            view = view.movedim(3, 0)
            continue
        spread[axis] = _span(matrix[:, window[axis]].numpy().T)
        matrix, lines = matrix[spread[axis], window[axis]], view.flatten(0, 2).T
        view = view.new_empty(len(matrix), *view.shape[:3])
        for band, out in zip(matrix.split(BAND_ROWS), view.flatten(1).split(BAND_ROWS), strict=True):
            used = _span(band.numpy())
            torch.mm(band[:, used], lines[used], out=out)
    return view.movedim(3, 0), tuple(spread)


@lru_cache(maxsize=64)
def _spline(size: int, knots: int, device: torch.device) -> Tensor:
    """Cubic B-spline weights `[1, size, knots]`."""
    distance = (torch.linspace(0, knots - 1, size)[:, None] - torch.arange(knots)).abs()
    weights = (2 - distance).clamp(min=0) ** 3 - 4 * (1 - distance).clamp(min=0) ** 3
    return (weights / weights.sum(1, keepdim=True))[None].to(device)


def smooth_field(knots: Tensor, shape: torch.Size, window: Window) -> Tensor:
    """The `window` of a smooth field `[B, C, *shape]`, from its values on a coarse grid `[B, C, K, K, K]`."""
    for axis in (2, 1, 0):
        knots = along(knots, _spline(shape[axis], knots.shape[2 + axis], knots.device)[:, window[axis]], axis)
    return knots


@lru_cache(maxsize=64)
def _three_taps(size: int, taps: tuple[float, float, float], device: torch.device) -> Tensor:
    same, index = torch.eye(size), torch.arange(size)
    neighbours = [same[(index + offset).clamp(0, size - 1)] * tap for offset, tap in enumerate(taps, -1)]
    return torch.stack(neighbours).sum(0, keepdim=True).to(device)


def sobel(volumes: Tensor) -> Tensor:
    """The gradient's magnitude, scaled so that a step of height 1 gives 1."""
    squares = torch.zeros_like(volumes)
    for direction in range(3):
        gradient = volumes
        for axis in range(3):
            taps = (-1.0, 0.0, 1.0) if axis == direction else (0.25, 0.5, 0.25)
            gradient = along(gradient, _three_taps(volumes.shape[2 + axis], taps, volumes.device), axis)
        squares.addcmul_(gradient, gradient)
    return squares.sqrt_()

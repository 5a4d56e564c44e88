"""The random parameters of views, drawn on the host. Transforms of one kind are composed into one array."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from neurocl.augment.settings import AugmentSettings, Transform

ELASTIC_KNOTS = 6
BIAS_KNOTS = 4
_WARPS = ("flip", "affine", "crop", "elastic")


@dataclass(frozen=True)
class Draw:
    """What is done to one view, in this order. A field left at None changes nothing."""

    matrix: np.ndarray | None = None  # [3, 4]: where each voxel is read from, in mm from the centre
    elastic: np.ndarray | None = None  # [3, K, K, K]: a further displacement in mm, on coarse knots
    bias: np.ndarray | None = None  # [1, K, K, K]: a gain, on coarse knots
    gamma: float | None = None
    blur: np.ndarray | None = None  # [3]: a Gaussian's sigma on each axis, in voxels
    filters: dict[int, np.ndarray] | None = None  # by axis, a matrix [n, n]
    sobel: bool | None = None
    noise: float | None = None  # the standard deviation
    noise_seed: int | None = None
    holes: np.ndarray | None = None  # [count, 2, 3]: lower and upper bounds, in voxels
    dropout: tuple[float, int] | None = None  # the chance of each channel to be emptied, and a seed

    @property
    def warps(self) -> bool:
        return self.matrix is not None or self.elastic is not None

    @property
    def mirrors(self) -> bool:
        return self.matrix is not None and bool(np.linalg.det(self.matrix[:, :3]) < 0)

    def filter(self, axis: int, size: int) -> np.ndarray | None:
        """The blur and the filter of an axis, as one matrix."""
        other = (self.filters or {}).get(axis)
        if self.blur is None:
            return other
        blur = gaussian_filter(size, self.blur[axis])
        return blur if other is None else other @ blur


def choose(
    settings: AugmentSettings, rng: np.random.Generator, turn: int = 0, enabled: Mapping[str, Transform] | None = None
) -> set[str]:
    """The names of a view's transforms. Chains with consecutive values of `turn` start with different ones."""
    enabled = enabled or settings.enabled()
    chances = rng.random(len(enabled)).tolist()
    chosen = [name for (name, each), chance in zip(enabled.items(), chances, strict=True) if chance < each.probability]
    if settings.policy == "independent":
        return set(chosen) - ({"noise"} if "sobel" in chosen else set())
    pool = settings.chain_pool()
    chain = [pool[turn % len(pool)]]
    for index in rng.permutation(len(pool)):
        if pool[index] not in chain and not {"sobel", "noise"} <= {*chain, pool[index]}:
            chain.append(pool[index])
    return {*chain[: settings.chain_length], *({"flip"} & set(chosen))}


class _Geometry:
    """The views' random numbers for crop, affine and flip. As they start, they change nothing."""

    def __init__(self, settings: AugmentSettings, views: int) -> None:
        self._settings, self._sides, self._flips = settings, np.ones((views, 1, 1)), np.ones((views, 1, 3))
        self._places, self._affine = np.zeros((views, 3, 1)), np.zeros((views, 3, 3))

    def draw(self, view: int, names: set[str], rng: np.random.Generator) -> None:
        if "crop" in names:
            self._sides[view] = rng.uniform(self._settings.crop.min_side, 1)
            self._places[view] = rng.uniform(-0.5, 0.5, (3, 1))
        if "affine" in names:
            self._affine[view] = rng.uniform(-1, 1, (3, 3))
        if "flip" in names:
            self._flips[view, 0, 0] = -1

    def matrices(self, extent: np.ndarray) -> np.ndarray:
        """`[B, 3, 4]`."""
        affine, (angles, zooms, shifts) = self._settings.affine, self._affine.swapaxes(0, 1)
        rotations = Rotation.from_euler("XYZ", angles * affine.degrees, degrees=True).as_matrix()
        turns = rotations / (1 + zooms[:, None] * affine.scale)
        moves = turns @ (self._places * (1 - self._sides) * extent[:, None]) + shifts[..., None] * affine.shift_mm
        return np.concatenate([turns * self._sides * self._flips, moves], axis=2)


def _rows_of_one(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(1, keepdims=True)


def gaussian_reach(sigma: float) -> int:
    """The tails are cut: denormal numbers slow a CPU down manyfold."""
    return max(int(3 * sigma), 1)


def gaussian_filter(size: int, sigma: float) -> np.ndarray:
    offsets = np.arange(size)
    kernel = np.exp(-0.5 * (offsets / sigma) ** 2) * (offsets <= gaussian_reach(sigma))
    return _rows_of_one(np.where(kernel > 1e-6, kernel, 0)[np.abs(offsets[:, None] - offsets)])


def _thick_slice_filter(size: int, thickness: float) -> np.ndarray:
    """Average into slices of `thickness` voxels, then interpolate back."""
    slices = max(round(size / max(thickness, 1)), 1)
    width = size / slices
    distance = np.abs((np.arange(slices)[:, None] + 0.5) * width - (np.arange(size) + 0.5))
    down = _rows_of_one(np.clip(width / 2 + 0.5 - distance, 0, 1))
    return _rows_of_one(np.clip(1 - distance.T / width, 0, None)) @ down


def _filters(
    settings: AugmentSettings, names: set[str], rng: np.random.Generator, shape: Sequence[int], spacing: float
) -> dict[int, np.ndarray]:
    steps = []
    if "low_resolution" in names:
        axis, thickness = int(rng.integers(3)), rng.uniform(*settings.low_resolution.thickness_mm)
        steps.append((axis, _thick_slice_filter(shape[axis], thickness / spacing)))
    if "ghosting" in names:
        axis, copies, weight = int(rng.integers(3)), int(rng.integers(2, 5)), rng.uniform(0, settings.ghosting.strength)
        same = np.eye(shape[axis])
        ghosts = np.mean([np.roll(same, copy * shape[axis] // copies, 0) for copy in range(1, copies)], axis=0)
        steps.append((axis, (1 - weight) * same + weight * ghosts))
    filters: dict[int, np.ndarray] = {}
    for axis, matrix in steps:
        filters[axis] = matrix @ filters[axis] if axis in filters else matrix
    return filters


def _appearance(
    settings: AugmentSettings, names: set[str], rng: np.random.Generator, shape: Sequence[int], spacing: float
) -> dict[str, Any]:
    """The fields of a `Draw` besides its matrix."""
    drawn: dict[str, Any] = {"sobel": "sobel" in names or None}
    if "elastic" in names:
        drawn["elastic"] = rng.uniform(-1, 1, (3, *[ELASTIC_KNOTS] * 3)) * settings.elastic.displacement_mm
    if "blur" in names:
        drawn["blur"] = rng.uniform(*settings.blur.sigma_mm, 3) / spacing
    drawn["filters"] = _filters(settings, names, rng, shape, spacing) or None
    if "bias_field" in names:
        drawn["bias"] = np.exp(rng.uniform(-1, 1, (1, *[BIAS_KNOTS] * 3)) * settings.bias_field.strength)
    if "gamma" in names:
        drawn["gamma"] = np.exp(rng.uniform(*np.log(settings.gamma.range).tolist()))
    if "noise" in names:
        drawn["noise"], drawn["noise_seed"] = rng.uniform(0, settings.noise.std), int(rng.integers(2**63))
    if "cutout" in names:
        centres = rng.uniform(0.15, 0.85, (settings.cutout.count, 3)) * shape
        half = settings.cutout.side_mm / spacing / 2
        drawn["holes"] = np.stack([centres - half, centres + half], axis=1)
    if settings.channel_dropout:
        drawn["dropout"] = settings.channel_dropout, int(rng.integers(2**63))
    return drawn


def draw_views(
    settings: AugmentSettings,
    generators: Sequence[np.random.Generator],
    shape: Sequence[int],
    spacing: float,
    turns: Iterable[int],
) -> list[Draw]:
    """Parameters for views of `shape` (X, Y, Z) with voxels of `spacing` mm, each from its own generator and turn.

    Stored runs rely on the order of the draws.
    """
    geometry, enabled, drawn = _Geometry(settings, len(generators)), settings.enabled(), []
    for view, (rng, turn) in enumerate(zip(generators, turns, strict=True)):
        names = choose(settings, rng, turn, enabled)
        geometry.draw(view, names, rng)
        drawn.append((not names.isdisjoint(_WARPS), _appearance(settings, names, rng, shape, spacing)))
    matrices = geometry.matrices(np.multiply(shape, spacing))
    return [Draw(matrix if warps else None, **rest) for matrix, (warps, rest) in zip(matrices, drawn, strict=True)]


def draw_view(
    settings: AugmentSettings, rng: np.random.Generator, shape: Sequence[int], spacing: float, turn: int = 0
) -> Draw:
    return draw_views(settings, [rng], shape, spacing, [turn])[0]

"""The random parameters of one view, drawn on the host. Transforms of one kind are composed into one array."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

from neurocl.augment.settings import AugmentSettings

ELASTIC_KNOTS = 6
BIAS_KNOTS = 4


@dataclass(frozen=True)
class Draw:
    """What is done to one view, in this order. A field left at None changes nothing."""

    matrix: np.ndarray | None = None  # [3, 4]: where each voxel is read from, in mm from the centre
    elastic: np.ndarray | None = None  # [3, K, K, K]: a further displacement in mm, on coarse knots
    bias: np.ndarray | None = None  # [1, K, K, K]: a gain, on coarse knots
    gamma: float | None = None
    filters: dict[int, np.ndarray] | None = None  # by axis, a matrix [n, n]
    sobel: bool | None = None
    noise: float | None = None  # the standard deviation
    noise_seed: int | None = None
    holes: np.ndarray | None = None  # [count, 2, 3]: lower and upper bounds, in voxels

    @property
    def warps(self) -> bool:
        return self.matrix is not None or self.elastic is not None

    @property
    def mirrors(self) -> bool:
        return self.matrix is not None and bool(np.linalg.det(self.matrix[:, :3]) < 0)


def choose(settings: AugmentSettings, rng: np.random.Generator, turn: int = 0) -> set[str]:
    """The names of a view's transforms. Chains with consecutive values of `turn` start with different ones."""
    chosen = [name for name, transform in settings.enabled().items() if rng.random() < transform.probability]
    if settings.policy == "independent":
        return set(chosen) - ({"noise"} if "sobel" in chosen else set())
    pool = settings.chain_pool()
    chain = [pool[turn % len(pool)]]
    for index in rng.permutation(len(pool)):
        if pool[index] not in chain and not {"sobel", "noise"} <= {*chain, pool[index]}:
            chain.append(pool[index])
    return {*chain[: settings.chain_length], *({"flip"} & set(chosen))}


def _matrix(settings: AugmentSettings, names: set[str], rng: np.random.Generator, extent: np.ndarray) -> np.ndarray:
    linear, shift = np.eye(3), np.zeros(3)
    if "crop" in names:
        side = rng.uniform(settings.crop.min_side, 1)
        linear, shift = linear * side, rng.uniform(-0.5, 0.5, 3) * (1 - side) * extent
    if "affine" in names:
        affine = settings.affine
        rotation = Rotation.from_euler("XYZ", rng.uniform(-1, 1, 3) * affine.degrees, degrees=True)
        turn = rotation.as_matrix() / (1 + rng.uniform(-1, 1, 3) * affine.scale)
        linear, shift = turn @ linear, turn @ shift + rng.uniform(-1, 1, 3) * affine.shift_mm
    if "flip" in names:
        linear = linear * (-1, 1, 1)
    return np.column_stack([linear, shift])


def _rows_of_one(weights: np.ndarray) -> np.ndarray:
    return weights / weights.sum(1, keepdims=True)


def gaussian_filter(size: int, sigma: float) -> np.ndarray:
    offsets = np.arange(size)
    # The tails are cut: denormal numbers slow a CPU down manyfold.
    kernel = np.exp(-0.5 * (offsets / sigma) ** 2) * (offsets <= max(3 * sigma, 1))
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
    if "blur" in names:
        sigmas = rng.uniform(*settings.blur.sigma_mm, 3) / spacing
        steps += [(axis, gaussian_filter(shape[axis], sigmas[axis])) for axis in range(3)]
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


def draw_view(
    settings: AugmentSettings, rng: np.random.Generator, shape: Sequence[int], spacing: float, turn: int = 0
) -> Draw:
    """Parameters for a view of `shape` (X, Y, Z) with voxels of `spacing` mm. Stored runs rely on the draws' order."""
    names, size = choose(settings, rng, turn), np.array(shape)
    matrix = elastic = bias = gamma = noise = noise_seed = holes = None
    if names & {"flip", "affine", "crop", "elastic"}:
        matrix = _matrix(settings, names, rng, size * spacing)
    if "elastic" in names:
        elastic = rng.uniform(-1, 1, (3, *[ELASTIC_KNOTS] * 3)) * settings.elastic.displacement_mm
    filters = _filters(settings, names, rng, shape, spacing)
    if "bias_field" in names:
        bias = np.exp(rng.uniform(-1, 1, (1, *[BIAS_KNOTS] * 3)) * settings.bias_field.strength)
    if "gamma" in names:
        gamma = np.exp(rng.uniform(*np.log(settings.gamma.range)))
    if "noise" in names:
        noise, noise_seed = rng.uniform(0, settings.noise.std), int(rng.integers(2**63))
    if "cutout" in names:
        centres = rng.uniform(0.15, 0.85, (settings.cutout.count, 3)) * size
        half = settings.cutout.side_mm / spacing / 2
        holes = np.stack([centres - half, centres + half], axis=1)
    return Draw(matrix, elastic, bias, gamma, filters or None, "sobel" in names or None, noise, noise_seed, holes)

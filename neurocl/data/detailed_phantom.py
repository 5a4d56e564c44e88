"""A head phantom whose brain ages, scanned in another pose and contrast at each visit. It models no real anatomy."""

from dataclasses import dataclass

import numpy as np
from scipy.spatial.transform import Rotation

MAX_DEGREES = 15
# The brightness of fluid, grey matter, white matter and scalp.
WEIGHTINGS = {"T1w": (0.15, 0.58, 0.9, 0.85), "T2w": (1.0, 0.55, 0.35, 0.6)}


@dataclass
class DetailedHead:
    """Apart from `radii`, lengths are in coordinates in which the head is the unit ball."""

    radii: np.ndarray  # in millimetres
    waves: np.ndarray  # [N, 3] wave vectors of the cortical folds
    phases: np.ndarray
    ventricles: np.ndarray  # their radii at the age of 20
    ventricle_centre: np.ndarray
    nuclei: np.ndarray  # the radii of the deep grey matter
    extra_years: float  # how much older than its age the brain looks

    @classmethod
    def draw(cls, rng: np.random.Generator, male: bool) -> "DetailedHead":
        directions = rng.normal(size=(6, 3))
        return cls(
            radii=np.array([70, 86, 70]) * rng.normal(1.01 if male else 0.97, 0.015) * rng.normal(1, 0.015, 3),
            waves=directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(8, 13, (6, 1)),
            phases=rng.uniform(0, 2 * np.pi, 6),
            ventricles=np.array([0.1, 0.26, 0.13]) * rng.lognormal(0, 0.08, 3),
            ventricle_centre=rng.normal([0.14, -0.02, 0.12], [0.02, 0.05, 0.05]),
            nuclei=np.array([0.14, 0.2, 0.14]) * rng.lognormal(0, 0.15, 3),
            extra_years=rng.normal(0, 3),
        )

    def tissues(self, points: np.ndarray, age: float, spacing: float) -> np.ndarray:
        """The shares `[4, N]` of fluid, grey matter, white matter and scalp in the voxels at `points [3, N]`."""

        def within(distance: np.ndarray, limit: np.ndarray | float, unit_mm: float = 75) -> np.ndarray:
            return np.clip((limit - distance) * unit_mm / spacing + 0.5, 0, 1)

        def on_both_sides(centre: np.ndarray, radii: np.ndarray) -> np.ndarray:
            mirrored = np.stack([np.abs(points[0]), points[1], points[2]]) - centre[:, None]
            return within(np.linalg.norm(mirrored / radii[:, None], axis=0), 1, unit_mm=75 * radii.min())

        old, radius = (age + self.extra_years - 20) / 60, np.linalg.norm(points, axis=0)
        folds = np.sin(self.waves @ points + self.phases[:, None]).sum(0) / 1.7
        brain = within(radius, 0.86 - 0.1 * old - (0.01 + 0.07 * old) * np.maximum(folds, 0))
        brain *= 1 - on_both_sides(self.ventricle_centre, self.ventricles * (1 + old))
        white = brain * within(radius, 0.62 - 0.04 * old - 0.04 * folds)
        white *= 1 - on_both_sides(np.array([0.27, 0.05, -0.16]), self.nuclei * (1 - 0.2 * old))
        return np.stack([within(radius, 0.86) - brain, brain - white, white, within(radius, 1) - within(radius, 0.92)])

    def image(self, world: np.ndarray, age: float, spacing: float, rng: np.random.Generator) -> np.ndarray:
        """One visit's signal `[N]` at `world [3, N]`, in millimetres."""
        turn = Rotation.from_rotvec(rng.uniform(-MAX_DEGREES, MAX_DEGREES, 3), degrees=True).as_matrix()
        points = turn @ (world - rng.uniform(-7, 7, (3, 1))) / (self.radii * rng.uniform(0.97, 1.03, 3))[:, None]
        near = np.linalg.norm(points, axis=0) < 1.1
        brightness = rng.choice(list(WEIGHTINGS.values())) * rng.lognormal(0, 0.1, 4)
        shading = np.exp(rng.normal(0, 0.15, 3) @ world[:, near] / 100)
        image = np.zeros(len(near), np.float32)
        image[near] = brightness @ self.tissues(points[:, near], age, spacing) * shading
        return image

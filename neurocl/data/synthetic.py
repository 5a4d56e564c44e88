"""A synthetic longitudinal cohort of head phantoms, for the demo and for tests. It models no real anatomy."""

from dataclasses import dataclass
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
from scipy import ndimage
from scipy.spatial.transform import Rotation

from neurocl.data.detailed_phantom import DetailedHead
from neurocl.data.tables.files import write_table

VIEW_MM = np.array([184.0, 216.0, 184.0])


@dataclass
class _Site:
    grey: float
    fluid: float
    scalp: float
    bias: np.ndarray  # relative change of gain per 100 mm, along each axis
    noise: float
    blur_mm: float
    gain: float

    @classmethod
    def draw(cls, rng: np.random.Generator) -> "_Site":
        grey, fluid, scalp = rng.uniform([0.48, 0.1, 0.75], [0.62, 0.2, 0.95])
        noise, blur_mm, gain = rng.uniform([0.015, 0.5, 400], [0.04, 2.5, 1500])
        return cls(grey, fluid, scalp, rng.normal(0, 0.06, 3), noise, blur_mm, gain)


@dataclass
class _Anatomy:
    radii: np.ndarray  # of the head, in millimetres
    waves: np.ndarray  # [N, 3] wave vectors of the cortical folds
    phases: np.ndarray
    ventricles: np.ndarray  # relative radii
    ventricle_centre: np.ndarray

    @classmethod
    def draw(cls, rng: np.random.Generator, male: bool) -> "_Anatomy":
        radii = np.array([70, 86, 70]) * rng.normal(1.01 if male else 0.98, 0.012) * rng.normal(1, 0.012, 3)
        directions = rng.normal(size=(6, 3))
        waves = directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(5, 10, (6, 1))
        ventricles = np.array([0.08, 0.27, 0.11]) * rng.lognormal(0, 0.15, 3)
        centre = rng.normal([0.12, -0.02, 0.08], [0.015, 0.04, 0.04])
        return cls(radii, waves, rng.uniform(0, 2 * np.pi, 6), ventricles, centre)


def _plain_image(
    anatomy: _Anatomy, site: _Site, world: np.ndarray, age: float, spacing: float, rng: np.random.Generator
) -> np.ndarray:
    # Pose, calibration, shading and contrast differ at each visit, so that raw voxels do not give a subject away.
    radii = anatomy.radii * rng.uniform(0.96, 1.04, 3)
    pose = Rotation.from_rotvec(rng.uniform(-10, 10, 3), degrees=True).as_matrix() / radii[:, None]
    # Coordinates [3, N] in which the head is the unit ball.
    head = pose.astype(np.float32) @ (world - rng.uniform(-7, 7, (3, 1)).astype(np.float32))
    radius = np.sqrt((head**2).sum(0))
    near = radius < 1.1
    head, radius, world = head[:, near], radius[near], world[:, near]

    def within(distance: np.ndarray, limit: np.ndarray | float, unit_mm: float = 75) -> np.ndarray:
        return np.clip((limit - distance) * np.float32(unit_mm / spacing) + 0.5, 0, 1)

    old = (age - 20) / 60
    folds = np.sin(anatomy.waves.astype(np.float32) @ head + anatomy.phases[:, None].astype(np.float32)).sum(0) / 1.7
    brain = within(radius, 0.83 - 0.03 * old - (0.02 + 0.04 * old) * np.maximum(folds, 0))
    white = within(radius, 0.58 + 0.03 * old - 0.14 * folds) * brain
    mirrored = np.stack([np.abs(head[0]), head[1], head[2]]) - anatomy.ventricle_centre[:, None].astype(np.float32)
    ventricle_radii = (anatomy.ventricles * (1 + 0.7 * old))[:, None].astype(np.float32)
    ventricles = within(np.sqrt(((mirrored / ventricle_radii) ** 2).sum(0)), 1, unit_mm=12)
    tissue = (brain * (site.grey - site.fluid) + white * (1 - site.grey)) * (1 - ventricles)
    signal = tissue + site.fluid * within(radius, 0.86) + site.scalp * (within(radius, 1) - within(radius, 0.92))

    image = np.zeros(near.shape, np.float32)
    shading = np.exp((site.bias + rng.normal(0, 0.15, 3)).astype(np.float32) @ world / 100)
    image[near] = np.maximum(signal, 0) ** np.float32(rng.uniform(0.75, 1.3)) * shading
    return image


def _scan(
    anatomy: _Anatomy | DetailedHead, site: _Site, age: float, spacing: float, rng: np.random.Generator
) -> nib.Nifti1Image:
    shape = np.ceil(VIEW_MM / spacing).astype(int)
    affine = nib.affines.from_matvec(np.eye(3) * spacing, -spacing * (shape - 1) / 2)
    world = np.indices(shape, np.float32).reshape(3, -1) * np.float32(spacing) + affine[:3, 3:].astype(np.float32)
    if isinstance(anatomy, DetailedHead):
        image = anatomy.image(world, age, spacing, rng)
    else:
        image = _plain_image(anatomy, site, world, age, spacing, rng)
    image = ndimage.gaussian_filter(image.reshape(shape), site.blur_mm / spacing)
    image = np.abs(image + np.float32(site.noise) * rng.standard_normal(shape, np.float32))
    scan = nib.Nifti1Image((image * site.gain * rng.uniform(0.85, 1.15)).astype(np.int16), affine)
    scan.header.set_xyzt_units("mm")
    return scan


def write_cohort(
    folder: Path,
    *,
    subjects: int = 96,
    visits: int = 2,
    sites: int = 3,
    spacing: float = 4.0,
    seed: int = 0,
    detailed: bool = False,
) -> Path:
    """Write the scans as NIfTI and return their manifest. A subject does not depend on how many others there are.

    A `detailed` cohort is the demo's: its brains age more visibly, and each visit is T1- or T2-weighted at random.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    scanners = [_Site.draw(np.random.default_rng([seed, 0, site])) for site in range(sites)]
    rows = []
    for number in range(subjects):
        rng = np.random.default_rng([seed, 1, number])
        male, first_age, days = rng.random() < 0.5, rng.uniform(20, 80), 0
        anatomy, site = (DetailedHead if detailed else _Anatomy).draw(rng, male), number % sites
        for visit in range(visits):
            subject, session, age = f"sub-{number + 1:03d}", f"ses-{visit + 1}", first_age + days / 365.25
            name = f"{subject}_{session}{'' if detailed else '_T1w'}.nii.gz"
            _scan(anatomy, scanners[site], age, spacing, rng).to_filename(folder / name)
            rows.append((name, subject, session, f"site-{site + 1}", round(age, 2), "M" if male else "F", days))
            days += int(rng.integers(180, 900))
    manifest = folder / "manifest.tsv"
    write_table(pd.DataFrame(rows, columns=["path", "subject", "session", "site", "age", "sex", "days"]), manifest)
    return manifest

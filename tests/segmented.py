"""Synthetic scans with segmentations."""

import nibabel as nib
import numpy as np
from scipy.spatial.transform import Rotation

LABELS = [0, 17, 53]


def grid(shape, sizes, degrees):
    """An affine about the origin, and each voxel's position `[X, Y, Z, 3]`."""
    matrix = Rotation.from_euler("xyz", degrees, degrees=True).as_matrix() * sizes
    affine = nib.affines.from_matvec(matrix, -matrix @ (np.array(shape) - 1) / 2)
    return affine, nib.affines.apply_affine(affine, np.moveaxis(np.indices(shape), 0, -1))


def write_cases(folder, count=8):
    """PET on an oblique, anisotropic grid and CT on another. Ball 17 lies left and ball 53 right.

    Both have an SUV of about 4, and only CT tells them apart. The last three cases are for validation.
    """
    rng, lines = np.random.default_rng(0), ["subject,path_pet,path_ct,segmentation,split"]
    for index in range(count):
        centres = np.array([[-10, 0, 0], [10, 0, 0]]) + rng.uniform(-2, 2, (2, 3))
        (folder / f"case{index}").mkdir(parents=True)
        grids = {"pet": grid((14 + index % 3, 22, 12), (-2.5, 2, 3), (8, -5, 100)), "ct": grid((32,) * 3, 2, (0, 0, 0))}
        for name, (affine, points) in grids.items():
            left, right = (np.linalg.norm(points - centre, axis=-1) < 7.5 for centre in centres)
            noise = rng.normal(0, 0.1, left.shape)
            images = {"ct": 300 * left + 100 * noise}
            if name == "pet":
                images = {"pet": 0.5 + 3.5 * (left | right) + noise, "labels": 17 * left + 53 * right}
            for role, array in images.items():
                nib.save(nib.Nifti1Image(array.astype(np.float32), affine), folder / f"case{index}/{role}.nii.gz")
        files = ",".join(f"case{index}/{role}.nii.gz" for role in ("pet", "ct", "labels"))
        lines.append(f"case{index},{files},{'val' if index >= count - 3 else 'train'}")
    (folder / "cases.csv").write_text("\n".join(lines) + "\n")
    return folder / "cases.csv"

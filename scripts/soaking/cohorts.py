"""Small synthetic stores: `heads` with labels, and `masks` whose segmentations are the heads' brightest voxels."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

import neurocl
from neurocl.data.synthetic import write_cohort

GRID = {"spacing": 12.0, "shape": (16, 20, 16), "workers": 1}


def make_stores(folder: Path) -> None:
    manifest = write_cohort(folder / "scans", subjects=30, spacing=8.0)
    neurocl.prepare(manifest, folder / "heads", **GRID)
    scans = pd.read_csv(manifest, sep="\t")
    scans.head(20).to_csv(folder / "scans/first.tsv", sep="\t", index=False)
    scans = scans.drop_duplicates("subject").head(12)
    for name in scans["path"]:
        image = nib.load(folder / "scans" / name)
        bright = image.get_fdata() > np.quantile(image.get_fdata(), 0.9)
        nib.Nifti1Image(bright.astype(np.uint8), image.affine).to_filename(folder / "scans" / f"mask-{name}")
    scans.assign(segmentation="mask-" + scans["path"]).to_csv(folder / "scans/masks.tsv", sep="\t", index=False)
    neurocl.prepare(folder / "scans/masks.tsv", folder / "masks", **GRID)

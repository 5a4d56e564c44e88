"""The stores of the comparison of objectives: `deep`, `hippocampus` and `age`.

    python scripts/experiments/cohorts.py DATA OUT

DATA holds ixi_2mm and msd_hippocampus. Sorted by name, every fourth subject is scored (`test`), and every eighth of
the others serves to choose settings (`val`).
"""

import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd

import neurocl

# DLMUSE's values of the lateral ventricles, caudate, putamen, pallidum, thalamus, hippocampus, amygdala and brain stem.
DEEP_STRUCTURES = [(51, 52), (36, 37), (57, 58), (55, 56), (59, 60), (47, 48), (31, 32), (35,)]
BLOCK_SIDE, BLOCK_OFFSET = 48, (0, 2, -6)


def write_manifest(path: Path, scans: pd.DataFrame) -> Path:
    scans = scans.sort_values("subject", ignore_index=True).assign(split="test")
    others = scans.index[scans.index % 4 != 3]
    scans.loc[others, "split"] = np.where(np.arange(len(others)) % 8 == 5, "val", "train")
    scans.to_csv(path, index=False)
    return path


def cut_deep_block(scan: Path, atlas: Path, out: Path) -> dict[str, object]:
    """A cube beside the brain's centre of mass, with both sides of a structure as one label."""
    image, regions = (nib.as_closest_canonical(nib.load(path)) for path in (scan, atlas))
    values = np.rint(regions.get_fdata()).astype(int)
    corner = np.mean(values.nonzero(), axis=1).round().astype(int) + BLOCK_OFFSET - BLOCK_SIDE // 2
    window = tuple(map(slice, corner, corner + BLOCK_SIDE))
    label_of = np.zeros(values.max() + 1, np.uint8)
    for label, sides in enumerate(DEEP_STRUCTURES, 1):
        label_of[list(sides)] = label
    subject, affine = scan.name[:6], image.slicer[window].affine
    files = {"path": image.get_fdata(dtype=np.float32)[window], "segmentation": label_of[values[window]]}
    for role, array in files.items():
        nib.Nifti1Image(array, affine).to_filename(out / f"{subject}_{role}.nii")
    return {"subject": subject, **{role: out / f"{subject}_{role}.nii" for role in files}}


def main(data: Path, out: Path) -> None:
    (blocks := out / "blocks").mkdir(parents=True, exist_ok=True)
    ixi, hippocampus = data / "ixi_2mm", data / "msd_hippocampus"
    heads = sorted((ixi / "t1").iterdir())

    rows = [
        cut_deep_block(head, ixi / "dlmuse_seg" / head.name.replace(".nii", "_DLMUSE.nii"), blocks) for head in heads
    ]
    manifest = write_manifest(out / "deep.csv", pd.DataFrame(rows))
    neurocl.prepare(manifest, out / "deep", spacing=2, shape=(BLOCK_SIDE,) * 3, normalise=["zscore"])

    images = sorted((hippocampus / "imagesTr").glob("hippocampus_*"))
    cases = pd.DataFrame({"subject": [image.name.split(".")[0] for image in images], "path": images})
    cases["segmentation"] = [hippocampus / "labelsTr" / image.name for image in images]
    manifest = write_manifest(out / "hippocampus.csv", cases)
    neurocl.prepare(manifest, out / "hippocampus", spacing=1, shape=(32, 48, 32), normalise=["zscore"])

    people = pd.DataFrame({"subject": [head.name.split("_T1")[0] for head in heads], "path": heads})
    people["age"] = people["subject"].map(pd.read_csv(ixi / "participants.csv", index_col="MRID")["Age"])
    neurocl.prepare(write_manifest(out / "age.csv", people), out / "age", spacing=4, shape=(40, 48, 40))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]).absolute())

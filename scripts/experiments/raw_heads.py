"""What --strip, --register and --bias-correct do on IXI: to the masks' Dice, and to the age probe.

    python scripts/experiments/raw_heads.py DATA OUT

The masks are made once, as --strip makes them, and given to the other stores with --masks.
"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from pretrain_ixi import judge, train

import neurocl
from neurocl.data.images.resampling import to_ras
from neurocl.data.images.volumes import read_volume
from neurocl.data.prepare.heads import mask_on
from neurocl.data.raw.stripping import brain_of
from neurocl.data.store.native import write_nifti


def mask_dice(head: Path, regions: Path, out: Path) -> float:
    if not out.exists():
        brain = brain_of(to_ras(read_volume(head)))
        write_nifti(out, brain.array.astype(np.uint8), brain.affine)
    mask = read_volume(out)
    ours, theirs = mask.array > 0, mask_on(read_volume(regions), mask)
    return 2 * (ours & theirs).sum() / (ours.sum() + theirs.sum())


def main(ixi: Path, out: Path) -> None:
    masks = out / "masks"
    dice = [
        mask_dice(head, ixi / "dlmuse_seg" / head.name.replace(".nii", "_DLMUSE.nii"), masks / head.name)
        for head in sorted((ixi / "t1").iterdir())
    ]
    print("Dice of the masks", pd.Series(dice).describe().round(4).to_dict(), flush=True)
    steps = {"strip": {"masks": masks}, "register": {"register": True}, "bias": {"bias_correct": True}}
    common = {"spacing": 4, "shape": (48, 56, 48), "labels": ixi / "participants.csv", "workers": 1}
    for name, options in {"all": steps["strip"] | steps["register"] | steps["bias"], "none": {}, **steps}.items():
        store = neurocl.prepare(ixi / "t1", out / name, **common, **options).path
        train(store, out / f"{name}-run", [])
        print(name, judge(store, out / f"{name}-run").round(3).to_string(), sep="\n", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]) / "ixi_2mm", Path(sys.argv[2]))

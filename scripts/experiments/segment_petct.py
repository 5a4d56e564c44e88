"""The recipe segment-petct, shrunk to minutes on a CPU, from raw PET/CT files to masks and the lesion table.

OMP_NUM_THREADS=1 python scripts/experiments/segment_petct.py DATA OUT [key=value ...]

DATA holds a folder for each case, with PET_image.nii.gz (SUV), CT_image.nii.gz (HU) and PET_mask.nii.gz.
"""

import sys
from pathlib import Path

from segment_hippocampus import neurocl

SHRUNK = {
    "task.patch": "[48,48,48]",
    "task.loss": "dice_ce",
    "model.stem_stride": "2",
    "model.levels": "3",
    "train.steps": "300",
    "train.batch_size": "2",
    "train.chunk_size": "2",
    "optim.lr": "3e-3",
    "optim.warmup_steps": "20",
    "eval.every_steps": "150",
}


def main(data: Path, out: Path, keys: list[str]) -> None:
    lines = ["subject,path_pet,path_ct,segmentation"]
    for case in sorted(path.parent for path in data.glob("*/PET_image.nii.gz")):
        lines.append(f"{case.name},{case}/PET_image.nii.gz,{case}/CT_image.nii.gz,{case}/PET_mask.nii.gz")
    out.mkdir(parents=True, exist_ok=True)
    manifest, store, run = out / "cases.csv", out / "store", out / "run"
    manifest.write_text("\n".join(lines) + "\n")
    chosen = SHRUNK | dict(key.split("=", 1) for key in keys)
    neurocl("prepare", manifest, "--spacing", 2, "--crop-to", "ct", "--out", store)
    minutes = neurocl("train", "segment-petct", f"data.store={store}", f"run.dir={run}", *map("=".join, chosen.items()))
    print(f"Training took {minutes:.1f} CPU-minutes, with its imports and validation.", flush=True)
    neurocl("predict", run, manifest, "--out", out / "masks")
    neurocl("evaluate", run, store, "--out", out / "report")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]), sys.argv[3:])

"""Dice and CPU time of the recipe segment-cpu on Task04 of the Medical Segmentation Decathlon.

OMP_NUM_THREADS=1 python scripts/experiments/segment_hippocampus.py DATA OUT [key=value ...]

DATA holds imagesTr and labelsTr. Sorted by name, every fourth case (index % 4 == 3) is held out.
"""

import os
import subprocess
import sys
from pathlib import Path


def neurocl(*words: object) -> float:
    """Run a command, and return its CPU minutes."""
    before = os.times()
    subprocess.run([sys.executable, "-m", "neurocl", *map(str, words)], check=True)
    after = os.times()
    return (after.children_user + after.children_system - before.children_user - before.children_system) / 60


def main(data: Path, out: Path, keys: list[str]) -> None:
    lines = ["subject,path,segmentation,split"]
    for index, image in enumerate(sorted((data / "imagesTr").glob("hippocampus_*.nii.gz"))):
        split = "val" if index % 4 == 3 else "train"
        lines.append(f"{image.name.removesuffix('.nii.gz')},{image},{data / 'labelsTr' / image.name},{split}")
    out.mkdir(parents=True, exist_ok=True)
    (out / "cases.csv").write_text("\n".join(lines) + "\n")
    neurocl("prepare", out / "cases.csv", "--spacing", 1, "--out", out / "store")
    minutes = neurocl("train", "segment-cpu", f"data.store={out / 'store'}", f"run.dir={out / 'run'}", *keys)
    print(f"Training took {minutes:.1f} CPU-minutes, with its imports and validation.", flush=True)
    neurocl("evaluate", out / "run", out / "store", "--out", out / "report")


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).absolute(), Path(sys.argv[2]), sys.argv[3:])

"""3D Dice from one box on Task04 of the Medical Segmentation Decathlon, before and after a short fine-tune of SAM.

python scripts/experiments/promptable_hippocampus.py DATA OUT [key=value ...]
python scripts/experiments/promptable_hippocampus.py DATA OUT --compare

DATA holds imagesTr and labelsTr. Sorted by name, every fourth case (index % 4 == 3) is held out.
`--compare` trains nothing: it sets the untrained three-slice model against the SAM of transformers, at 1024 pixels.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from neurocl.cli import main as neurocl
from neurocl.data.prepare.pipeline import prepare
from neurocl.data.store import Store
from neurocl.tasks.promptable.model import SlideSam, SlideSamSettings
from neurocl.tasks.promptable.pretrained import load_sam
from neurocl.tasks.promptable.sliding import as_image, box_around, grey_range, three_slices

KEYS = [
    "model.image_size=128",
    "task.merge_labels=true",
    "task.planes=[sagittal]",
    "task.point_probability=0",
    "task.validation_scans=13",
    "train.steps=100",
    "train.batch_size=4",
    "train.chunk_size=4",
    "optim.warmup_steps=20",
]


def prepare_cases(data: Path, out: Path) -> Store:
    images = sorted((data / "imagesTr").absolute().glob("hippocampus_*.nii.gz"))
    manifest = {
        "path": images,
        "segmentation": [image.parents[1] / "labelsTr" / image.name for image in images],
        "subject": [image.name.removesuffix(".nii.gz") for image in images],
        "split": ["val" if index % 4 == 3 else "train" for index in range(len(images))],
    }
    out.mkdir(parents=True, exist_ok=True)
    pd.DataFrame(manifest).to_csv(out / "manifest.csv", index=False)
    return prepare([out / "manifest.csv"], out / "store", spacing=1.0, workers=1)


@torch.no_grad()
def compare(store: Store) -> None:
    row, settings = store.rows("val")[0], SlideSamSettings()
    volume, truth = store.voxels(row)[0], store.segmentation(row) > 0
    middle = int(truth.sum(axis=(1, 2)).argmax())
    image = as_image(three_slices(volume, middle), grey_range(volume, "zscore"), 1024)[None]
    corners = torch.tensor(np.array([box_around(truth[middle])]), dtype=torch.float32)
    model = SlideSam(settings).eval()
    logits, iou = model(image, corners, torch.tensor([False]))
    pixels = (image - model.colours[0]) / model.colours[1]
    expected = load_sam(settings.name)(pixel_values=pixels, input_boxes=corners[None] * 1024 - 0.5)
    masks = expected.pred_masks[:, 0]
    print(f"Logits of up to {masks.abs().max():.1f} differ by at most {(logits[:, :, 1] - masks).abs().max():.1e}.")
    print(f"Predicted IoUs differ by at most {(iou - expected.iou_scores[:, 0]).abs().max():.1e}.")


def fine_tune(store: Store, run: Path, keys: list[str]) -> None:
    began = time.process_time()
    try:
        neurocl(["train", "promptable", f"data.store={store.path}", f"run.dir={run}", *keys])
    except SystemExit as end:
        if end.code:
            raise
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        if "val_dice" in line:
            print(
                f"step {line['step']}: 3D Dice {line['val_dice']:.3f} +- {line['val_dice_standard_error']:.3f}, "
                f"prompted slice {line['val_slice_dice']:.3f}"
            )
    print(f"{time.process_time() - began:.0f} CPU seconds, with the evaluations.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--compare", action="store_true")
    arguments = parser.parse_args()
    cases = prepare_cases(arguments.data, arguments.out)
    if arguments.compare:
        compare(cases)
    else:
        changed = {key.partition("=")[0]: key for key in [*KEYS, *arguments.keys]}
        fine_tune(cases, arguments.out / "run", list(changed.values()))

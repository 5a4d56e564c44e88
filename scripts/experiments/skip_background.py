"""Does skipping background patches cost probe accuracy? A small ViT on brain-masked IXI, with and without.

    neurocl prepare ixi_2mm/t1 --out STORE --spacing 4 --shape 48 56 48 --labels ixi_2mm/participants.csv \\
        --masks ixi_2mm/dlmuse_seg
    python scripts/experiments/skip_background.py STORE OUT
"""

import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from neurocl import load_encoder, open_store
from neurocl.config.recipe import read_arguments
from neurocl.evaluation.encoder.probes import cross_validate
from neurocl.evaluation.encoder.targets import read_target
from neurocl.evaluation.metrics.scores import probe_scores, subject_weights
from neurocl.models.inference import run_on_scans
from neurocl.training.run import train

VIT = (
    "model.name=vit-tiny model.width=64 model.depth=3 model.patch_size=8 model.stem=standard model.regions=null "
    "train.steps=400 train.batch_size=24 optim.lr=1e-3 optim.layer_decay=1 eval.at_start=false"
)


def arm(store_path: Path, run: Path, seed: int, skip: bool) -> dict[str, float]:
    began, store = time.process_time(), open_store(store_path)
    keys = [f"data.store={store_path}", f"run.dir={run}", f"run.seed={seed}", f"model.skip_background={skip}"]
    train(read_arguments(["pretrain-cpu", *VIT.split(), *keys]))
    figures, rows = {"CPU seconds": time.process_time() - began}, np.arange(len(store))
    features = run_on_scans(load_encoder(run), store, rows.tolist(), torch.device("cpu")).numpy()
    for column, metric in (("Age", "mae"), ("Sex", "auc")):
        target = read_target(store, column, rows, rows)
        subjects = rows[target.usable]
        found = cross_validate(features[target.usable], target.y, subjects, len(target.classes), 5)
        figures[f"{column} {metric}"] = probe_scores(target.y, found.linear, subject_weights(subjects))[metric][0]
    return figures


if __name__ == "__main__":
    source, out = map(Path, sys.argv[1:])
    arms = {
        (skip, seed): arm(source, out / f"{skip}-{seed}", seed, skip) for seed in range(3) for skip in (True, False)
    }
    table = pd.DataFrame(arms).T.rename_axis(["skip", "seed"]).sort_index()
    print(table.round(3), table.groupby("skip").agg(["mean", "std"]).round(3).to_string(), sep="\n\n")

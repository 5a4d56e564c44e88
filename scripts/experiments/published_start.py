"""Scratch, inflated ImageNet weights, contrastive pretraining, and the two in sequence, on a cohort of cohorts.py.

    hf download timm/resnet18.a1_in1k
    python scripts/experiments/published_start.py STORES/age OUT [--seeds 2]

Every arm is that ResNet-18 with BatchNorm. OUT/study has the comparison.
"""

import argparse
from pathlib import Path

import neurocl

PUBLISHED = "timm/resnet18.a1_in1k"
ADAMW = {"name": "adamw", "beta2": 0.95, "weight_decay": 0.05, "schedule": "cosine", "warmup_steps": 10}
PRETRAINING = {
    "task": {"name": "contrastive", "temperature": 0.2},
    "model": {"name": "resnet18", "norm": "batch"},
    "train.batch_size": 8,
    "optim": ADAMW | {"lr": 3e-4},
    "augment.preset": "mild",
    "eval": {"at_start": False, "every_steps": 10_000},
    "checkpoint": {"milestone_epochs": None, "keep": 1},
}
AGE = {
    "task.target": "age",
    "train": {"steps": 100, "batch_size": 8},
    "optim": ADAMW | {"lr": 3e-4},
    "augment": {"preset": "off", "flip.probability": 0.5},
    "eval": {"at_start": False, "every_steps": 25},
}
DEEP = {
    "task": {"patch": [48, 48, 48], "carry_labels": False},
    "model": {"name": "resnet18", "levels": 4, "stem_stride": 2},
    "train": {"steps": 150, "batch_size": 1},
    "optim": ADAMW | {"lr": 3e-3},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    given = parser.parse_args()
    data, out = {"data.store": given.store}, given.out
    pretraining = PRETRAINING | {"train.steps": 150 if given.store.name == "age" else 80}
    starts = {"pretrained": {}, "both": {"model.init_from": PUBLISHED}}
    runs = [neurocl.train(None, pretraining | data | own | {"run.dir": out / name}) for name, own in starts.items()]
    recipe, keys, labelled = ("finetune", AGE, "all") if given.store.name == "age" else ("segment-few-cpu", DEEP, 1)
    design = {"labelled": labelled, "folds": 1, "seeds": given.seeds}
    neurocl.study(recipe, keys | data, out=out / "study", pretrained=[PUBLISHED, *runs], **design)


if __name__ == "__main__":
    main()

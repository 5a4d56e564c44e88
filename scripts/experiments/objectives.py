"""Every objective on one cohort of cohorts.py, against training from scratch, with a network small enough for a CPU.

    python scripts/experiments/objectives.py STORES/deep OUT [--seeds 2] [--precision bf16]

OUT/study has the comparison. Its arm `longer` trains from scratch with about the compute of both stages.
"""

import argparse
from pathlib import Path

import neurocl

LABELLED = {"deep": [1, 4], "hippocampus": [2, "all"], "age": [16, "all"]}
MUON = {"name": "muon", "beta2": 0.95, "schedule": "cosine", "warmup_steps": 10, "hold": 0.4}
WHOLE_SCANS = {
    "optim": MUON | {"lr": 2.5e-3, "weight_decay": 0.2},
    "augment.preset": "mild",
    "eval": {"at_start": False, "every_steps": 10_000},
    "checkpoint.milestone_epochs": None,
}
# Each takes between one and one and a half CPU-minutes.
OBJECTIVES = {
    "contrastive": (
        None,
        WHOLE_SCANS | {"task": {"name": "contrastive", "temperature": 0.2}, "train": {"steps": 200, "batch_size": 8}},
    ),
    "masked": ("pretrain-masked-cpu", {"train.steps": 1200}),
    "hybrid": ("pretrain-hybrid-cpu", {"train.steps": 110}),
    "distillation": (
        None,
        WHOLE_SCANS
        | {"task": {"name": "distillation", "patch": [32] * 3, "prototypes": 256, "local_views": 2}}
        | {"task.teacher_momentum": 0.95, "train": {"steps": 250, "batch_size": 4}},
    ),
}
AGE = {
    "task.target": "age",
    "train.batch_size": 8,
    "optim": {"name": "muon", "lr": 3e-3, "warmup_steps": 10},
    "augment": {"preset": "off", "flip.probability": 0.5},
    "eval.every_steps": 50,
}


def common_keys(store: Path, precision: str) -> dict[str, object]:
    network = {"name": "resunet", "filters": 16, "levels": 4 if store.name == "age" else 3, "stem_stride": 2}
    return {"data.store": store, "model": network, "train.precision": precision}


def pretrain(common: dict[str, object], out: Path) -> list[Path]:
    return [
        neurocl.train(recipe, keys | common | {"run.dir": out / name}) for name, (recipe, keys) in OBJECTIVES.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--precision", default="auto", help="bf16 is faster on a processor that has it.")
    given = parser.parse_args()
    store, out, common = given.store, given.out, common_keys(given.store, given.precision)
    recipe, keys, steps = ("finetune", AGE, 150) if store.name == "age" else ("segment-few-cpu", {}, 600)
    keys = keys | common | {"train.steps": steps}
    design = {"labelled": LABELLED[store.name], "folds": 1, "seeds": given.seeds, "longer": 2.5}
    teacher = {} if store.name == "age" else {"unlabelled": store}
    neurocl.study(recipe, keys, out=out / "study", pretrained=pretrain(common, out), **design, **teacher)


if __name__ == "__main__":
    main()

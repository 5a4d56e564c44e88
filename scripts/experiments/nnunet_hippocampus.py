"""The real nnU-Net on the hippocampus, with and without neurocl's masked pretraining of its network.

    python -m venv NNUNET && NNUNET/bin/pip install nnunetv2==2.8.1
    python scripts/experiments/nnunet_hippocampus.py Task04_Hippocampus NNUNET OUT [--repeats 1]

So that a CPU can train it, the planned network gets half its width and a batch of 2, for one epoch of 250 steps.
Sorted by name, every fourth case is scored, and neither pretrained nor trained on.
"""

import argparse
import json
import os
import shutil
import subprocess
from pathlib import Path

import pandas as pd

import neurocl

DATASET, TRAINER, CONFIGURATION = "Dataset004_Hippocampus", "nnUNetTrainer_1epoch", "3d_narrow"
# Runs in nnU-Net's environment, and takes the path that `nnUNetv2_train` takes.
COUNT_ARRIVED = f"""
import sys, torch
from nnunetv2.run.run_training import get_trainer_from_args, maybe_load_checkpoint
trainer = get_trainer_from_args("4", "{CONFIGURATION}", 0, "{TRAINER}", device=torch.device("cpu"))
maybe_load_checkpoint(trainer, False, False, sys.argv[1])
sent, own = torch.load(sys.argv[1])["network_weights"], trainer.network.state_dict()
others = [name for name in own if name not in sent or not torch.equal(own[name], sent[name])]
assert sent.keys() <= own.keys() and all(".seg_layers." in name for name in others), others
print("ARRIVED", len(own) - len(others), "of", len(own), "entries; the others are its output layers")
"""


class NnUNet:
    def __init__(self, environment: Path, out: Path) -> None:
        self.programs, self.out, self.prepared = environment / "bin", out, out / "preprocessed" / DATASET
        self.variables = os.environ | {f"nnUNet_{name}": str(out / name) for name in ("raw", "preprocessed")}
        self.variables |= {"nnUNet_n_proc_DA": "1", "nnUNet_compile": "f", "nnUNet_def_n_proc": "1"}

    def run(self, program: str, *arguments: object, results: str = "results") -> None:
        variables = self.variables | {"nnUNet_results": str(self.out / results)}
        subprocess.run([self.programs / program, *map(str, arguments)], env=variables, check=True)

    def plan(self, data: Path, cases: pd.DataFrame) -> Path:
        raw = self.out / "raw" / DATASET
        for folder, ending in (("imagesTr", "_0000"), ("labelsTr", "")):
            (raw / folder).mkdir(parents=True, exist_ok=True)
            for case in cases["subject"]:
                shutil.copyfile(data / folder / f"{case}.nii.gz", raw / folder / f"{case}{ending}.nii.gz")
        description = {"channel_names": {"0": "MRI"}, "labels": {"background": 0, "anterior": 1, "posterior": 2}}
        (raw / "dataset.json").write_text(
            json.dumps(description | {"numTraining": len(cases), "file_ending": ".nii.gz"})
        )
        self.run("nnUNetv2_plan_and_preprocess", "-d", 4, "-c", "3d_fullres", "-np", 1, "-npfp", 1)
        split = {name: [*own] for name, own in cases.groupby("split")["subject"]}
        (self.prepared / "splits_final.json").write_text(json.dumps([{"train": split["train"], "val": split["test"]}]))
        plans = json.loads((file := self.prepared / "nnUNetPlans.json").read_text())
        network = plans["configurations"]["3d_fullres"]["architecture"]
        widths = [width // 2 for width in network["arch_kwargs"]["features_per_stage"]]
        network = network | {"arch_kwargs": network["arch_kwargs"] | {"features_per_stage": widths}}
        plans["configurations"][CONFIGURATION] = {
            "inherits_from": "3d_fullres",
            "batch_size": 2,
            "architecture": network,
        }
        file.write_text(json.dumps(plans))
        return file

    def dice(self, name: str, *flags: object) -> float:
        summary = self.out / name / DATASET / f"{TRAINER}__nnUNetPlans__{CONFIGURATION}/fold_0/validation/summary.json"
        if not summary.exists():
            self.run("nnUNetv2_train", 4, CONFIGURATION, 0, "-tr", TRAINER, "-device", "cpu", *flags, results=name)
        return json.loads(summary.read_text())["foreground_mean"]["Dice"]


def pretrain(cases: pd.DataFrame, plans: Path, out: Path) -> Path:
    cases.to_csv(out / "cases.csv", index=False)
    store = neurocl.prepare(out / "cases.csv", out / "store", spacing=1, shape=(32, 48, 32), normalise="zscore")
    axes = [2 - axis for axis in json.loads(plans.read_text())["transpose_forward"]]
    model = {"name": "nnunet", "plans": f"{plans}#{CONFIGURATION}", "axes": axes}
    keys = {"data.store": store, "run.dir": out / "masked", "model": model, "train.steps": 800}
    return (
        neurocl.export(neurocl.train("pretrain-masked-cpu", keys), out / "weights", format="nnunet") / "checkpoint.pth"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "environment", "out"):
        parser.add_argument(name, type=lambda path: Path(path).absolute())
    parser.add_argument("--repeats", type=int, default=1)
    given = parser.parse_args()
    images = sorted((given.data / "imagesTr").glob("hippocampus_*"))
    cases = pd.DataFrame({"subject": [image.name.split(".")[0] for image in images], "path": images})
    cases["split"] = ["test" if index % 4 == 3 else "train" for index in cases.index]
    nnunet = NnUNet(given.environment, given.out)
    weights = pretrain(cases, nnunet.plan(given.data, cases), given.out)
    nnunet.run("python", "-c", COUNT_ARRIVED, weights)
    for repeat in range(given.repeats):
        scratch = nnunet.dice(f"scratch-{repeat}")
        pretrained = nnunet.dice(f"pretrained-{repeat}", "-pretrained_weights", weights)
        print(f"DICE from scratch {scratch:.4f}, pretrained {pretrained:.4f}", flush=True)


if __name__ == "__main__":
    main()

"""Fine-tuning against training from scratch, with 25% and 100% of the labels, on the store's test split.

    python scripts/experiments/finetune_vs_scratch.py MODEL STORE OUT --target Age [key=value ...]

All arms use the recipe `finetune`, the model's architecture and the same number of steps. The validation split
chooses each arm's checkpoint. Finished arms in OUT are not trained again.
"""

import argparse
from pathlib import Path

import pandas as pd

import neurocl
from neurocl.config.recipe import read_arguments
from neurocl.data.store import open_store
from neurocl.data.tables.files import write_table
from neurocl.models.saved.loading import open_model
from neurocl.training.run import train


def mean_and_error(values: pd.Series) -> str:
    return f"{values.mean():.1f} +- {values.sem():.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in ("model", "store", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("keys", nargs="*", help="changes to every arm")
    parser.add_argument("--target", default="Age", help="a numeric label")
    options = parser.parse_intermixed_args()

    store, pretrained = open_store(options.store), open_model(options.model)
    truth, subjects = store.label(options.target), store.scans["subject"]
    tested = truth.notna() & (store.scans["split"] == "test")
    if set(map(store.digest, tested.index[tested])) & set(pretrained.card.seen.scans):
        parser.error(f"{options.model} was pretrained on test scans of {options.store}.")

    def subject_errors(predicted: pd.Series | float) -> pd.Series:
        return (predicted - truth)[tested].abs().groupby(subjects).mean()

    common = [f"data.store={options.store}", f"task.target={options.target}", "task.kind=regression"]
    common += ["train.steps=120", "optim.warmup_steps=14", "eval.every_steps=12", "eval.at_start=false", *options.keys]
    starts = {
        "scratch": {f"model.{key}": value for key, value in pretrained.encoder_card().settings.items()},
        "pretrained": {"model.init_from": str(options.model)},
    }
    rows = []
    for fraction in (0.25, 1.0):
        errors = {}
        for start, model_keys in starts.items():
            run = options.out / f"{start}-{fraction:.0%}".rstrip("%")
            train(
                read_arguments(["finetune", *common, f"run.dir={run}", f"task.label_fraction={fraction}"]) | model_keys
            )
            result = open_model(run)
            neurocl.predict(run, options.store, run)
            errors[start] = subject_errors(pd.read_csv(run / "predictions.tsv", sep="\t")["prediction"])
        rows.append(
            {
                "labels": f"{fraction:.0%}",
                "test subjects": len(errors["scratch"]),
                "training mean": mean_and_error(subject_errors(result.card["labels"]["mean"])),
                **{start: mean_and_error(errors[start]) for start in starts},
                "paired difference": mean_and_error(errors["pretrained"] - errors["scratch"]),
            }
        )
    write_table(table := pd.DataFrame(rows), options.out / "results.tsv")
    print(f"Mean absolute error of {options.target} +- its standard error over subjects:")
    print(table.to_string(index=False))


if __name__ == "__main__":
    main()

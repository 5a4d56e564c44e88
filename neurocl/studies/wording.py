"""A study's verdict and methods, in sentences that a paper can take."""

from typing import Any

import pandas as pd

from neurocl.errors import counted
from neurocl.evaluation.metrics.scores import RESAMPLES
from neurocl.evaluation.metrics.wording import METRICS, listed, number
from neurocl.studies.plan import SCRATCH, Plan
from neurocl.version import __version__


def with_range(value: float | None, found: dict[str, Any], metric: str, sign: str = "") -> str:
    ends = [number(found[end], metric, sign) for end in ("low", "high") if found[end] is not None]
    return number(value, metric, sign) + (f" ({ends[0]} to {ends[1]})" if ends else "")


def _with_labels(comparisons: list[dict[str, Any]]) -> str:
    counts = [str(found["labelled"]) for found in comparisons]
    return f"with {listed(counts)} labelled subject{'s' * (counts != ['1'])}"


def verdict(arm: str, comparisons: list[dict[str, Any]], metric: str) -> str:
    """One sentence on an arm, from its comparison at each label count."""
    if all(found["low"] is None for found in comparisons):
        return f"There are too few runs with a score to tell whether {arm} helped: add seeds or labels."
    parts = []
    for outcome, words in (("better", "helped"), ("worse", "did harm"), ("tie", "made no clear difference")):
        if own := [found for found in comparisons if found["verdict"] == outcome]:
            sizes = listed([number(found["difference"], metric, "+") for found in own])
            parts.append(f"{words} {_with_labels(own)} ({METRICS[metric]} {sizes})")
    return f"Against training from scratch, {arm} {', and '.join(parts)}."


def _span(values: pd.Series) -> str:
    return f"{values.min():,}" + f" to {values.max():,}" * bool(values.min() != values.max())


def methods(plan: Plan, runs: pd.DataFrame, cases: pd.DataFrame, metric: str) -> str:
    settings, folds = plan.identities[SCRATCH], len(plan.folds)
    scored = f"{counted(cases['subject'].nunique(), 'subject')} ({counted(cases['path'].nunique(), 'scan')})"
    stratified = ", stratified by class" * (metric == "auc")
    arms = "; ".join(f"{name}, {arm.description}" for name, arm in plan.arms.items())
    networks = listed(sorted({plan.identities[name]["model.name"] for name in plan.arms}))
    aim = f"predict {settings['task.target']}" if "task.target" in settings else "segment the scans"
    rate = f"a learning rate of {settings['optim.lr']:g}"
    if plan.rates:
        rate = f"the best of the learning rates {listed([f'{rate:g}' for rate in plan.rates])}"
    score = "Dice on the stored grid, averaged over structures" if metric == "dice" else METRICS[metric]
    sentences = [
        f"With neurocl {__version__}, we trained {networks} networks to {aim} in {len(plan.arms)} ways: {arms}.",
        f"We scored {scored} by {folds}-fold cross-validation by subject{stratified}."
        if folds > 1
        else f"We scored a fixed test set of {scored}.",
        f"For {'each of ' * (plan.seeds > 1)}{counted(plan.seeds, 'seed')}{' and each fold' * (folds > 1)}, "
        f"{listed([*map(str, plan.labelled)])} of the other subjects had labels; "
        "these sets were nested, and the same in every arm.",
        f"The arms trained for {_span(runs['steps'])} steps with batches of {_span(runs['batch_size'])}, "
        f"the optimizer {settings['optim.name']} and {rate}.",
    ]
    for name in plan.arms:
        own = plan.identities[name]
        changed = [key for key in own if key.startswith(("optim.", "task.freeze")) and own[key] != settings.get(key)]
        sentences += [f"The arm {name} also had {listed([f'{key}={own[key]}' for key in changed])}."] * bool(changed)
    if (validated := runs[runs["validation_subjects"] > 0]).empty:
        sentences.append("The last checkpoint was scored.")
    else:
        counts = listed([*map(str, validated["labelled"].unique())])
        chose = "the rate and the checkpoint" if plan.rates else "the checkpoint"
        sentences.append(
            f"With {counts} labelled subjects, a fifth of them was set aside to choose {chose}"
            + ("." if len(validated) == len(runs) else "; otherwise the last checkpoint was scored.")
        )
    sentences += [
        f"The pretraining of {name} saw {arm.seen_without_labels} of the scored subjects, without labels."
        for name, arm in plan.arms.items()
        if arm.seen_without_labels
    ]
    sentences += [
        f"Each run's score is its {score}, with equal weight for each subject, and we report the mean over runs.",
        "Differences from the same architecture trained from scratch are paired by run and subject.",
        f"95% intervals are t intervals whose variance is that of {RESAMPLES:,} bootstrap resamples of subjects plus "
        "that between runs, without correction for several comparisons.",
    ]
    return " ".join(sentences)

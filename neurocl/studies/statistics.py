"""Scores of runs, with intervals that allow for the choice of subjects and for the luck of training."""

import warnings
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from neurocl.evaluation.head.report import head_scores, truth_and_prediction
from neurocl.evaluation.metrics.scores import LOWER_IS_BETTER, outcome, ratio, subject_weights


def headline(cases: pd.DataFrame, weights: np.ndarray) -> tuple[str, np.ndarray]:
    """Dice, AUC or MAE, by its name and under each row of `weights [R, len(cases)]`."""
    if "dice" in cases:
        return "dice", weights @ cases["dice"].to_numpy(float)
    return next(iter(head_scores(*truth_and_prediction(cases)[1:], weights).items()))


def plain_score(cases: pd.DataFrame) -> tuple[str, float]:
    name, score = headline(cases, subject_weights(cases["subject"].to_numpy(), resamples=0))
    return name, float(score[0])


def run_scores(cases: pd.DataFrame) -> tuple[str, dict[tuple[Any, Any], np.ndarray]]:
    """The metric, and for each (arm, labelled) the scores `[runs, 1 + resamples]`, by seed and fold.

    A resample draws the same subjects for every run, so any two scores are paired.
    """
    codes, subjects = pd.factorize(cases["subject"], sort=True)
    draws, scores, metric = subject_weights(np.arange(len(subjects))), {}, ""
    for (arm, labelled), runs in cases.assign(code=codes).groupby(["arm", "labelled"], sort=False):
        found = []
        for _, run in runs.groupby(["seed", "fold"]):
            weights = draws[:, run["code"]] / run.groupby("code")["code"].transform("size").to_numpy()
            metric, score = headline(run, ratio(weights, weights.sum(1, keepdims=True)))
            found.append(score)
        scores[arm, labelled] = np.array(found)
    return metric, scores


def mean_of_runs(scores: np.ndarray) -> dict[str, Any]:
    """The mean of `[runs, 1 + resamples]` with its 95% interval, which one run alone does not have.

    The variance is that of resampling subjects plus that between runs. The second also holds the subjects' share
    once more; that surplus covers the training data that folds have in common. The degrees of freedom are
    Satterthwaite's.
    """
    # A fold with one class has no AUC.
    scores = scores[np.isfinite(scores[:, 0])]
    value = float(scores[:, 0].mean()) if len(scores) else None
    if value is None or len(scores) < 2:
        return {"value": value, "low": None, "high": None}
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        of_subjects = np.nanvar(np.nanmean(scores[:, 1:], 0))
    of_runs = scores[:, 0].var(ddof=1) / len(scores)
    variance = of_subjects + of_runs
    # Two runs that agree by luck must not count as certainty.
    freedom = min(variance**2 / of_runs**2, 4.0) * (len(scores) - 1) if of_runs else 4.0 * (len(scores) - 1)
    half = float(stats.t.ppf(0.975, freedom) * np.sqrt(variance))
    return {"value": value, "low": value - half, "high": value + half}


def comparison(metric: str, arm: np.ndarray, baseline: np.ndarray) -> dict[str, Any]:
    found = mean_of_runs(arm - baseline)
    verdict = "tie" if found["low"] is None else outcome(found, metric in LOWER_IS_BETTER)
    return {"difference": found["value"], "low": found["low"], "high": found["high"], "verdict": verdict}

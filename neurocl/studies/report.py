"""A finished study's tables, figures and page."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from neurocl.data.tables.files import write_table
from neurocl.errors import NeuroclError, some
from neurocl.evaluation.metrics.scores import LOWER_IS_BETTER
from neurocl.evaluation.metrics.wording import METRICS
from neurocl.reporting.charts import GREY, GUIDE, colour, save_charts, short
from neurocl.reporting.pages import write_page
from neurocl.reporting.terminal import show_table
from neurocl.storage.atomic import write_json
from neurocl.storage.outputs import writing_aside
from neurocl.storage.ownership import Guard
from neurocl.studies import wording
from neurocl.studies.plan import FORMAT_VERSION, Plan
from neurocl.studies.statistics import comparison, mean_of_runs, plain_score, run_scores

log = logging.getLogger(__name__)


def _tables(plan: Plan, study: Path) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row for each trial, and one for each scan that it scored."""
    if pending := plan.pending(study):
        raise NeuroclError(
            f"{len(pending)} runs of {study} have not finished: {some(pending, 3, '; ')}. "
            "See their logs, then start the same command again."
        )
    runs, cases = [], []
    for trial in plan.trials():
        scored = trial.scored(study) or {}
        own = pd.DataFrame(trial._asdict() | case for case in scored.pop("cases"))
        cases.append(own)
        runs.append(trial._asdict() | dict([plain_score(own)]) | scored)
    return pd.DataFrame(runs), pd.concat(cases, ignore_index=True)


def _curves(plan: Plan, found: list[dict[str, Any]], column: str, label: str, axes: Axes) -> None:
    """A line for each arm, over label counts at equal distances."""
    trained = [name for name, arm in plan.arms.items() if arm.baseline]
    for place, name in enumerate(plan.arms):
        own = pd.DataFrame([row for row in found if row["arm"] == name], columns=[column, "low", "high"], dtype=float)
        if len(own):
            x = np.arange(len(own)) + 0.3 * ((place + 0.5) / len(plan.arms) - 0.5)
            shade = colour(trained.index(name)) if name in trained else GREY
            axes.plot(x, own[column], "o-" if name in trained else "s--", color=shade, label=short(name, 26), ms=4)
            axes.vlines(x, own["low"], own["high"], color=shade, alpha=0.5)
    if column == "difference":
        axes.axhline(0, **GUIDE)
    axes.set_xticks(range(len(plan.labelled)), [*map(str, plan.labelled)])
    axes.set(xlabel="labelled subjects", ylabel=label, xlim=(-0.4, len(plan.labelled) - 0.6))
    axes.legend()


def _summary(scores: list[dict[str, Any]], comparisons: list[dict[str, Any]], metric: str) -> pd.DataFrame:
    compared, rows = {(found["arm"], found["labelled"]): found for found in comparisons}, []
    for score in scores:
        row = {"labelled": score["labelled"], "arm": score["arm"]}
        row[METRICS[metric]] = wording.with_range(score["value"], score, metric)
        if found := compared.get((score["arm"], score["labelled"])):
            row["minus scratch"] = wording.with_range(found["difference"], found, metric, "+")
            row["verdict"] = found["verdict"]
        rows.append(row)
    return pd.DataFrame(rows).fillna("")


def report_study(plan: Plan, study: Path) -> dict[str, Any]:
    runs, cases = _tables(plan, study)
    metric, of_runs = run_scores(cases)
    cells = [{"arm": name, "labelled": count} for count in plan.labelled for name in plan.arms]
    scores = [cell | mean_of_runs(of_runs[cell["arm"], cell["labelled"]]) for cell in cells]
    comparisons = [
        {"arm": name, "labelled": count, **comparison(metric, of_runs[name, count], of_runs[arm.baseline, count])}
        | {"against": arm.baseline}
        for count in plan.labelled
        for name, arm in plan.arms.items()
        if arm.baseline
    ]
    verdicts = [
        wording.verdict(name, [found for found in comparisons if found["arm"] == name], metric)
        for name, arm in plan.arms.items()
        if arm.baseline
    ]
    notes, methods = plan.notes.copy(), wording.methods(plan, runs, cases, metric)
    if undefined := runs[metric].isna().sum():
        notes.append(f"Runs whose fold has one class, and so no AUC, are left out: {undefined}. Use fewer folds.")
    direction = f"{'lower' if metric in LOWER_IS_BETTER else 'higher'} is better"
    charts = {
        "scores": partial(_curves, plan, scores, "value", f"{METRICS[metric]} ({direction})"),
        "differences": partial(_curves, plan, comparisons, "difference", f"{METRICS[metric]} minus scratch"),
    }
    tables = {"cases": cases, "runs": runs, "scores": pd.DataFrame(scores), "comparisons": pd.DataFrame(comparisons)}
    said, summary = {"verdicts": verdicts, "methods": methods, "notes": notes}, _summary(scores, comparisons, metric)
    results = {"format_version": FORMAT_VERSION, "metric": metric, "scores": scores, "comparisons": comparisons} | said
    with writing_aside(Guard("study", study)) as out:
        for name, table in tables.items():
            write_table(table, out / f"{name}.tsv")
        drawn, template = (
            save_charts(out / "figures", charts, (4.6, 3.2)),
            Path(__file__).with_name("report.html.jinja"),
        )
        write_page(out / "report.html", template, charts=drawn, table=summary, **said)
        write_json(out / "results.json", results)
    show_table(summary)
    log.info("%s\nSee %s", "\n".join([*notes, *verdicts]), study / "report.html")
    return results

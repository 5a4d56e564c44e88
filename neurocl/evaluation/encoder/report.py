"""`report.html`: the verdict on an encoder and its grounds, on one self-contained page."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from neurocl.data.store import Store
from neurocl.evaluation.encoder import plots, summary
from neurocl.evaluation.encoder.probes import Predictions, principal_components, standardise
from neurocl.evaluation.encoder.targets import Target
from neurocl.evaluation.head.plots import against_truth
from neurocl.evaluation.metrics import wording
from neurocl.evaluation.subjects import Sample
from neurocl.reporting.charts import Chart, as_svg, data_address
from neurocl.reporting.pages import write_page
from neurocl.reporting.slices import thumbnail

QUERIES, NEIGHBOURS = 5, 3


@dataclass(frozen=True)
class Exhibits:
    """What the pictures show. `features [N, D]` and `similarity [N, N]` are the encoder's, of the sample's scans."""

    store: Store
    sample: Sample
    features: np.ndarray
    similarity: np.ndarray
    targets: list[Target]
    predictions: dict[str, Predictions]
    history: list[dict[str, Any]]


def _neighbours(exhibits: Exhibits) -> list[list[dict[str, Any]]]:
    """Rows of a scan and those nearest to it. The scans are drawn at random, so that none is picked for its looks."""
    store, rows, subjects = exhibits.store, exhibits.sample.rows, exhibits.sample.subjects
    labels = ["subject", "session", *(target.name for target in exhibits.targets[:3])]

    def card(scan: int, query: int) -> dict[str, Any]:
        return {
            "image": thumbnail(store.voxels(rows[scan])),
            "labels": [value for value in store.scans.iloc[rows[scan]][labels] if value],
            "same": scan != query and subjects[scan] == subjects[query],
        }

    def nearest(query: int) -> list[int]:
        return [scan for scan in np.argsort(-exhibits.similarity[query])[: NEIGHBOURS + 1] if scan != query]

    queries = np.random.default_rng(0).choice(len(rows), QUERIES, replace=False)
    return [[card(scan, query) for scan in [query, *nearest(query)[:NEIGHBOURS]]] for query in queries]


def write_report(path: Path, results: summary.Results, exhibits: Exhibits) -> None:
    components = principal_components(*standardise(exhibits.features, exhibits.features[:1]))[0]
    points, targets = np.pad(components[:, :2], ((0, 0), (0, 1)))[:, :2], exhibits.targets
    lines = summary.headlines(results)
    colourings: list[Target | None] = [*targets] if targets else [None]
    charts: dict[str, list[Chart]] = {
        "comparisons": [partial(plots.comparison, line) for line in lines],
        "curves": plots.training_curves(exhibits.history),
        "embedding": [partial(plots.embedding, points, target) for target in colourings],
        # Of the first repeat, since an average over repeats would be an ensemble.
        "predictions": [
            partial(against_truth, target.name, target.classes, target.y, exhibits.predictions[target.name].linear[0])
            for target in targets
        ],
    }
    pictures = {name: [data_address(as_svg(chart, (3.5, 2.4))) for chart in own] for name, own in charts.items()}
    template, neighbours = Path(__file__).with_name("report.html.jinja"), _neighbours(exhibits)
    write_page(
        path,
        template,
        **results,
        summary=summary,
        wording=wording,
        lines=lines,
        pictures=pictures,
        neighbours=neighbours,
    )

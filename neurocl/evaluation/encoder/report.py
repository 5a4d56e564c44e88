"""`report.html`: the verdict on an encoder and its grounds, on one self-contained page."""

from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from neurocl.data.prepare.report import thumbnail
from neurocl.data.store import Store
from neurocl.evaluation.encoder import plots, summary
from neurocl.evaluation.encoder.probes import Predictions, principal_components, standardise
from neurocl.evaluation.encoder.targets import Target
from neurocl.evaluation.subjects import Sample
from neurocl.storage.atomic import write_bytes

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
            "image": thumbnail(store, rows[scan]),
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
    pictures = {
        "comparisons": plots.draw([partial(plots.comparison, line) for line in lines], 2.0, share_labels=True),
        "curves": plots.draw(plots.training_curves(exhibits.history)),
        "embedding": plots.draw([partial(plots.embedding, points, target) for target in colourings]),
        "predictions": plots.draw(
            [partial(plots.predicted_against_true, target, exhibits.predictions[target.name]) for target in targets]
        ),
    }
    template = files("neurocl.evaluation.encoder").joinpath("report.html.jinja").read_text("utf-8")
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(template)
    html = page.render(**results, summary=summary, lines=lines, pictures=pictures, neighbours=_neighbours(exhibits))
    write_bytes(path, html.encode(errors="backslashreplace"))

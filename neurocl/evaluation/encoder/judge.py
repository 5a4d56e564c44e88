"""`neurocl evaluate` for encoders: every figure beside the controls, as results.json and report.html."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neurocl.data.store import Store
from neurocl.errors import NeuroclError
from neurocl.evaluation.encoder.features import Extractor
from neurocl.evaluation.encoder.probes import FOLDS, Predictions, cross_validate
from neurocl.evaluation.encoder.report import Exhibits, write_report
from neurocl.evaluation.encoder.summary import penalty_notes, verdict
from neurocl.evaluation.encoder.targets import Target, read_target
from neurocl.evaluation.metrics import retrieval
from neurocl.evaluation.metrics.scores import (
    ENCODER,
    LOWER_IS_BETTER,
    compare,
    fitted_out_of_fold,
    probe_scores,
    subject_weights,
)
from neurocl.evaluation.subjects import MIN_SUBJECTS, Sample, choose_sample
from neurocl.models.saved.loading import SavedModel
from neurocl.storage.atomic import write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MAX_DEFAULT_TARGETS = 6
MAX_VIEW_SUBJECTS = 500
# With more scans than this the split into folds matters little, and repeats cost much.
MAX_REPEATED_SCANS = 500

Features = Mapping[str, np.ndarray]
Scores = Mapping[str, Mapping[str, np.ndarray]]


def _compare_each(scores: Scores, against: str | None = None, lower: Sequence[str] = LOWER_IS_BETTER) -> dict[str, Any]:
    """From scores by features and metric to comparisons by metric."""
    found = {
        metric: compare({name: own[metric] for name, own in scores.items()}, metric in lower, against)
        for metric in scores[ENCODER]
    }
    # A widened interval may pass the end of its metric's scale.
    for metric in found.keys() & {"auc", "balanced_accuracy", "r2"}:
        for figure in found[metric]["features"].values():
            figure["high"] = min(figure["high"], 1.0)
    return found


def judge_probe(features: Features, target: Target, subjects: np.ndarray) -> tuple[dict[str, Any], Predictions]:
    """The figures of one label, and the encoder's predictions."""
    subjects, repeats = subjects[target.usable], 5 if len(target.y) <= MAX_REPEATED_SCANS else 1
    found = {
        name: cross_validate(values[target.usable], target.y, subjects, len(target.classes), repeats)
        for name, values in features.items()
    }
    weights = subject_weights(subjects)

    def scores_of(predictions: np.ndarray) -> dict[str, np.ndarray]:
        return {name: fitted_out_of_fold(own) for name, own in probe_scores(target.y, predictions, weights).items()}

    chance = scores_of(found[ENCODER].constant)
    result: dict[str, Any] = {"classes": target.classes, "subjects": len(set(subjects)), "scans": len(subjects)}
    result |= {"folds": FOLDS, "repeats": repeats}
    for probe in ("linear", "knn"):
        scores = {name: scores_of(getattr(own, probe)) for name, own in found.items()} | {"chance": chance}
        # Nothing shows less of the site than chance does. The question is what training changed.
        result[probe] = (
            _compare_each(scores, "untrained", [*chance]) if target.name == "site" else _compare_each(scores)
        )
    return result | {"penalty_at_edge": {name: own.at_edge for name, own in found.items()}}, found[ENCODER]


def judge_retrieval(similarities: Features, subjects: np.ndarray, gallery: np.ndarray) -> dict[str, Any] | None:
    """Row i of `gallery [N, N]` has the candidates for scan i. None if too few subjects can be looked for."""
    same = subjects[:, None] == subjects
    asks = (same & gallery).any(1) & (~same & gallery).any(1)
    if len(set(subjects[asks])) < MIN_SUBJECTS:
        return None
    same, gallery, weights = same[asks], gallery[asks], subject_weights(subjects[asks])
    found = {name: retrieval.retrieve(values[asks], same, gallery) for name, values in similarities.items()}
    found["chance"] = retrieval.retrieve_by_chance(same, gallery)
    scores = {name: {metric: weights @ values for metric, values in own.items()} for name, own in found.items()}
    return {"queries": len(same), "gallery": round(gallery.sum(1).mean()), "metrics": _compare_each(scores)}


def _judge_space(features: Features, store: Store, sample: Sample, extract: Extractor) -> tuple[dict, dict, np.ndarray]:
    """Retrieval, the geometry of the features, and the encoder's cosines between the sample's scans."""
    similarities, geometry = {}, {}
    for name, values in features.items():
        products = retrieval.inner_products(values)
        similarities[name] = retrieval.cosines(products)
        geometry[name] = {"size": values.shape[1], "rankme": retrieval.rankme(products)}
    between_scans, rows, subjects = similarities[ENCODER], sample.rows, sample.subjects
    others = ~np.eye(len(rows), dtype=bool)
    gallery, pairs = others, "scans" if (np.bincount(subjects) > 1).sum() >= MIN_SUBJECTS else "views"
    if pairs == "views":
        firsts = np.random.default_rng(0).permutation(np.unique(subjects, return_index=True)[1])[:MAX_VIEW_SUBJECTS]
        rows, subjects, view = rows[firsts].repeat(2), subjects[firsts].repeat(2), np.arange(2 * len(firsts)) % 2
        views = extract(store, rows, as_views=True)
        similarities = {name: retrieval.cosines(retrieval.inner_products(values)) for name, values in views.items()}
        gallery, others = view[:, None] != view, ~np.eye(len(rows), dtype=bool)
    for name, values in similarities.items():
        geometry[name] |= retrieval.alignment_and_uniformity(values, (subjects[:, None] == subjects) & others)
    sites = pd.factorize(store.scans["site"].replace("", None).to_numpy()[rows])[0]
    at_site = gallery & (sites[:, None] == sites) & (sites >= 0)
    found = {"pairs": pairs, "all": judge_retrieval(similarities, subjects, gallery)}
    found["within_site"] = judge_retrieval(similarities, subjects, at_site) if sites.max() > 0 else None
    return found, geometry, between_scans


def _read_targets(store: Store, sample: Sample, named: Sequence[str]) -> tuple[list[Target], list[str]]:
    """A column that the user named must be usable. Of the others, the unusable ones are noted."""
    targets: dict[str, Target] = {}
    notes, columns = [], list(named or store.label_columns)
    for place, column in enumerate(columns):
        if not named and len(targets) == MAX_DEFAULT_TARGETS:
            notes.append(f"Further label columns are not probed: {len(columns) - place}. Choose with --target.")
            break
        try:
            target = read_target(store, column, sample.rows, sample.subjects)
            targets[target.name] = target
        except NeuroclError as error:
            if named:
                raise NeuroclError(f"--target {column}: {error}") from None
            notes += [f"Not probed: {error}"] * (len(notes) < MAX_DEFAULT_TARGETS)
    if store.label("site").nunique() > 1:
        try:
            targets["site"] = read_target(store, "site", sample.rows, sample.subjects)
        except NeuroclError as error:
            notes.append(f"Not probed: {error}")
    return list(targets.values()), notes + [note for target in targets.values() for note in target.notes]


def judge_encoder(
    saved: SavedModel,
    store: Store,
    out: Path,
    columns: Sequence[str] = (),
    include_seen: bool = False,
    page: str = "report.html",
) -> dict[str, Any]:
    """Write both files into `out`, and return what results.json holds. docs/evaluation.md describes it."""
    if store.preprocessing.shape is None:
        raise NeuroclError(f"The scans in {store.path} differ in extent. Prepare them again with --shape.")
    preferred = columns or store.label_columns[:MAX_DEFAULT_TARGETS]
    sample = choose_sample(store, saved.card.seen, include_seen, preferred)
    targets, target_notes = _read_targets(store, sample, columns)
    extract = Extractor(saved)
    out.mkdir(parents=True, exist_ok=True)
    log.info("Judging %s on %d scans of %d subjects.", saved.path, len(sample.rows), sample.counts["subjects"])
    features, probes, predictions = extract(store, sample.rows), {}, {}
    for target in targets:
        log.info("Probing %s.", target.name)
        probes[target.name], predictions[target.name] = judge_probe(features, target, sample.subjects)
    found, geometry, similarity = _judge_space(features, store, sample, extract)
    figures = {"probes": probes, "retrieval": found, "geometry": geometry}
    results = {
        "format_version": FORMAT_VERSION,
        "model": saved.identity(),
        "sample": sample.counts,
        "verdict": verdict(figures),
        "notes": sample.notes + target_notes + penalty_notes(probes),
        **figures,
    }
    write_json(out / "results.json", results)
    exhibits = Exhibits(store, sample, features[ENCODER], similarity, targets, predictions, saved.history(5000))
    write_report(out / page, results, exhibits)
    return results

"""`neurocl evaluate` for models of classes or values: the head's report, and probes of the encoder beside it."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from neurocl.data.store import Store
from neurocl.errors import NeuroclError
from neurocl.evaluation.encoder.judge import FORMAT_VERSION, judge_encoder
from neurocl.evaluation.encoder.summary import print_results
from neurocl.evaluation.exposure import held_out
from neurocl.evaluation.head.report import report_head
from neurocl.models.saved.loading import SavedModel
from neurocl.storage.atomic import write_json
from neurocl.tasks.supervised.prediction import LabelModel

log = logging.getLogger(__name__)


def report_labels(
    model: LabelModel, saved: SavedModel, store: Store, out: Path, targets: Sequence[str], include_seen: bool
) -> None:
    target, truth = model.labels.target, model.truth(store)
    labelled = np.isfinite(model.labels.encode(truth))
    if not labelled.any():
        log.warning(
            "No scan in %s has a value of %s that the model knows, so its head is not scored.", store.path, target
        )
        print_results(judge_encoder(saved, store, out, targets, include_seen))
        return
    ways, notes = held_out(store, saved.card, labelled, include_seen)
    if new := truth[~labelled].count():
        notes.append(f"Of the scans left out, those with a class that is new to the model: {new}.")
    results: dict[str, Any] = {"format_version": FORMAT_VERSION, "model": saved.identity()}
    try:
        saved.encoder_card()
        results = judge_encoder(saved, store, out, targets, include_seen, page="encoder.html")
    except NeuroclError as error:
        if targets:
            raise
        notes.append(f"The encoder is not probed. {error}")
    if targets:
        print_results(results)
    rows = ways.index.to_numpy()
    cases = store.scans.loc[rows, ["path", "subject", "session", "split"]].assign(seen=ways)
    head = report_head(
        out, saved.path, target, cases.join(model.cases(store, rows)), store.scans, notes, "probes" in results
    )
    write_json(out / "results.json", results | {"head": head})

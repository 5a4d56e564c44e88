"""Building or updating a store: list the scans, join the labels, plan the work, decode, audit, split, publish."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
from rich.filesize import decimal

from neurocl.data.layouts.discovery import list_scans
from neurocl.data.options import Options, checked
from neurocl.data.prepare import audit
from neurocl.data.prepare.decoding import Decoded, decode
from neurocl.data.prepare.imitation import read_preprocessing
from neurocl.data.prepare.keeping import refuse_great_loss
from neurocl.data.prepare.labelling import add_labels
from neurocl.data.prepare.partition import requested_splits, settle_splits
from neurocl.data.prepare.planning import Plan, estimated_bytes, plan_work
from neurocl.data.prepare.publishing import publish
from neurocl.data.prepare.report import write_report
from neurocl.data.store import Store, is_store
from neurocl.data.store.index import INDEX, Index, NewerFormat, read_index
from neurocl.data.tables.codes import warn_of_stray_values
from neurocl.data.tables.columns import label_columns
from neurocl.errors import NeuroclError, some
from neurocl.storage.atomic import remove_partial_files
from neurocl.storage.claim import claim
from neurocl.storage.ownership import Guard

log = logging.getLogger(__name__)

_STORE_FILES = (INDEX, "scans.tsv", "excluded.tsv", "report.html")

Sources = Sequence[Path | str] | Path | str


def prepare(sources: Sources, out: Path | str, **options: Any) -> Store:
    """Make the store at `out` hold the sources' usable scans, decoding only what it lacks.

    The keywords are the fields of `Options`: `spacing`, `shape`, `like`, `labels`, `masks`, `strict` and so on.
    """
    out, chosen = Path(out).expanduser(), _read_options(options)
    inputs = [*map(Path, [sources] if isinstance(sources, Path | str) else sources), *chosen.labels, chosen.aliases]
    # A store's own table is a manifest, from which it may be updated.
    Guard("prepare", out, inputs=() if is_store(out) else inputs).check(_STORE_FILES)
    plan = _plan(sources, chosen)
    out.mkdir(parents=True, exist_ok=True)
    with claim(out):
        remove_partial_files(out)
        earlier = _earlier_index(out, plan)
        decoded = _in_stored_order(decode(plan, out, earlier, chosen.workers, chosen.verify), earlier)
        if (out / INDEX).exists() and not chosen.overwrite:
            stored = dict(zip(earlier.digest, earlier.scans["path"], strict=True)) if earlier else None
            refuse_great_loss(stored or dict.fromkeys(decoded.shards.digests(), ""), decoded, out)
        audit.check(decoded, earlier, chosen.strict, out / "excluded.tsv")
        splits = settle_splits(decoded, chosen, earlier)
        store = publish(out, decoded, decoded.cohort.scans["subject"].map(splits["subjects"]), splits)
        write_report(store, decoded.cohort.excluded)
    log.info("%s", audit.summary(store, len(decoded.cohort.excluded)))
    return store


def dry_run(sources: Sources, **options: Any) -> pd.DataFrame:
    """The scans that `prepare` would read, with their subjects and labels. Decodes and writes nothing."""
    plan = _plan(sources, _read_options(options))
    log.info("Labels: %s", some(label_columns(plan.cohort.scans.columns), 20) or "none")
    log.info("The store would take about %s.", decimal(estimated_bytes(plan.files(), plan.settings)))
    audit.warn_of_exclusions(plan.cohort.excluded)
    return plan.cohort.scans


def _read_options(options: dict[str, Any]) -> Options:
    return checked(Options, {name: value for name, value in options.items() if value is not None})


def _plan(sources: Sources, options: Options) -> Plan:
    like = read_preprocessing(options.like.expanduser()) if options.like else None
    if like and like.brain_mask and not (like.stripped or options.strip):
        options = options.model_copy(update={"brain_mask": True})
    listed = list_scans([sources] if isinstance(sources, Path | str) else sources, options)
    labelled = add_labels(listed, options)
    plan = plan_work(labelled, options, like)
    # A mistake in the split options should not wait for hours of decoding.
    requested_splits(plan.cohort.scans, options)
    warn_of_stray_values(plan.cohort.scans)
    log.info("Preprocessing: %s", audit.describe(plan.settings))
    return plan


def _in_stored_order(decoded: Decoded, earlier: Index | None) -> Decoded:
    """The same scans keep their rows, however they are listed now, since a run's batches follow from the rows."""
    scans = decoded.cohort.scans
    now = list(zip(decoded.digests, scans["subject"], scans["session"], strict=True))
    before = (
        list(zip(earlier.digest, earlier.scans["subject"], earlier.scans["session"], strict=True)) if earlier else []
    )
    if now == before or sorted(now) != sorted(before):
        return decoded
    place = {key: row for row, key in enumerate(before)}
    rows = sorted(range(len(now)), key=lambda row: place[now[row]])
    lists: dict[str, Any] = {
        name: [getattr(decoded, name)[row] for row in rows] for name in ("places", "stamps", "digests")
    }
    return replace(decoded, cohort=replace(decoded.cohort, scans=scans.iloc[rows].reset_index(drop=True)), **lists)


def _earlier_index(out: Path, plan: Plan) -> Index | None:
    try:
        earlier = read_index(out) if (out / INDEX).exists() else None
    except NewerFormat:
        raise
    except NeuroclError:
        log.warning("%s is damaged and will be written anew; splits are drawn again.", out / INDEX)
        return None
    if earlier and (changes := plan.settings.differences(earlier.preprocessing)):
        log.warning("Every scan in %s is rebuilt, as this run differs from the last: %s.", out, "; ".join(changes))
    return earlier

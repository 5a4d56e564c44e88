"""Building or updating a store."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import ValidationError
from rich.filesize import decimal

from neurocl.data.cohort import Cohort
from neurocl.data.layouts.discovery import attach_masks, discover
from neurocl.data.options import Options
from neurocl.data.prepare import audit, decoding
from neurocl.data.prepare.partition import requested_splits, settle_splits
from neurocl.data.prepare.publishing import publish
from neurocl.data.prepare.report import write_report
from neurocl.data.preprocessing import Preprocessing, default_normalisation, standard_shape
from neurocl.data.store.reader import INDEX, SHARDS, NewerFormat, Store, read_index
from neurocl.data.store.shards import Shards
from neurocl.data.tables.columns import label_columns
from neurocl.data.tables.files import write_table
from neurocl.errors import NeuroclError, nearest_choice, some
from neurocl.storage.claim import claim

log = logging.getLogger(__name__)


def _preprocessing(cohort: Cohort, options: Options) -> Preprocessing:
    masked = attach_masks(cohort, options.masks, options.brain_mask)
    segmented = "segmentation" in cohort.scans and bool(cohort.scans["segmentation"].any())
    methods = {channel: default_normalisation(channel, segmented) for channel in cohort.channels}
    for choice in options.normalise:
        channel, _, method = choice.lower().rpartition("=")
        if channel and channel not in methods:
            raise NeuroclError(f"--normalise {choice}: no channel {channel}. {nearest_choice(channel, methods)}")
        methods |= dict.fromkeys([channel] if channel else methods, method)
    if not 0 < options.spacing < math.inf:
        raise NeuroclError(f"--spacing is a voxel size in millimetres above 0, not {options.spacing}.")
    default_shape = None if segmented or options.crop_to else standard_shape(options.spacing)
    fields = {
        "spacing": options.spacing,
        "shape": options.shape or default_shape,
        "channels": cohort.channels,
        "normalisation": tuple(methods.values()),
        "brain_mask": masked,
        "crop_to": options.crop_to and options.crop_to.lower(),
    }
    try:
        return Preprocessing.model_validate(fields)
    except ValidationError as error:
        first = error.errors()[0]
        where = f"--{first['loc'][0]}: " if first["loc"] else ""
        raise NeuroclError(where + first["msg"].removeprefix("Value error, ")) from None


def _plan(sources: Sequence[Path | str], options: Options) -> tuple[Cohort, Preprocessing]:
    cohort = discover([sources] if isinstance(sources, Path | str) else sources, options)
    settings = _preprocessing(cohort, options)
    requested_splits(cohort.scans, options)
    audit.warn_of_stray_text(cohort.scans)
    log.info("Preprocessing: %s", audit.describe(settings))
    return cohort, settings


def dry_run(sources: Sequence[Path | str], **options: Any) -> pd.DataFrame:
    """The scans that `prepare` would read, with their subjects and labels. Decodes and writes nothing."""
    cohort, settings = _plan(sources, Options(**options))
    size = decoding.estimated_bytes(decoding.scan_files(cohort, settings), settings)
    log.info("Labels: %s", some(label_columns(cohort.scans.columns), 20) or "none")
    log.info("The store would take about %s.", decimal(size))
    audit.warn_of_exclusions(cohort.excluded)
    return cohort.scans


def _earlier_index(out: Path) -> dict[str, Any]:
    if not (out / INDEX).exists():
        return {}
    try:
        return read_index(out)
    except NewerFormat:
        raise
    except NeuroclError:
        log.warning("%s is damaged and will be written anew; splits are drawn again.", out / INDEX)
        return {}


def _check_destination(out: Path) -> None:
    if out.exists() and not out.is_dir():
        raise NeuroclError(f"--out {out} is a file. Name a folder for the store.")
    taken = [name for name in (INDEX, "scans.tsv", "excluded.tsv", "report.html") if (out / name).exists()]
    indexed = INDEX in taken and (out / INDEX).read_bytes().startswith(b'{"format_version"')
    if taken and not indexed and not (out / SHARDS).is_dir():
        raise NeuroclError(f"{out} is not a store, and its {taken[0]} would be overwritten. Choose another --out.")


def prepare(sources: Sequence[Path | str], out: Path | str, **options: Any) -> Store:
    """Make the store at `out` hold the sources' usable scans, decoding only what it lacks.

    The keywords are the fields of `Options`: `spacing`, `shape`, `labels`, `masks`, `strict` and so on.
    """
    out, chosen = Path(out), Options(**options)
    _check_destination(out)
    cohort, settings = _plan(sources, chosen)
    out.mkdir(parents=True, exist_ok=True)
    with claim(out):
        _build(out, cohort, settings, chosen)
        store = Store(out)
        write_report(store, cohort.excluded)
    log.info("%s", audit.summary(store, len(cohort.excluded)))
    return store


def _build(out: Path, cohort: Cohort, settings: Preprocessing, options: Options) -> None:
    earlier = _earlier_index(out)
    if earlier and (changes := settings.differences(Preprocessing.model_validate(earlier["preprocessing"]))):
        log.warning("Every scan in %s is rebuilt, as this run differs from the last: %s.", out, "; ".join(changes))
    shards = Shards(out / SHARDS, earlier.get("shards", {}))
    places, stamps = decoding.fill(shards, cohort, settings, earlier, options.workers)
    write_table(pd.DataFrame(cohort.excluded, columns=["path", "reason"]), out / "excluded.tsv")
    if not places or (options.strict and cohort.excluded):
        cause = f"--strict: {len(cohort.excluded)} scans are unusable" if places else "No scan is usable"
        raise NeuroclError(f"{cause}. {out / 'excluded.tsv'} lists them.{audit.listed(cohort.excluded)}")
    audit.warn_of_exclusions(cohort.excluded)
    audit.warn_of_doubts(cohort.scans["path"], map(shards.record, places))

    digests = [shards.record(place)["digest"] for place in places]
    splits = settle_splits(cohort.scans, digests, options, earlier)
    audit.report_identical(cohort.scans, digests, options.strict)
    if gone := set(earlier.get("digest", ())) - set(digests):
        log.warning("%d scans of the earlier store were replaced or are not among the sources now.", len(gone))
    if dropped := [name for name in label_columns(earlier.get("scans", ())) if name not in cohort.scans]:
        log.warning("The earlier labels %s are dropped. Give --labels again to keep them.", some(dropped))
    publish(out, cohort, settings, shards, places, {"stamp": stamps, "digest": digests, "splits": splits})

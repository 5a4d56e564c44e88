"""What `prepare` tells the user about a cohort."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from neurocl.data.prepare.decoding import Decoded
from neurocl.data.preprocessing import Preprocessing
from neurocl.data.store import Store
from neurocl.data.store.index import Index
from neurocl.data.tables.cells import NUMBER
from neurocl.data.tables.columns import SPLITS, label_columns
from neurocl.data.tables.files import write_table
from neurocl.errors import NeuroclError, counted, some

log = logging.getLogger(__name__)

# The tip of the nose is less than this share of a head.
CUT_OFF_SHARE = 0.02


def describe(settings: Preprocessing) -> str:
    extent = "x".join(map(str, settings.shape)) if settings.shape else "each scan's own extent"
    parts = [f"RAS at {settings.spacing:g} mm, {extent}"]
    parts += [f"cropped to the foreground of {settings.crop_to}"] * bool(settings.crop_to)
    parts += ["brain-masked"] * settings.brain_mask
    methods = ", ".join(map("=".join, zip(settings.channels, settings.normalisation, strict=True)))
    return f"{', '.join(parts)}; normalisation {methods}"


def listed(excluded: Sequence[tuple[str, str]]) -> str:
    return "\n  " + some((f"{path}: {reason}" for path, reason in excluded), 10, "\n  ")


def warn_of_exclusions(excluded: Sequence[tuple[str, str]]) -> None:
    if excluded:
        log.warning("%d scans are left out:%s", len(excluded), listed(excluded))


def warn_of_stray_text(scans: pd.DataFrame) -> None:
    """One word among numbers makes a label categorical, and one slip of spelling makes a new class."""
    for column in ["site", *label_columns(scans.columns)]:
        values = set(scans[column]) - {""}
        spellings = defaultdict(list)
        for value in sorted(values):
            spellings[unicodedata.normalize("NFKC", value).casefold().rstrip(".")].append(value)
        if alike := [" and ".join(group) for group in spellings.values() if len(group) > 1]:
            log.warning("The label %s has classes that differ only in spelling: %s.", column, some(alike, 3, "; "))
        if 0 < len(words := sorted(value for value in values if not NUMBER.fullmatch(value))) < len(values) / 2:
            log.warning("The label %s counts as text, as not all its values are numbers: %s.", column, some(words))


def doubts_of(record: dict[str, Any]) -> list[str]:
    cut = record["cut_off"] > CUT_OFF_SHARE
    return record["doubts"] + [f"head cut off by the field of view: {record['cut_off']:.0%}"] * cut


def warn_of_doubts(decoded: Decoded) -> None:
    """One warning for each kind of doubt, naming the first scans."""
    kinds = defaultdict(list)
    for path, place in zip(decoded.cohort.scans["path"], decoded.places, strict=True):
        for doubt in doubts_of(decoded.shards.record(place)):
            kind, _, amount = doubt.rpartition(": ") if doubt[-1] in "%0123456789" else (doubt, "", "")
            kinds[kind].append(f"{path} ({amount})" if amount else path)
    for kind, scans in kinds.items():
        log.warning("%s, in %d scans:\n  %s", kind, len(scans), some(scans, 5, "\n  "))


def identical_scans(digests: Sequence[str]) -> list[list[int]]:
    """The groups of rows that have the same voxels."""
    digest = pd.Series(digests)
    repeated = digest[digest.duplicated(keep=False)]
    return [list(rows) for rows in repeated.groupby(repeated, sort=False).groups.values()]


def _report_identical(scans: pd.DataFrame, digests: list[str], strict: bool) -> None:
    leaks, repeats = list[str](), list[str]()
    for rows in identical_scans(digests):
        twins = scans.iloc[rows]
        line = some((f"{scan.subject} ({scan.path})" for scan in twins.itertuples()), 3, " = ")
        (leaks if twins["subject"].nunique() > 1 else repeats).append(line)
    if repeats:
        log.warning("%d scans are stored more than once for one subject:\n  %s", len(repeats), some(repeats, 5, "\n  "))
    if leaks:
        message = "Leakage: identical voxels under different subject IDs. Remove the copies, or use --aliases.\n  "
        if strict:
            raise NeuroclError(message + some(leaks, 10, "\n  "))
        log.warning("%s", message + some(leaks, 10, "\n  "))


def check(decoded: Decoded, earlier: Index | None, strict: bool, excluded_file: Path) -> None:
    """Warn of what is doubtful, and raise an error for what must not be published."""
    scans, excluded = decoded.cohort.scans, decoded.cohort.excluded
    write_table(pd.DataFrame(list(excluded), columns=["path", "reason"]), excluded_file)
    if scans.empty or (strict and excluded):
        cause = "No scan is usable" if scans.empty else f"--strict: {len(excluded)} scans are unusable"
        raise NeuroclError(f"{cause}. {excluded_file} lists them.{listed(excluded)}")
    warn_of_exclusions(excluded)
    warn_of_doubts(decoded)
    _report_identical(scans, decoded.digests, strict)
    if earlier and (gone := set(earlier.digest) - set(decoded.digests)):
        log.warning("%d scans of the earlier store were replaced or are not among the sources now.", len(gone))
    if earlier and (dropped := [name for name in label_columns(earlier.scans) if name not in scans]):
        log.warning("The earlier labels %s are dropped. Give --labels again to keep them.", some(dropped))


def summary(store: Store, excluded: int) -> str:
    subjects = store.scans.groupby("split")["subject"].nunique()
    splits = ", ".join(f"{subjects.get(split, 0)} {split}" for split in SPLITS)
    counts = f"{counted(len(store), 'scan')} of {counted(subjects.sum(), 'subject')} ({splits}); {excluded} excluded"
    return f"Stored {counts}. See {store.path / 'report.html'}"

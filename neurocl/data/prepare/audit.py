"""What `prepare` tells the user about a cohort."""

import logging
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import pandas as pd

from neurocl.data.prepare.partition import identical_scans
from neurocl.data.preprocessing import Preprocessing
from neurocl.data.store import Store
from neurocl.data.tables.cells import NUMBER
from neurocl.data.tables.columns import SPLITS, label_columns
from neurocl.errors import NeuroclError, some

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


def listed(excluded: list[tuple[str, str]]) -> str:
    return "\n  " + some((f"{path}: {reason}" for path, reason in excluded), 10, "\n  ")


def warn_of_exclusions(excluded: list[tuple[str, str]]) -> None:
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


def warn_of_doubts(paths: Iterable[str], records: Iterable[dict[str, Any]]) -> None:
    """One warning for each kind of doubt, naming the first scans."""
    kinds = defaultdict(list)
    for path, record in zip(paths, records, strict=True):
        for doubt in doubts_of(record):
            kind, _, amount = doubt.rpartition(": ") if doubt[-1] in "%0123456789" else (doubt, "", "")
            kinds[kind].append(f"{path} ({amount})" if amount else path)
    for kind, scans in kinds.items():
        log.warning("%s, in %d scans:\n  %s", kind, len(scans), some(scans, 5, "\n  "))


def report_identical(scans: pd.DataFrame, digests: list[str], strict: bool) -> None:
    leaks, repeats = list[str](), list[str]()
    for rows in identical_scans(digests):
        twins = scans.iloc[rows]
        line = some((f"{scan.subject} ({scan.split}, {scan.path})" for scan in twins.itertuples()), 3, " = ")
        (leaks if twins["subject"].nunique() > 1 else repeats).append(line)
    if repeats:
        log.warning("%d scans are stored more than once for one subject:\n  %s", len(repeats), some(repeats, 5, "\n  "))
    if leaks:
        message = "Leakage: identical voxels under different subject IDs. Remove the copies, or use --aliases.\n  "
        if strict:
            raise NeuroclError(message + some(leaks, 10, "\n  "))
        log.warning("%s", message + some(leaks, 10, "\n  "))


def summary(store: Store, excluded: int) -> str:
    subjects = store.scans.groupby("split")["subject"].nunique()
    splits = ", ".join(f"{subjects.get(split, 0)} {split}" for split in SPLITS)
    counts = f"{len(store)} scans of {subjects.sum()} subjects ({splits}); {excluded} excluded"
    return f"Stored {counts}. See {store.path / 'report.html'}"

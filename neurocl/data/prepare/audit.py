"""What `prepare` tells the user about a cohort."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from neurocl.data.prepare.decoding import Decoded
from neurocl.data.prepare.plausibility import unlikeness, usual_range
from neurocl.data.preprocessing import Preprocessing
from neurocl.data.store import Store
from neurocl.data.store.index import Index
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
    parts += ["rigidly aligned to the MNI template"] * settings.registered
    parts += ["skull-stripped by deepbet" if settings.stripped else "brain-masked"] * settings.brain_mask
    parts += ["bias-corrected by N4"] * settings.bias_corrected
    parts += ["missing channels as 0"] * settings.allow_missing
    methods = ", ".join(map("=".join, zip(settings.channels, settings.normalisation, strict=True)))
    return f"{', '.join(parts)}; normalisation {methods}"


def listed(excluded: Sequence[tuple[str, str]]) -> str:
    return "\n  " + some((f"{path}: {reason}" for path, reason in excluded), 10, "\n  ")


def warn_of_exclusions(excluded: Sequence[tuple[str, str]]) -> None:
    if excluded:
        log.warning("%d scans are left out:%s", len(excluded), listed(excluded))


def doubts_of(record: dict[str, Any]) -> list[str]:
    cut = record["cut_off"] > CUT_OFF_SHARE
    return record["doubts"] + [f"head cut off by the field of view: {record['cut_off']:.0%}"] * cut


def unlike_the_rest(profiles: Sequence[list[float] | None], scans: pd.DataFrame, same_extent: bool) -> dict[int, str]:
    """By row, how a scan differs from most. Contrasts that were stored as scans of their own are compared apart."""
    groups, found = defaultdict(dict), {}  # type: ignore[var-annotated]
    for row, (profile, contrast) in enumerate(zip(profiles, scans.get("contrast", [""] * len(scans)), strict=True)):
        if profile:
            groups[contrast][row] = profile
    for group in groups.values():
        bounds = usual_range([*group.values()]).tolist()
        found |= {row: how for row, profile in group.items() if (how := unlikeness(profile, bounds, same_extent))}
    return {row: f"another kind of image than most, it seems, as {how}" for row, how in found.items()}


def warn_of_doubts(decoded: Decoded, among_themselves: bool = True) -> None:
    """One warning for each kind of doubt, naming the first scans."""
    kinds, scans, profiles = defaultdict(list), decoded.cohort.scans, []
    for path, record in zip(scans["path"], map(decoded.shards.record, decoded.places), strict=True):
        profiles.append(record.get("profile"))
        for doubt in doubts_of(record):
            kind, _, amount = doubt.rpartition(": ") if doubt[-1] in "%0123456789" else (doubt, "", "")
            kinds[kind].append(f"{path} ({amount})" if amount else path)
    for row, kind in unlike_the_rest(profiles, scans, bool(decoded.settings.shape)).items() if among_themselves else ():
        kinds[kind].append(scans["path"].iloc[row])
    for kind, paths in kinds.items():
        log.warning("%s, in %d scans:\n  %s", kind, len(paths), some(paths, 5, "\n  "))


def warn_if_unlike(store: Store, bounds: Sequence[Sequence[float]]) -> None:
    """`bounds` are those of the scans that a model was trained on."""
    profiles = zip(store.scans["path"], (store.record(row).get("profile") for row in range(len(store))), strict=True)
    same_extent = bool(store.preprocessing.shape)
    if odd := [f"{path}: {how}" for path, own in profiles if own and (how := unlikeness(own, bounds, same_extent))]:
        message = (
            "%d of %d scans are unlike those that the model was trained on, so its outputs may mean nothing:\n  %s"
        )
        log.warning(message, len(odd), len(store), some(odd, 5, "\n  "))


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

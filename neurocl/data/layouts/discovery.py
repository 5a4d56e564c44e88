"""From the sources that a user names to one table of scans."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Protocol

import pandas as pd

from neurocl.data.cohort import Cohort, scan_table
from neurocl.data.images.dicom.files import is_dicom
from neurocl.data.images.volumes import EXTENSION, stem
from neurocl.data.layouts import bids, decathlon, dicom, folder
from neurocl.data.layouts.contrasts import as_channels
from neurocl.data.layouts.listing import Listing, absolute, list_files
from neurocl.data.layouts.manifest import read_manifest
from neurocl.data.layouts.patterns import fits
from neurocl.data.options import Options
from neurocl.data.store import is_store
from neurocl.data.tables.files import TABLE_SUFFIXES, column_named
from neurocl.errors import NeuroclError, nearest_choice, some

log = logging.getLogger(__name__)


class Layout(Protocol):
    """A module that lists one kind of folder. What no layout recognises is a plain folder.

    `channels` are given for a trained model's input, which needs no sure subjects, as nothing is split or paired.
    """

    def recognises(self, listing: Listing, channels: Sequence[str]) -> bool: ...

    def list_scans(self, listing: Listing, options: Options, channels: Sequence[str]) -> Cohort: ...


LAYOUTS: list[Layout] = [decathlon, bids]
_APPLIES = dict.fromkeys(("suffix", "space", "desc", "select"), "files that are named as in BIDS") | {
    "series": "folders of DICOM files",
    "pattern": "folders with files that it matches",
}
_INSTEAD = ", or select files with --pattern"
_FORMATS = "NIfTI, DICOM, NRRD, MetaImage, Analyze or MGH"


def _listed(source: Path, options: Options, channels: Sequence[str]) -> Cohort:
    source = absolute(source)
    if not os.path.lexists(source):
        siblings = [path.name for path in source.parent.glob("[!.]*")]
        hint = nearest_choice(source.name, siblings) if siblings else ""
        raise NeuroclError(f"{source} does not exist. {hint if hint.startswith('Did') else ''}".strip())
    if not source.is_dir():
        if EXTENSION.search(source.name) or is_dicom(source):
            return folder.list_scans(Listing(source.parent, [source.name], {}), options, channels)
        if source.suffix.lower() in TABLE_SUFFIXES:
            return read_manifest(source, options, need_subjects=not channels)
        raise NeuroclError(f"{source} is neither a scan ({_FORMATS}) nor a manifest (.csv, .tsv, .xlsx).")
    if is_store(source):
        raise NeuroclError(f"{source} is a store already. To prepare its scans anew, give {source / 'scans.tsv'}.")
    listing = list_files(source)
    if listing.dicom_folders and (options.series or not listing.images):
        return dicom.list_scans(listing, options, channels)
    if listing.dicom_folders:
        message = "%s also holds DICOM files, which are passed over (%s). --series takes those instead."
        log.warning(message, source, some(listing.dicom_folders, 2) or "at its top")
    if not listing.images:
        hint = " Name a folder inside its derivatives." if (source / "derivatives").is_dir() else ""
        raise NeuroclError(f"{source} holds no scans ({_FORMATS}).{hint}")
    # With several sources, a pattern is for the folders that it fits.
    patterned = options.pattern and fits(options.pattern, listing.images)
    layout = next((layout for layout in LAYOUTS if not patterned and layout.recognises(listing, channels)), folder)
    return layout.list_scans(listing, options, channels)


def read_source(source: Path, options: Options, channels: Sequence[str] = ()) -> Cohort:
    cohort = _listed(source, options, channels)
    if cohort.from_manifest or not cohort.has("channel"):
        return cohort
    return as_channels(cohort, (*channels, *options.suffix, *(choice.partition("=")[0] for choice in options.series)))


def _refuse_unused(options: Options, cohorts: Iterable[Cohort]) -> None:
    honoured = {name for cohort in cohorts for name in cohort.honoured}
    for name, applies in _APPLIES.items():
        # T1w is what a plain folder is taken to hold.
        if (value := getattr(options, name)) and value != ("T1w",) and name not in honoured:
            raise NeuroclError(
                f"--{name} has no effect here: it is for {applies}. Drop it{_INSTEAD * (name != 'pattern')}."
            )


def _cohort_names(sources: list[Path]) -> list[str]:
    """The shortest endings of the paths that tell them apart."""
    paths = [source.parts[1:] if source.is_dir() else (*source.parts[1:-1], source.stem) for source in sources]
    names = []
    for source, path in zip(sources, paths, strict=True):
        if sources.count(source) > 1:
            raise NeuroclError(f"{source} is given twice.")
        unique = (n for n in range(1, len(path) + 1) if sum(other[-n:] == path[-n:] for other in paths) == 1)
        names.append("-".join(path[-next(unique, 0) :]) + source.suffix * (paths.count(path) > 1))
    return names


def _merged(cohorts: dict[str, Cohort]) -> Cohort:
    first = next(iter(cohorts.values()))
    tables, known, label_names = [], pd.DataFrame(), dict[int, str]()
    for name, cohort in cohorts.items():
        if set(cohort.channels) != set(first.channels) and len(cohort.channels + first.channels) > 2:
            channels = f"{', '.join(cohort.channels)} against {', '.join(first.channels)}"
            raise NeuroclError(f"The cohort {name} has other channels than the first: {channels}.")
        for value, label in cohort.label_names.items():
            if label_names.setdefault(value, label).lower() != label.lower():
                log.warning("Label %d is %s in %s but %s before it.", value, label, name, label_names[value])
        # `Age` here and `age` there are one column.
        scans = cohort.scans.rename(columns=lambda column, known=known: column_named(known, column) or column)
        site = scans["site"].where(scans["site"] != "", name)
        tables.append(scans.assign(subject=f"{name}/" + scans["subject"], site=site, cohort=scans.get("cohort", name)))
        known = pd.concat([table.head(0) for table in tables])
    homes = Counter(subject for cohort in cohorts.values() for subject in set(cohort.scans["subject"]))
    if shared := sorted(subject for subject, count in homes.items() if count > 1):
        log.info("IDs in more than one cohort are different people unless --aliases joins them: %s", some(shared))
    scans, excluded = scan_table(pd.concat(tables)), sum((cohort.excluded for cohort in cohorts.values()), ())
    listed = any(cohort.from_manifest for cohort in cohorts.values())
    declared = {path: values for cohort in cohorts.values() for path, values in cohort.declared.items()}
    how = "each cohort's names"
    return Cohort(scans, how, first.channels, excluded, label_names, True, from_manifest=listed, declared=declared)


def list_scans(sources: Sequence[Path | str], options: Options) -> Cohort:
    """All the sources as one cohort."""
    paths = [absolute(source) for source in sources]
    if not paths:
        raise NeuroclError("Name at least one source: a folder of scans, a scan or a manifest.")
    if len(paths) > 1 and any(map(is_dicom, paths[:2])):
        raise NeuroclError("Name the folder of the DICOM files, not each file.")
    if len(paths) > 1 and all(EXTENSION.search(path.name) and not path.is_dir() for path in paths):
        # A shell's wildcard lists the scans of one cohort.
        root = Path(os.path.commonpath([path.parent for path in paths]))
        names = sorted({str(path.relative_to(root)) for path in paths})
        cohort = folder.list_scans(Listing(root, names, {}), options, ())
        cohorts = {stem(root.name): as_channels(cohort, options.suffix) if cohort.has("channel") else cohort}
    else:
        cohorts = {name: read_source(path, options) for name, path in zip(_cohort_names(paths), paths, strict=True)}
    _refuse_unused(options, cohorts.values())
    for name, cohort in cohorts.items():
        scans = cohort.scans
        if scans.empty:
            causes = some(map(": ".join, cohort.excluded), 3, "; ") or "It has a header and no rows."
            raise NeuroclError(f"{name} lists no usable scans. {causes}")
        log.info("%s: %d scans of %d subjects, from %s", name, len(scans), scans["subject"].nunique(), cohort.inference)
        for path, subject, session in scans[["path", "subject", "session"]].head(2).to_numpy():
            shown = "/".join(Path(path).parts[-2:])
            log.info("  %s is subject %s%s", shown, subject, f", session {session}" if session else "")
    return _merged(cohorts) if len(cohorts) > 1 else cohort

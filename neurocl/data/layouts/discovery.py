"""From the sources that a user names to one table of scans."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from neurocl.data.cohort import Cohort, scan_table
from neurocl.data.images.volumes import EXTENSION, stem
from neurocl.data.layouts import bids, decathlon
from neurocl.data.layouts.folder import fits, read_folder
from neurocl.data.layouts.listing import absolute, list_files
from neurocl.data.layouts.manifest import read_manifest
from neurocl.data.layouts.masks import match_masks
from neurocl.data.options import Options
from neurocl.data.store import is_store
from neurocl.data.tables.columns import find_column
from neurocl.data.tables.files import TABLE_SUFFIXES, column_named, read_table
from neurocl.data.tables.labels import join_labels
from neurocl.errors import NeuroclError, nearest_choice, some

log = logging.getLogger(__name__)


def read_source(source: Path, options: Options, channels: Sequence[str] = ()) -> Cohort:
    """`channels` are those of a trained model. Its input needs no sure subjects, as nothing is split or paired."""
    source, need_subjects = absolute(source), not channels
    if not os.path.lexists(source):
        siblings = [path.name for path in source.parent.glob("[!.]*")]
        hint = nearest_choice(source.name, siblings) if siblings else ""
        raise NeuroclError(f"{source} does not exist. {hint if hint.startswith('Did') else ''}".strip())
    if not source.is_dir():
        if EXTENSION.search(source.name):
            return read_folder(source.parent, [source.name], options.pattern, need_subjects)
        if source.suffix.lower() in TABLE_SUFFIXES:
            return read_manifest(source, options, need_subjects)
        raise NeuroclError(
            f"{source} is neither a scan (.nii, .nii.gz, .hdr, .mgz) nor a manifest (.csv, .tsv, .xlsx)."
        )
    if is_store(source):
        raise NeuroclError(f"{source} is a store already. To prepare its scans anew, give {source / 'scans.tsv'}.")
    listing = list_files(source)
    if not (names := listing.images):
        hint = " Name a folder inside its derivatives." if (source / "derivatives").is_dir() else ""
        raise NeuroclError(f"{source} holds no scans (.nii, .nii.gz, .hdr/.img, .mgz).{hint}")
    # With several sources, a pattern is for the folders that it fits.
    if not options.pattern or not fits(options.pattern, names):
        if decathlon.is_decathlon(names):
            return decathlon.read_decathlon(source, names)
        if bids.is_bids(names):
            return bids.read_bids(source, listing, options, need_subjects)
        if (len(channels) > 1 or source.name.startswith("imagesT")) and decathlon.has_channel_files(names):
            return decathlon.read_cases(source, names, list(channels), split_files=True)
    return read_folder(source, names, options.pattern, need_subjects)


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
    merged = Cohort(first.scans, "each cohort's own names", first.channels)
    tables, known = [], pd.DataFrame()
    for name, cohort in cohorts.items():
        if set(cohort.channels) != set(first.channels) and len(cohort.channels + first.channels) > 2:
            channels = f"{', '.join(cohort.channels)} against {', '.join(first.channels)}"
            raise NeuroclError(f"The cohort {name} has other channels than the first: {channels}.")
        for value, label in cohort.label_names.items():
            if merged.label_names.setdefault(value, label).lower() != label.lower():
                log.warning("Label %d is %s in %s but %s before it.", value, label, name, merged.label_names[value])
        # `Age` here and `age` there are one column.
        scans = cohort.scans.rename(columns=lambda column, known=known: column_named(known, column) or column)
        site = scans["site"].where(scans["site"] != "", name)
        tables.append(scans.assign(subject=f"{name}/" + scans["subject"], site=site, cohort=scans.get("cohort", name)))
        known = pd.concat([table.head(0) for table in tables])
        merged.excluded += cohort.excluded
    homes = Counter(subject for cohort in cohorts.values() for subject in set(cohort.scans["subject"]))
    if shared := sorted(subject for subject, count in homes.items() if count > 1):
        log.info("IDs in more than one cohort are different people unless --aliases joins them: %s", some(shared))
    merged.scans = scan_table(pd.concat(tables))
    merged.scans.attrs["scoped"] = True
    return merged


def _apply_aliases(scans: pd.DataFrame, path: Path) -> None:
    table = read_table(path)
    aliases, subjects = (table[find_column(table, name, path)] for name in ("alias", "subject"))
    target: dict[str, str] = {}
    for alias, subject in zip(aliases, subjects, strict=True):
        if alias and subject and alias != subject and target.setdefault(alias, subject) != subject:
            raise NeuroclError(f"{path} makes {alias} both {target[alias]} and {subject}.")
    present = set(scans["subject"])
    if not present & target.keys():
        raise NeuroclError(f"No alias in {path} is a subject. Write them as they are found: {some(sorted(present))}.")
    if unknown := sorted(target.keys() - present - set(target.values())):
        log.warning("%d aliases in %s match no scan: %s.", len(unknown), path, some(unknown))

    def final(name: str) -> str:
        for _ in range(len(target) + 1):
            if name not in target:
                return name
            name = target[name]
        raise NeuroclError(f"{path}: the aliases of {name} go in a circle. List each pair in one direction.")

    scans["subject"] = [final(name) for name in scans["subject"]]
    log.info("%s: %d IDs are %d people.", path.name, len(present), scans["subject"].nunique())


def attach_masks(cohort: Cohort, folder: Path | None, required: bool) -> bool:
    """Whether the scans are masked. It is all or none, because a network would tell the two kinds apart."""
    scans = cohort.scans
    if folder is not None:
        scans["mask"] = match_masks(scans, folder)
    if "mask" not in scans or not scans["mask"].any():
        if folder is not None:
            raise NeuroclError(f"No file in {folder} has a name that holds a scan's, such as {scans['path'].iloc[0]}.")
        if required:
            raise NeuroclError(
                "Brain masks are needed and none was found. Give --masks FOLDER, a manifest with a `mask` column, "
                "or a BIDS derivative with desc-brain masks."
            )
        return False
    reason = "no brain mask" + (f": no file in {folder}, or more than one, has its name" if folder else "")
    cohort.leave_out("" if mask else reason for mask in scans["mask"])
    return True


def discover(sources: Sequence[Path | str], options: Options) -> Cohort:
    """All the sources as one cohort, with its labels."""
    paths = [absolute(source) for source in sources]
    if not paths:
        raise NeuroclError("Name at least one source: a folder of scans, a scan or a manifest.")
    if len(paths) > 1 and all(EXTENSION.search(path.name) and not path.is_dir() for path in paths):
        # A shell's wildcard lists the scans of one cohort.
        root = Path(os.path.commonpath([path.parent for path in paths]))
        names = sorted({str(path.relative_to(root)) for path in paths})
        cohorts = {stem(root.name): read_folder(root, names, options.pattern, need_subjects=True)}
    else:
        cohorts = {name: read_source(path, options) for name, path in zip(_cohort_names(paths), paths, strict=True)}
    for name, cohort in cohorts.items():
        scans = cohort.scans
        if scans.empty:
            raise NeuroclError(
                f"{name} lists no usable scans. {some((': '.join(x) for x in cohort.excluded), 3, '; ')}"
            )
        log.info("%s: %d scans of %d subjects, from %s", name, len(scans), scans["subject"].nunique(), cohort.inference)
        for path, subject, session in scans[["path", "subject", "session"]].head(2).to_numpy():
            shown = "/".join(Path(path).parts[-2:])
            log.info("  %s is subject %s%s", shown, subject, f", session {session}" if session else "")
    cohort = _merged(cohorts) if len(cohorts) > 1 else cohort
    # A column named on the command line need only be in one of the tables.
    lone_table = len(options.label_tables) == 1 and all(path.suffix.lower() not in TABLE_SUFFIXES for path in paths)
    for path in options.label_tables:
        table = read_table(path)
        named = (options.id_column, options.session_column)
        columns = [name if name and (lone_table or column_named(table, name)) else None for name in named]
        cohort.scans = join_labels(cohort.scans, table, path, *columns)
    if options.aliases:
        _apply_aliases(cohort.scans, Path(options.aliases))
    cohort.scans.attrs.clear()
    return cohort

"""Folders of DICOM files, as a scanner or an archive exports them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from neurocl.data.cohort import Cohort, scan_table
from neurocl.data.images.dicom.files import DicomFile, series_in
from neurocl.data.layouts.listing import Listing
from neurocl.data.layouts.names import Ambiguous, Fields, infer
from neurocl.data.layouts.patterns import compile_pattern
from neurocl.data.options import Options
from neurocl.errors import NeuroclError, some
from neurocl.system.progress import track

log = logging.getLogger(__name__)

_BY_FOLDER = "--pattern '{subject}' or '{subject}/{session}' takes them from the folders"

# By the path that stands for each series, its first file.
Series = dict[Path, DicomFile]


def _find(listing: Listing) -> Series:
    found = {}
    for name in track(listing.dicom_folders, "folder", len(listing.dicom_folders)):
        in_folder = series_in(folder := listing.root / name)
        for first, *_ in in_folder:
            found[folder if len(in_folder) == 1 else first.path] = first._replace(planes=first.planes[:1])
    return found


def _tally(files: Sequence[DicomFile]) -> str:
    return some((f"'{name}' ({count})" for name, count in Counter(f.description for f in files).most_common()), 30)


def _chosen(found: Series, choice: str) -> list[Path]:
    """A whole description goes before a part of one, and only a whole one takes a derived series."""
    wanted, descriptions = choice.casefold(), {path: file.description.casefold() for path, file in found.items()}
    whole = [path for path, own in descriptions.items() if own == wanted]
    if any(not found[path].left_out for path in whole):
        return [path for path in whole if not found[path].left_out]
    partly = [
        path for path, own in descriptions.items() if not found[path].left_out and fnmatchcase(own, f"*{wanted}*")
    ]
    if not (paths := whole or partly):
        raise NeuroclError(f"--series {choice} matches no series. There are: {_tally([*found.values()])}.")
    if len({descriptions[path] for path in paths}) > 1 and "*" not in wanted:
        raise NeuroclError(
            f"--series {choice} matches {_tally([found[path] for path in paths])}. "
            f"Give a whole description, or --series '*{choice}*' for all of these."
        )
    return paths


def _select(found: Series, options: Options, root: Path, for_model: bool) -> dict[Path, str]:
    """The series to use, each with the channel that the user has named for it."""
    chosen = dict[Path, str]()
    for choice in options.series:
        channel, _, text = choice.partition("=") if "=" in choice else ("", "", choice)
        chosen |= dict.fromkeys(_chosen(found, text), channel)
    for reason in ("localiser", "derived"):
        if files := [file for path, file in found.items() if file.left_out == reason and path not in chosen]:
            log.info("%d %s series are left out: %s", len(files), reason, _tally(files))
    if options.series:
        if len({bool(channel) for channel in chosen.values()}) > 1:
            raise NeuroclError("Name a channel in every --series, as in t1=MPRAGE, or in none.")
        return chosen
    usable = {path: file for path, file in found.items() if not file.left_out}
    if len({file.description.casefold() for file in usable.values()}) == 1:
        return dict.fromkeys(usable, "")
    if not found:
        raise NeuroclError(f"The DICOM files in {root} hold no readable image.")
    what = "several kinds of series" if usable else "only localisers and derived series"
    how = "Give that series' folder, or run `neurocl prepare --like MODEL` with" if for_model else "Choose with"
    raise NeuroclError(
        f"{root} holds {what}: {_tally([*(usable or found).values()])}. {how} --series DESCRIPTION; it may be repeated."
    )


def _folder_of(path: Path, file: DicomFile, root: Path) -> str:
    return "/".join(file.path.parent.relative_to(root).parts) or root.name


def _by_pattern(series: Series, root: Path, pattern: str) -> dict[Path, Fields]:
    """The pattern meets the shortest start of a series' path that it fits."""
    compiled, found = compile_pattern(pattern), {}
    for path, file in series.items():
        parts = file.path.relative_to(root).parts
        starts = ("/".join(parts[:end]) + ".nii" for end in range(1, len(parts) + 1))
        if match := next(filter(None, map(compiled.search, starts)), None):
            found[path] = {"session": file.day} | match.groupdict("")
    if not found:
        shown = some((_folder_of(path, file, root) for path, file in series.items()), 3)
        raise NeuroclError(f"--pattern {pattern} matches none of the series' folders in {root}: {shown}.")
    if len(found) < len(series):
        log.info("%d series do not match the pattern and are passed over.", len(series) - len(found))
    return found


def _people(series: Series, root: Path, for_model: bool) -> tuple[dict[Path, Fields], str]:
    people, by_headers = defaultdict(set), {p: {"subject": f.subject, "session": f.day} for p, f in series.items()}
    for file in series.values():
        people[file.subject].add(file.person)
    shared = sorted(name for name, persons in people.items() if name and len(persons) > 1)
    if "" not in people:
        if len(people) == 1 < len(series) and len({file.path.parent for file in series.values()}) > 1 and not for_model:
            message = "All %d series in %s have one patient ID. If anonymising has made everyone one person, %s."
            log.warning(message, len(series), root, _BY_FOLDER)
        elif shared:
            log.warning("People of different sex or birth date share the patient ID %s; %s.", some(shared), _BY_FOLDER)
        return by_headers, "the DICOM headers"
    names = [f"{_folder_of(path, file, root)}/scan.nii" for path, file in series.items()]
    try:
        unique = list(dict.fromkeys(names))
        fields = dict(zip(unique, infer(unique, by_folder_only=True)[0], strict=True)) if len(unique) > 1 else {}
    except Ambiguous:
        if not for_model:
            raise NeuroclError(f"Anonymising has removed the patient IDs in {root}; {_BY_FOLDER}.") from None
        fields = {name: {"subject": name.removesuffix("/scan.nii")} for name in names}
    log.warning("Anonymising has removed the patient IDs in %s, which would make everyone one person.", root)
    found = {path: fields.get(name, {"subject": root.name}) for path, name in zip(series, names, strict=True)}
    return {
        path: own | {"session": series[path].day or own.get("session", "")} for path, own in found.items()
    }, "the folder names"


def _spread(series: Series) -> set[Path]:
    """Parts of one series in several folders, each of which would pass for a whole scan."""
    places = defaultdict(dict)  # type: ignore[var-annotated]
    for path, file in series.items():
        places[file.series, file.subject, file.day, file.description][path] = file.planes[0].position
    return {path for (uid, *_), own in places.items() if uid and len(set(own.values())) > 1 for path in own}


def list_scans(listing: Listing, options: Options, channels: Sequence[str]) -> Cohort:
    root, found = listing.root, _find(listing)
    chosen = _select(found, options, root, bool(channels))
    series = {path: found[path] for path in chosen}
    if options.pattern:
        people, how = _by_pattern(series, root, options.pattern), f"the pattern {options.pattern}"
    else:
        people, how = _people(series, root, bool(channels))
    rows = [
        {"path": str(path), "series": series[path].description, "channel": chosen[path]} | series[path].scanner | fields
        for path, fields in people.items()
    ]
    scans, spread = scan_table({name: cell for name, cell in row.items() if cell} for row in rows), _spread(series)
    reasons = ["its series is spread over several folders; move it into one" * (path in spread) for path in people]
    return Cohort(scans, how, honoured=frozenset({"series", "pattern"})).without(reasons)

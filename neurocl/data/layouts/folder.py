"""A plain folder, where subject and visit are read from the names."""

import logging
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from neurocl.data.cohort import Cohort, scan_table
from neurocl.data.images.volumes import EXTENSION, stem
from neurocl.data.layouts.listing import Listing
from neurocl.data.options import Options
from neurocl.data.tables.columns import is_file_column
from neurocl.errors import NeuroclError, some

log = logging.getLogger(__name__)

Fields = dict[str, str]

_VISIT_WORD = (
    r"(?:(?:ses|session|visit|v|tp|timepoint|time|study|scan|run|mr|wave|year|fu|followup)[-_]?\d\d?"
    r"|(?:ses|day|week|month)[-_]?\d+|baseline|bl|follow[-_]?up|fu|pre|post|retest|rescan)"
)
_VISIT_FOLDER = re.compile(rf"{_VISIT_WORD}|ses-\w+|\d{{4}}-\d\d-\d\d.*", re.IGNORECASE)
_VISIT_IN_NAME = re.compile(rf"(.+?)[-_. ]({_VISIT_WORD}|\d{{4}}-\d\d-\d\d)(?:[-_. ]|$)", re.IGNORECASE)
_GROUP_FOLDER = re.compile(
    r"(site|cent(er|re)|scanner|batch|part|disc|fold|group|cohort|class|adni)[-_ ]?\d.*|[\d.]+T", re.IGNORECASE
)
_CONTRAST = re.compile(r"t1w?|t2w?|t1ce|t1c|t1gd|flair|pdw?|swi|dwi|adc|ct|pet|suv", re.IGNORECASE)
_MASK = re.compile(r"(?<![a-z])(brain_?mask|masks?|(a|d|prob)?segs?|segmentations?|labels?)(?![a-z])", re.IGNORECASE)
_KNOWN_IDS = {
    "the sub- and ses- parts of the names": (r"(?<![A-Za-z])sub-[A-Za-z0-9]+", r"ses-[A-Za-z0-9]+"),
    "the ADNI IDs in the names": (r"(?<!\d)\d{3}_S_\d{4,5}", r"\d{4}-\d\d-\d\d|(?<![A-Za-z])I\d{4,}"),
    "the OASIS IDs in the names": (r"OAS\d_?\d{4}", r"MR\d+|(?<![A-Za-z])d\d{4}"),
}
_SETTLE = "Settle it with --pattern, as in '{subject}_{session}_T1w' or '{subject}/{session}/T1', or use a manifest."


class _Ambiguous(NeuroclError):
    pass


def _compile(pattern: str) -> re.Pattern[str]:
    if "(?P<" in pattern:
        expression = pattern
    else:
        expression, seen = "(?:^|/)", set()
        for piece in re.split(r"(\{\w+\}|\*\*/|\*)", stem(pattern).removesuffix(".nii*")):
            if field := re.fullmatch(r"\{(\w+)\}", piece):
                name = "session" if field[1].lower() == "visit" else field[1].lower()
                expression += f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+?)"
                seen.add(name)
            else:
                expression += {"*": "[^/]*", "**/": "(?:.*/)?"}.get(piece, re.escape(piece))
        expression += EXTENSION.pattern
    try:
        compiled = re.compile(expression)
    except (re.error, OverflowError, RecursionError) as error:
        raise NeuroclError(f"--pattern {pattern} cannot be read: {error}.") from None
    if "subject" not in compiled.groupindex or any(map(is_file_column, compiled.groupindex)):
        raise NeuroclError(f"--pattern {pattern} needs a {{subject}} field, and none named path, mask or segmentation.")
    return compiled


def fits(pattern: str, names: list[str]) -> bool:
    return any(map(_compile(pattern).search, names))


def _by_pattern(root: Path, names: list[str], pattern: str) -> dict[str, Fields]:
    compiled = _compile(pattern)
    found = {name: match.groupdict("") for name in names if (match := compiled.search(name)) and match["subject"]}
    if not found:
        raise NeuroclError(f"--pattern {pattern} matches none of the {len(names)} scans in {root}: {some(names)}.")
    if others := [name for name in names if name not in found]:
        log.info("%d files do not match the pattern and are passed over: %s", len(others), some(others, 2))
    return found


def _without_shared_ending(stems: list[str]) -> list[str]:
    """`a_T1` and `b_T1` become `a` and `b`. Only whole words go."""
    ending = os.path.commonprefix([name[::-1] for name in stems])[::-1] if len(set(stems)) > 1 else ""  # noqa: RUF071
    cut = re.search(r"[-_. ]+[A-Za-z].*", ending)
    return [name.removesuffix(cut[0]) or name for name in stems] if cut else stems


def _by_folder(paths: list[list[str]]) -> list[Fields] | None:
    """The first level of folders whose names look like IDs; what follows is the visit."""
    for level in range(min(map(len, paths)) - 1):
        folders = {path[level] for path in paths}
        if all(_VISIT_FOLDER.fullmatch(f) or _GROUP_FOLDER.fullmatch(f) or _CONTRAST.fullmatch(f) for f in folders):
            continue
        numbered = all(re.search(r"\d", folder) for folder in folders)
        inner = Counter("/".join(path[level + 1 :]) for path in paths)
        # Many folders with the same few files are people, even without a number in their names.
        alike = len(folders) > len(inner) and not any(map(_VISIT_FOLDER.fullmatch, folders))
        visit_like = all(_VISIT_FOLDER.match(p[level + 1].removeprefix(p[level]).lstrip("-_")) for p in paths)
        if (numbered or alike) and (len(folders) > 1 or visit_like):
            named_after = all(path[level] in path[-1] for path in paths)
            if len(paths) > len(folders) * (25 if visit_like or named_after or len(inner) < len(paths) else 3):
                raise _Ambiguous(f"the folders {some(sorted(folders))} could be subjects or groups of subjects")
            return [{"subject": p[level], "session": v} for p, v in zip(paths, _visits(paths, level), strict=True)]
    return None


def _visits(paths: list[list[str]], level: int) -> list[str]:
    above = [next(filter(_VISIT_FOLDER.fullmatch, path[:level]), "") for path in paths]
    if any(above):
        return above
    if len({path[level] for path in paths}) == len(paths):
        return [next(filter(_VISIT_FOLDER.fullmatch, path[level + 1 : -1]), "") for path in paths]
    for depth in range(level + 1, min(map(len, paths)) - 1):
        if len(set(folders := [path[depth] for path in paths])) > 1:
            return folders
    visits = _without_shared_ending([path[-1].removeprefix(path[level]).lstrip("-_. ") for path in paths])
    unlike = {v for v in visits if not _VISIT_FOLDER.match(v) and not re.search(r"\d", _CONTRAST.sub("", v))}
    if len(unlike) > 1:
        raise _Ambiguous(f"{some(sorted(unlike))} could be visits or versions of one scan")
    return visits


def _by_file_name(paths: list[list[str]]) -> tuple[list[Fields], str]:
    stems = _without_shared_ending([path[-1] for path in paths])
    folders = [next(filter(_VISIT_FOLDER.fullmatch, path[:-1]), "") for path in paths]
    if all(folders):
        fields = [{"subject": name, "session": folder} for name, folder in zip(stems, folders, strict=True)]
        return fields, "the file names, and visits from the folders"
    visits = [_VISIT_IN_NAME.match(path[-1]) for path in paths]
    people = {match[1] for match in visits if match}
    people = {name for name in people if not _CONTRAST.fullmatch(name) and not _GROUP_FOLDER.fullmatch(name)}
    if len(people) > 1 or any(re.search(r"\d", person) for person in people):
        fields = [
            {"subject": match[1], "session": match[2]} if match else {"subject": name}
            for match, name in zip(visits, stems, strict=True)
        ]
        return fields, "the file names, up to the word for the visit"
    # The first word that varies would be the ID, so it must not repeat.
    words = [re.split(r"[-_. ]+", name) for name in sorted(set(stems))]
    varying = next((column for column in zip(*words, strict=False) if len(set(column)) > 1), ())
    numbered = [word for word in varying if re.search(r"\d", word) and not _GROUP_FOLDER.fullmatch(word)]
    repeated = [word for word, count in Counter(numbered).items() if count > 1]
    if repeated and len(numbered) == len(varying):
        alike = [name for name in stems if repeated[0] in re.split(r"[-_. ]+", name)]
        raise _Ambiguous(f"{some(alike, 2)} could be one person or several")
    homes = Counter(name for name, _ in {(name, tuple(path[:-1])) for name, path in zip(stems, paths, strict=True)})
    if sum(homes[name] > 1 for name in stems) > len(stems) / 2:
        raise _Ambiguous(f"{homes.most_common(1)[0][0]} is in several folders and could be one person or several")
    subjects = [name if homes[name] == 1 else "/".join(path) for name, path in zip(stems, paths, strict=True)]
    return [{"subject": name} for name in subjects], "the file names, a subject for each (--pattern groups visits)"


def _infer(names: list[str]) -> tuple[list[Fields], str]:
    paths = [stem(name).split("/") for name in names]
    endings = [[word for word in re.split(r"[-_. ]+", path[-1]) if _CONTRAST.fullmatch(word)] for path in paths]
    if len(contrasts := {words[-1].lower().removesuffix("w") for words in endings if words}) > 1:
        raise _Ambiguous(f"the names suggest several kinds of image ({some(sorted(contrasts))})")
    if len(spaces := {"".join(re.findall(r"_(space-[^\W_]+)", path[-1])) or "native" for path in paths}) > 1:
        raise _Ambiguous(f"the scans are in several spaces ({some(sorted(spaces))})")
    for how, (subject, session) in _KNOWN_IDS.items():
        if all(re.search(subject, name) for name in names):
            found = [(re.findall(subject, name), re.findall(session, name) or [""]) for name in names]
            return [{"subject": subjects[-1], "session": sessions[0]} for subjects, sessions in found], how
    if fields := _by_folder(paths):
        return fields, "the folder names"
    return _by_file_name(paths)


def list_scans(listing: Listing, options: Options, channels: Sequence[str]) -> Cohort:
    root, names, pattern = listing.root, listing.images, options.pattern
    if pattern:
        found, how = _by_pattern(root, names, pattern), f"the pattern {pattern}"
    else:
        masks = {name for name in names if _MASK.search(name)}
        if 0 < len(masks) < len(names):
            names = [name for name in names if name not in masks]
            message = "%d files look like masks or labels and are passed over (%s); --pattern can select them."
            log.warning(message, len(masks), some(sorted(masks), 2))
        try:
            fields, how = _infer(names)
        except _Ambiguous as doubt:
            if not channels:
                raise NeuroclError(f"Cannot tell the subjects in {root}: {doubt}. {_SETTLE}") from None
            log.warning("In %s, %s. Each file counts as its own subject.", root, doubt)
            fields, how = [{"subject": stem(name)} for name in names], "the paths"
        found = dict(zip(names, fields, strict=True))
    return Cohort(scan_table({"path": f"{root}/{name}", **fields} for name, fields in found.items()), how)

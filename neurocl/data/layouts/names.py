"""Reading subject and visit from the names of files and folders, or refusing to guess."""

import logging
import os
import re
from collections import Counter, defaultdict

from neurocl.data.images.volumes import stem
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
_KNOWN_IDS = {
    "the sub- and ses- parts of the names": (r"(?<![A-Za-z])sub-[A-Za-z0-9]+", r"ses-[A-Za-z0-9]+"),
    "the ADNI IDs in the names": (r"(?<!\d)\d{3}_S_\d{4,5}", r"\d{4}-\d\d-\d\d|(?<![A-Za-z])I\d{4,}"),
    "the OASIS IDs in the names": (r"OAS\d_?\d{4}", r"MR\d+|(?<![A-Za-z])d\d{4}"),
}
_MOST_VISITS = 8


class Ambiguous(NeuroclError):
    """`patterns` would each settle it."""

    def __init__(self, doubt: str, *patterns: str) -> None:
        super().__init__(doubt)
        self.patterns = patterns


def _refuse_visits_as_people(names: list[str], rest: str) -> None:
    """In `9000011_2_0` and `9000011_3_0`, the first word that varies repeats, and what follows takes few values."""
    words = [re.split(r"([-_. ]+)", name) for name in sorted(set(names))]
    varying = [place for place, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1]
    if len(varying) < 2 or len(set(map(len, words))) > 1:
        return
    for split in range(1, len(varying)):
        person, visit = varying[split - 1], varying[split]
        groups = Counter("".join(own[: person + 1]) for own in words)
        endings, is_named = {"".join(own[visit:]) for own in words}, all(re.search(r"\d", own[person]) for own in words)
        is_enough = len(endings) <= max(len(groups), 3) if is_named else len(groups) > max(len(endings), 3)
        if is_enough and 1 < max(groups.values()) <= _MOST_VISITS and not all(map(_GROUP_FOLDER.fullmatch, groups)):
            pair = ["".join(own) for own in words if "".join(own[: person + 1]) == groups.most_common(1)[0][0]]
            between = "".join(words[0][person + 1 : visit])
            subject = "{subject}" if split == 1 and varying[0] == 0 else None
            pattern = (
                f"{subject}{between}{{session}}{rest}" if subject else _as_expression(words[0], person, between, rest)
            )
            raise Ambiguous(f"{some(pair, 2)} could be one person or several", pattern)


def _as_expression(words: list[str], person: int, between: str, rest: str) -> str:
    """A field in braces ends at the first separator, so an ID of several words needs a regular expression."""
    subject = "".join(re.escape(word) if place % 2 else "[^-_. /]+" for place, word in enumerate(words[: person + 1]))
    return f"(?P<subject>{subject}){re.escape(between)}(?P<session>[^-_. /]+)" + ("[^/]*/" if rest else "[^/]*$")


def _refuse_versions(names: list[str], fields: list[Fields]) -> None:
    """A tool's output has one scan in several versions, and label maps beside them."""
    kinds, visits = Counter[str](), defaultdict(set)
    for name, own in zip(names, fields, strict=True):
        last, subject = stem(name.rpartition("/")[2]), own["subject"]
        place = name[: name.rindex(subject)].count("/") if subject in name else name.count("/")
        start = name.split("/")[place].replace(subject, "{subject}") + "/**/" if place < name.count("/") else ""
        if subject in last:
            start = ""
        if (session := own.get("session", "")) and _VISIT_FOLDER.match(session):
            last = last.replace(session, "{session}")
        kind = start + re.sub(r"\d{3,}|(?<=run-)\d+", "*", last.replace(subject, "{subject}"))
        kinds[kind] += 1
        visits[subject, own.get("session", "")].add(kind)
    if several := sorted(
        {kind for own in visits.values() if len(own) > 1 for kind in own}, key=lambda k: (-kinds[k], k)
    ):
        raise Ambiguous("a visit has several kinds of image, or versions of one", *several[:12])
    _refuse_prefixed({stem(name) for name in names})


def _refuse_prefixed(stems: set[str]) -> None:
    """SPM writes its versions as `c1NAME`, `mNAME`, `wmNAME`. A few such pairs among many may be chance."""
    pairs = {}
    for folder, slash, last in (path.rpartition("/") for path in sorted(stems)):
        endings = (last[cut:] for cut in range(1, 6) if len(last) > cut + 2 and last[0].isalpha())
        if original := next((ending for ending in endings if folder + slash + ending in stems), None):
            pairs[folder + slash + last] = last, original
    if not pairs:
        return
    version, original = next(iter(pairs.values()))
    if len(pairs) < len(stems) / 4:
        log.warning("%s could be a version of %s, and counts as a scan of its own; see --pattern.", version, original)
        return
    letters = "".join(re.findall(r"^[A-Za-z]*", original)) or "[0-9]"
    patterns = f"(?:^|/)(?P<subject>{letters}[^/.]*)[.]", version.removesuffix(original) + "{subject}"
    raise Ambiguous(f"{version} could be a version of {original}", *patterns)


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
                raise Ambiguous(f"the folders {some(sorted(folders))} could be subjects or groups of subjects")
            _refuse_visits_as_people([*folders], "/**/*")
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
    # Numbered files may be visits, but `c1T1` and `mwp1T1` differ in more than their numbers.
    skeletons = {re.sub(r"[\d\W_]+", "", visit) for visit in visits if not _VISIT_FOLDER.match(visit)}
    if len(unlike) > 1 or len(skeletons) > 1:
        choices = sorted({"{subject}/**/" + path[-1].replace(path[level], "{subject}") for path in paths})
        raise Ambiguous(f"{some(sorted(unlike or set(visits)))} could be visits or versions of one scan", *choices[:12])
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
    _refuse_visits_as_people(stems, "")
    # The first word that varies would be the ID, so it must not repeat.
    words = [re.split(r"[-_. ]+", name) for name in sorted(set(stems))]
    varying = next((column for column in zip(*words, strict=False) if len(set(column)) > 1), ())
    numbered = [word for word in varying if re.search(r"\d", word) and not _GROUP_FOLDER.fullmatch(word)]
    repeated = [word for word, count in Counter(numbered).items() if count > 1]
    if repeated and len(numbered) == len(varying):
        alike = [name for name in stems if repeated[0] in re.split(r"[-_. ]+", name)]
        raise Ambiguous(f"{some(alike, 2)} could be one person or several")
    homes = Counter(name for name, _ in {(name, tuple(path[:-1])) for name, path in zip(stems, paths, strict=True)})
    if sum(homes[name] > 1 for name in stems) > len(stems) / 2:
        raise Ambiguous(f"{homes.most_common(1)[0][0]} is in several folders and could be one person or several")
    subjects = [name if homes[name] == 1 else "/".join(path) for name, path in zip(stems, paths, strict=True)]
    return [{"subject": name} for name in subjects], "the file names, a subject for each (--pattern groups visits)"


def _by_contrast(paths: list[list[str]]) -> list[str]:
    """Patterns for one contrast and for all as channels, where a name simply ends in it."""
    found = re.fullmatch(rf"(.*[-_. ])?({_CONTRAST.pattern})", paths[0][-1], re.IGNORECASE)
    if not found or not (found[1] or len(paths[0]) > 1):
        return []
    start = (
        "{subject}" + found[1][-1]
        if found[1]
        else "{subject}/" + "{session}/" * bool(_VISIT_FOLDER.fullmatch(paths[0][-2]))
    )
    return [start + found[2], start + "{channel}"]


def _infer(names: list[str], by_folder_only: bool) -> tuple[list[Fields], str]:
    paths = [stem(name).split("/") for name in names]
    endings = [[word for word in re.split(r"[-_. ]+", path[-1]) if _CONTRAST.fullmatch(word)] for path in paths]
    if len(contrasts := {words[-1].lower().removesuffix("w") for words in endings if words}) > 1:
        raise Ambiguous(f"the names suggest several kinds of image ({some(sorted(contrasts))})", *_by_contrast(paths))
    if len(spaces := {"".join(re.findall(r"_(space-[^\W_]+)", path[-1])) or "native" for path in paths}) > 1:
        raise Ambiguous(f"the scans are in several spaces ({some(sorted(spaces))})")
    for how, (subject, session) in _KNOWN_IDS.items():
        if all(re.search(subject, name) for name in names):
            found = [(re.findall(subject, name), re.findall(session, name) or [""]) for name in names]
            return [{"subject": subjects[-1], "session": sessions[0]} for subjects, sessions in found], how
    if fields := _by_folder(paths):
        return fields, "the folder names"
    if by_folder_only:
        raise Ambiguous("the folders do not look like IDs")
    return _by_file_name(paths)


def infer(names: list[str], by_folder_only: bool = False) -> tuple[list[Fields], str]:
    """For each of the paths its subject and visit, and how they were found."""
    fields, how = _infer(names, by_folder_only)
    _refuse_versions(names, fields)
    return fields, how

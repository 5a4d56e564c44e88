"""Finding each scan's brain mask in a folder, by name."""

import re
from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd

from neurocl.data.cohort import Cohort
from neurocl.data.images.volumes import stem
from neurocl.data.layouts.listing import absolute, list_files
from neurocl.errors import NeuroclError

Words = tuple[str, ...]


def _words(name: str) -> Words:
    return tuple(re.findall(r"[^\W_]+", stem(name).lower()))


def _identity(name: str) -> Words:
    """The words of a file's name without the last, if that only names the contrast."""
    words = _words(Path(name).name)
    return words[:-1] if len(words) > 1 and re.fullmatch(r"t[12]w?|\D+", words[-1]) else words


def _match_masks(scans: pd.DataFrame, folder: Path) -> list[str]:
    """For each scan, the one mask whose name holds the scan's and adds no number to it; '' if there is no such one."""
    folder = absolute(folder)
    if not folder.is_dir():
        raise NeuroclError(f"--masks {folder} is not a folder.")
    own = set(scans["path"])
    holding = defaultdict(list)
    for name in list_files(folder).images:
        words = _words(Path(name).name)
        for start in range(len(words) if f"{folder}/{name}" not in own else 0):
            for end in range(start + 1, len(words) + 1):
                if not any(word.isdigit() for word in words[:start] + words[end:]):
                    holding[words[start:end]].append(name)
    namesakes = Counter(_identity(path) for path in scans["path"])
    in_folder = defaultdict(set)
    for name in {name for names in holding.values() for name in names}:
        for part in Path(name).parent.parts:
            in_folder[part].add(name)

    masks = []
    for path, subject, session in zip(scans["path"], scans["subject"], scans["session"], strict=True):
        candidates = holding.get(_words(Path(path).name)) or holding.get(_identity(path), [])
        subject = subject.rpartition("/")[2]
        if namesakes[_identity(path)] > 1 and subject in in_folder:
            # Scans of the same name are told apart by their folders, and so must their masks be.
            nameless = [name for name in in_folder[subject] if re.fullmatch(r"\D*mask\D*", Path(name).name.lower())]
            candidates = list(in_folder[subject].intersection(candidates)) or nameless
            candidates = [name for name in candidates if name in in_folder.get(session, candidates)]
        masks.append(f"{folder}/{candidates[0]}" if len(candidates) == 1 else "")
    users = Counter(masks)
    return [mask if users[mask] == 1 else "" for mask in masks]


def with_masks(cohort: Cohort, folder: Path | None, required: bool) -> Cohort:
    """All its scans have a mask or none has, because a network would tell the two kinds apart."""
    cohort = cohort.assign(mask=_match_masks(cohort.scans, folder)) if folder else cohort
    if cohort.has("mask"):
        reason = "no brain mask" + (f": no file in {folder}, or more than one, has its name" if folder else "")
        return cohort.without(["" if mask else reason for mask in cohort.scans["mask"]])
    if folder:
        raise NeuroclError(f"No file in {folder} has a name that holds a scan's, such as {cohort.scans['path'][0]}.")
    if required:
        raise NeuroclError(
            "Brain masks are needed and none was found. Give --masks FOLDER, a manifest with a `mask` column, "
            "or a BIDS derivative with desc-brain masks."
        )
    return cohort

"""Listing the image files under a folder, each once."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from neurocl.data.images import dicom, itk, nifti
from neurocl.data.images.dicom.files import is_dicom, may_be_dicom
from neurocl.data.images.volumes import stem
from neurocl.errors import some

log = logging.getLogger(__name__)

_SKIPPED_FOLDERS = {"sourcedata", "derivatives", "__macosx", "$recycle.bin", "@eadir"}
_OTHER_FORMATS = (".mnc", ".par", ".nii.bz2", ".nii.zst")
_NIFTI, _ITK, _DICOM = (re.compile(f"(?i:{reader.EXTENSION})$") for reader in (nifti, itk, dicom))


def absolute(path: Path | str) -> Path:
    """Links are not resolved, as git-annex names their targets by checksum."""
    path = Path(path).expanduser().absolute()
    if ".." not in path.parts:
        return path
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


class Listing(NamedTuple):
    """Paths are relative to the root."""

    root: Path
    images: list[str]  # sorted; a .hdr/.img pair is listed as its .hdr
    sidecars: dict[str, list[str]]  # the names of each folder's JSON files
    dicom_folders: Sequence[str] = ()


def list_files(root: Path) -> Listing:
    # Paths are plain text here, because building a Path costs more than listing a small folder.
    found, foreign, sidecars = [], [], defaultdict(list)
    visited, dicom_folders = set(), dict[str, None]()
    pending, linked = [("", os.path.realpath(root))], list[tuple[str, str]]()
    while pending or linked:
        # Links wait until the real folders are done, so a scan that both lead to goes by its real name.
        folder, real = (pending or linked).pop()
        if real in visited:
            continue
        visited.add(real)
        try:
            with os.scandir(real) as listing:
                entries = {entry.name: entry for entry in listing if entry.name[0] != "."}
        except OSError as error:
            log.warning("The folder %s is left out: %s.", root / folder, error.strerror)
            continue
        headers = {stem(name) for name in entries if ".hdr" in name.lower()}
        for name, entry in sorted(entries.items()):
            # A link that goes in a circle makes `is_dir` raise.
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                if name.lower() in _SKIPPED_FOLDERS:
                    continue
                if entry.is_symlink():
                    linked.append((f"{folder}{name}/", os.path.realpath(entry)))
                else:
                    pending.append((f"{folder}{name}/", entry.path))
            elif name.endswith(".json"):
                sidecars[folder].append(name)
            elif match := _NIFTI.search(name):
                if not (match[0].lower().startswith(".img") and stem(name) in headers):
                    found.append(folder + name)
            elif _ITK.search(name):
                # A copy in another format is no second scan.
                if not any(stem(name) + ending in entries for ending in (".nii", ".nii.gz")):
                    found.append(folder + name)
            elif name.lower().endswith(_OTHER_FORMATS):
                foreign.append(folder + name)
            elif folder not in dicom_folders and may_be_dicom(name) and (_DICOM.search(name) or is_dicom(entry.path)):
                dicom_folders[folder] = None
    if foreign:
        message = "%d files in %s are in formats that are not read (%s). Convert them to NIfTI."
        log.warning(message, len(foreign), root, some(foreign, 2))
    return Listing(root, sorted(found), dict(sidecars), sorted(dicom_folders))

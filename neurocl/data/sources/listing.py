"""Listing the image files under a folder, each once."""

# ruff: noqa: PTH112, PTH116 (building a Path costs more than listing a small folder)

import logging
import os
from pathlib import Path

from neurocl.data.cohort import some
from neurocl.data.volumes import EXTENSION, stem

log = logging.getLogger(__name__)

_SKIPPED_FOLDERS = {"sourcedata", "derivatives", "__macosx", "$recycle.bin", "@eadir"}
_OTHER_FORMATS = (".nrrd", ".nhdr", ".mha", ".mhd", ".mnc", ".dcm", ".ima", ".par", ".nii.bz2", ".nii.zst")


def absolute(path: Path | str) -> Path:
    """Links are not resolved, as git-annex names their targets by checksum."""
    path = Path(path).expanduser().absolute()
    if ".." not in path.parts:
        return path
    return path.resolve() if path.name == ".." else path.parent.resolve() / path.name


def list_images(root: Path) -> list[str]:
    """Sorted paths relative to the root. A .hdr/.img pair is listed as its .hdr."""
    found, foreign = [], []
    visited = set()
    pending, linked = [""], list[str]()
    while pending or linked:
        # Links wait until the real folders are done, so a scan that both lead to goes by its real name.
        folder = (pending or linked).pop()
        try:
            status = os.stat(f"{root}/{folder}")
            if (status.st_dev, status.st_ino) in visited:
                continue
            visited.add((status.st_dev, status.st_ino))
            with os.scandir(f"{root}/{folder}") as listing:
                entries = sorted((entry for entry in listing if not entry.name.startswith(".")), key=lambda e: e.name)
        except OSError as error:
            log.warning("The folder %s is left out: %s.", root / folder, error.strerror)
            continue
        headers = {stem(entry.name) for entry in entries if ".hdr" in entry.name.lower()}
        for entry in entries:
            match = EXTENSION.search(entry.name)
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
                if entry.name.lower() not in _SKIPPED_FOLDERS:
                    (linked if entry.is_symlink() else pending).append(f"{folder}{entry.name}/")
            elif match and not (match[0].lower().startswith(".img") and stem(entry.name) in headers):
                found.append(folder + entry.name)
            elif entry.name.lower().endswith(_OTHER_FORMATS):
                foreign.append(folder + entry.name)
    if foreign:
        message = "%d files in %s are in formats that are not read (%s). Convert them to NIfTI; dcm2niix does DICOM."
        log.warning(message, len(foreign), root, some(foreign, 2))
    return sorted(found)

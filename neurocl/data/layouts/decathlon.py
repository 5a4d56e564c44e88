"""The layouts of the Medical Segmentation Decathlon and of nnU-Net."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from neurocl.config.text import read_json
from neurocl.data.cohort import Cohort, scan_table
from neurocl.data.images.reader import UnusableScan
from neurocl.data.images.volumes import read_header, stem
from neurocl.data.layouts.listing import Listing
from neurocl.data.options import Options
from neurocl.errors import NeuroclError

log = logging.getLogger(__name__)

_CHANNEL_FILE = re.compile(r"(.+)_(00[0-2]\d)")


def recognises(listing: Listing, channels: Sequence[str]) -> bool:
    """A whole dataset, or only a folder of its images where files by channel are expected."""
    expected = len(channels) > 1 or listing.root.name.startswith("imagesT")
    return any(name.startswith("imagesTr/") for name in listing.images) or (expected and _by_channel(listing.images))


def _by_channel(names: list[str]) -> bool:
    """Whether these are `case_0000`, `case_0001`, ...; cases that are merely numbered do not all have a `_0000`."""
    matches = [_CHANNEL_FILE.fullmatch(stem(name)) for name in names]
    cases = {match[1] for match in matches if match}
    return all(matches) and sum(match[2] == "0000" for match in matches if match) > len(cases) / 2


def _description(path: Path) -> tuple[list[str], dict[int, str]]:
    """The channels' names and the labels' names."""
    if not path.is_file():
        return [], {}
    try:
        content = read_json(path)
        channels = content.get("channel_names") or content.get("modality") or {}
        names = [re.sub(r"\W+", "_", str(channels[key]).lower()) for key in sorted(channels, key=int)]
        labels = {}
        for key, value in content.get("labels", {}).items():
            # nnU-Net 2 maps names to values, or to lists of them for regions; the Decathlon maps values to names.
            values = value if isinstance(value, list) else [value]
            if key.isdigit() and isinstance(value, str):
                labels[int(key)] = value
            elif len(values) == 1:
                labels[int(values[0])] = key
    except (ValueError, TypeError, AttributeError) as error:
        raise NeuroclError(f"{path} is not a Decathlon or nnU-Net description: {error}.") from None
    return [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names)], labels


def _cases(root: Path, names: list[str], channels: list[str], split_files: bool) -> Cohort:
    """Cases with one file for each channel, or one file for all."""
    cases: dict[str, dict[int, str]] = defaultdict(dict)
    for name in names:
        match = _CHANNEL_FILE.fullmatch(stem(name)) if split_files else None
        case, index = (match[1], int(match[2])) if match else (stem(name), 0)
        cases[case.rpartition("/")[2]][index] = f"{root}/{name}"
    count = max(map(max, cases.values())) + 1
    if not channels:
        channels = ["image"] if count == 1 else [f"channel_{index}" for index in range(count)]
    elif split_files and count != len(channels):
        raise NeuroclError(f"{root} has {count} files for a case, but the channels are {', '.join(channels)}.")
    rows, reasons = [], []
    for case, files in cases.items():
        by_channel = {f"path_{channels[index]}": path for index, path in files.items()} if count > 1 else {}
        rows.append({"path": files[min(files)], "subject": case} | by_channel)
        absent = [f"{case}_{index:04d}" for index in range(count) if index not in files]
        reasons.append(f"a channel's file is missing: {', '.join(absent)}" if absent else "")
    return Cohort(scan_table(rows), "the case names, a subject for each", tuple(channels)).without(reasons)


def list_scans(listing: Listing, options: Options, channels: Sequence[str]) -> Cohort:
    root, names = listing.root, listing.images
    if not (images := [name for name in names if name.startswith("imagesTr/")]):
        return _cases(root, names, list(channels), split_files=True)
    channels, label_names = _description(root / "dataset.json")
    labels = {stem(name.rpartition("/")[2]): f"{root}/{name}" for name in names if name.startswith("labelsTr/")}
    if not channels:
        try:
            read_header(root / images[0])
        except UnusableScan as error:
            if "4D" in error.reason:
                raise NeuroclError(f"{root} has 4D images, so it needs a dataset.json that names them.") from None
    numbered_cases = any(stem(name.rpartition("/")[2]) in labels for name in images)
    cohort = _cases(root, images, channels, _by_channel(images) and not numbered_cases)
    cohort = cohort.assign(segmentation=(labels.get(case, "") for case in cohort.scans["subject"]))
    if unlabelled := list(cohort.scans["segmentation"]).count(""):
        log.warning("%d of %d cases have no file in %s.", unlabelled, len(cohort.scans), root / "labelsTr")
    if others := sum(name.startswith("imagesTs/") for name in names):
        log.info("imagesTs (%d files) is passed over; give that folder to `neurocl predict`.", others)
    return replace(cohort, label_names=label_names)

"""Deciding what is done to each scan, before any voxel is read."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from neurocl.data.cohort import Cohort
from neurocl.data.images.framing import covering_grid
from neurocl.data.images.reader import UnusableScan
from neurocl.data.images.resampling import Grid
from neurocl.data.images.volumes import read_header
from neurocl.data.layouts.contrasts import as_separate_scans, complete_visits
from neurocl.data.layouts.masks import with_masks
from neurocl.data.options import Options, checked
from neurocl.data.prepare.conversion import ScanFiles
from neurocl.data.prepare.imitation import adapted, without_masks
from neurocl.data.preprocessing import Preprocessing, default_normalisation, standard_shape
from neurocl.errors import NeuroclError, nearest_choice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Plan:
    cohort: Cohort
    settings: Preprocessing

    def files(self) -> list[ScanFiles]:
        scans, blank = self.cohort.scans, [""] * len(self.cohort.scans)
        by_channel = [scans.get(f"path_{channel}", blank) for channel in self.settings.channels]
        columns = (scans.get(name, blank) for name in ("path", "mask", "segmentation", "path_anchor"))
        return [
            ScanFiles(tuple(paths) if any(paths) else (path,), mask, labels, anchor * (anchor != path))
            for path, mask, labels, anchor, *paths in zip(*columns, *by_channel, strict=True)
        ]


def estimated_bytes(files: list[ScanFiles], settings: Preprocessing) -> int:
    """Exact for a fixed shape; otherwise from the headers of up to 64 scans."""
    sizes = []
    for scan in files[:: 1 + len(files) // 64]:
        shape: tuple[int, ...] | None = settings.shape
        with suppress(UnusableScan):
            if shape is None:
                header = read_header(scan.first, len(settings.channels) // len(scan.images))
                shape = covering_grid(Grid(header.shape, header.affine), settings.spacing).shape
            sizes.append(math.prod(shape) * (2 * len(settings.channels) + bool(scan.segmentation)))
    return sum(sizes) * len(files) // max(1, len(sizes))


def _defaults(cohort: Cohort, options: Options) -> dict[str, Any]:
    segmented, spacing = cohort.has("segmentation"), options.spacing or 2.0
    methods = [default_normalisation(channel, segmented) for channel in cohort.channels]
    shape = None if (segmented and not options.registered) or options.crop_to else standard_shape(spacing)
    return {"spacing": spacing, "shape": shape, "channels": cohort.channels, "normalisation": methods}


def _with_options(base: dict[str, Any], options: Options, masked: bool) -> Preprocessing:
    methods = dict(zip(base["channels"], base["normalisation"], strict=True))
    for choice in options.normalise:
        channel, _, method = choice.lower().rpartition("=")
        if channel and channel not in methods:
            raise NeuroclError(f"--normalise {choice}: no channel {channel}. {nearest_choice(channel, methods)}")
        methods |= dict.fromkeys([channel] if channel else methods, method)
    given = {"spacing": options.spacing, "shape": options.shape, "crop_to": options.crop_to and options.crop_to.lower()}
    given |= {"registered": options.registered, "stripped": options.strip, "bias_corrected": options.bias_correct}
    given = {name: value for name, value in (given | {"allow_missing": options.allow_missing}).items() if value}
    masked = masked or options.strip or base.get("stripped", False)
    return checked(Preprocessing, base | given | {"normalisation": tuple(methods.values()), "brain_mask": masked})


def plan_work(cohort: Cohort, options: Options, like: Preprocessing | None) -> Plan:
    """The preprocessing is that of `like` or the defaults, and options override either."""
    if options.separate_contrasts:
        rests_on_first = options.registered or options.strip or (like and (like.registered or like.stripped))
        cohort = as_separate_scans(complete_visits(cohort, allow_missing=True), bool(rests_on_first))
    if options.allow_missing and len(cohort.channels) == 1:
        raise NeuroclError("--allow-missing is for scans of several channels, and these have one. Drop it.")
    if options.strip and (options.masks or options.brain_mask):
        raise NeuroclError("--strip makes the masks that --masks or --brain-mask would give. Drop one.")
    if options.strip or (like and not (options.masks or options.brain_mask)):
        cohort = without_masks(cohort)
    cohort = with_masks(cohort, options.masks, options.brain_mask)
    if like is None:
        settings = _with_options(_defaults(cohort, options), options, cohort.has("mask"))
    else:
        cohort, like = adapted(cohort, like)
        settings = _with_options(like.model_dump(), options, cohort.has("mask"))
        if changes := settings.differences(like):
            message = "Your options override --like, so the store differs from %s: %s."
            log.warning(message, options.like, "; ".join(changes))
    return Plan(complete_visits(cohort, settings.allow_missing), settings)

"""Preparing scans as those of a model, or of another store, were."""

import logging
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from neurocl.config.text import read_json
from neurocl.data.cohort import Cohort
from neurocl.data.layouts.contrasts import first_paths
from neurocl.data.preprocessing import Preprocessing, default_normalisation, modality_of, window_of
from neurocl.data.store.index import is_store, read_index
from neurocl.errors import NeuroclError
from neurocl.storage.checkpoint import list_checkpoints

log = logging.getLogger(__name__)


def read_preprocessing(path: Path) -> Preprocessing:
    """Of a store, an export, a checkpoint or a run. Only JSON is read, so none of a model's code is imported."""
    if is_store(path):
        return read_index(path).preprocessing
    for file in (path / "config.json", path / "state.json", *(c.path / "state.json" for c in list_checkpoints(path))):
        with suppress(OSError, ValueError, KeyError, AttributeError):
            content = read_json(file)
            return Preprocessing.model_validate(content.get("card", content)["preprocessing"])
    raise NeuroclError(f"--like {path} is not a store, an export, a checkpoint or a run with a readable checkpoint.")


def without_masks(cohort: Cohort) -> Cohort:
    if cohort.has("mask"):
        log.info("The `mask` column is not used, because the scans to match were not masked, or --strip makes masks.")
    return replace(cohort, scans=cohort.scans.drop(columns="mask", errors="ignore"))


def with_channels(cohort: Cohort, wanted: tuple[str, ...], allow_missing: bool = False) -> Cohort:
    """Only the `wanted` channels, in that order. A lone channel passes for any other, but not in silence."""
    found = cohort.channels
    if allow_missing and set(found) < set(wanted):
        absent = {f"path_{name}": [""] * len(cohort.scans) for name in wanted if name not in found}
        cohort = cohort.assign(**absent, **({f"path_{found[0]}": cohort.scans["path"]} if len(found) == 1 else {}))
    if len(found) == len(wanted) == 1:
        if found != wanted and "image" not in found + wanted:
            log.warning("The channel %s is prepared as %s was.", *found, *wanted)
    elif all(f"path_{channel}" in cohort.scans for channel in wanted):
        if unused := [channel for channel in found if channel not in wanted]:
            log.info("These channels are not used: %s.", ", ".join(unused))
        cohort = cohort.assign(path=first_paths(cohort.scans, wanted))
    elif found != wanted:
        raise NeuroclError(
            f"The channels {', '.join(wanted)} are needed, and the scans have {', '.join(found)}. "
            f"Give a manifest with {', '.join(f'path_{channel}' for channel in wanted)}."
        )
    return replace(cohort, channels=wanted)


def adapted(cohort: Cohort, like: Preprocessing) -> tuple[Cohort, Preprocessing]:
    """Both with the same channels. Weights for one channel can start a model with several, so those are all kept."""
    if len(like.channels) > 1 or cohort.channels == ("image",):
        return with_channels(cohort, like.channels, like.allow_missing), like
    [name], [method] = like.channels, like.normalisation
    modality = "CT" if window_of(method) and name == "image" else modality_of(name)
    alike = [channel for channel in cohort.channels if modality_of(channel) == modality]
    if not alike:
        alike = list(cohort.channels) if len(cohort.channels) == 1 else []
        log.warning("--like has one %s channel and the scans have none. Check the normalisation below.", modality)
    elif len(cohort.channels) > 1:
        log.info("--like has one channel; its %s applies to each %s channel: %s.", method, modality, ", ".join(alike))
    methods = [method if c in alike else default_normalisation(c, cohort.has("segmentation")) for c in cohort.channels]
    crop_to = like.crop_to and (name if name in alike else (alike or cohort.channels)[0])
    changes = {"channels": cohort.channels, "normalisation": tuple(methods), "crop_to": crop_to}
    return cohort, like.model_copy(update=changes)

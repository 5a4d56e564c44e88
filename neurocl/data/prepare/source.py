"""The input of a trained model: a store that fits it, or raw scans prepared as its own were."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neurocl.data.layouts.contrasts import complete_visits
from neurocl.data.layouts.discovery import read_source
from neurocl.data.layouts.masks import with_masks
from neurocl.data.options import Options
from neurocl.data.prepare import audit
from neurocl.data.prepare.decoding import decode
from neurocl.data.prepare.imitation import with_channels, without_masks
from neurocl.data.prepare.planning import Plan
from neurocl.data.prepare.publishing import publish
from neurocl.data.preprocessing import Preprocessing
from neurocl.data.store import Store, is_store
from neurocl.data.store.index import FrozenSplits
from neurocl.errors import NeuroclError
from neurocl.storage.scratch import scratch_folder

log = logging.getLogger(__name__)


def require_preprocessing(store: Store, wanted: Preprocessing) -> None:
    found = store.preprocessing
    if len(found.channels) == len(wanted.channels) == 1:
        # A lone channel cannot be mistaken for another, whatever it is called.
        found = found.model_copy(update={"channels": wanted.channels, "crop_to": found.crop_to and wanted.channels[0]})
    if wanted.allow_missing or not any(
        "missing" in store.record(row) for row in range(len(store) * found.allow_missing)
    ):
        found = found.model_copy(update={"allow_missing": wanted.allow_missing})
    if differences := found.differences(wanted):
        raise NeuroclError(
            f"The store {store.path} was not prepared as the model's scans were. Store against model: "
            f"{'; '.join(differences)}. Give the raw scans, or prepare them with --like MODEL."
        )


def _plan(source: Path, settings: Preprocessing, masks: Path | None) -> Plan:
    needs_masks = settings.brain_mask and not settings.stripped
    cohort = read_source(source, Options(brain_mask=needs_masks), settings.channels)
    # One file for each scan may hold all the channels, in four dimensions.
    if len(cohort.channels) > 1 or len(settings.channels) == 1 or cohort.channels[0] in settings.channels:
        cohort = complete_visits(
            with_channels(cohort, settings.channels, settings.allow_missing), settings.allow_missing
        )
    if masks and not settings.brain_mask:
        log.warning("The masks are not used, because the model was trained without them.")
    is_masked = needs_masks or (masks and settings.brain_mask)
    return Plan(with_masks(cohort, masks, required=True) if is_masked else without_masks(cohort), settings)


@contextmanager
def open_source(
    source: Path | str, preprocessing: Preprocessing, masks: Path | None = None, usual: list[list[float]] | None = None
) -> Iterator[Store]:
    """Raw scans go into a temporary store under $TMPDIR. Their split is `test` unless a manifest gives another.

    `usual` are the bounds, from a model's card, of scans like its own.
    """
    with _opened(Path(source), preprocessing, masks) as store:
        if usual:
            audit.warn_if_unlike(store, usual)
        yield store


@contextmanager
def _opened(source: Path, preprocessing: Preprocessing, masks: Path | None) -> Iterator[Store]:
    if is_store(source):
        store = Store(source)
        require_preprocessing(store, preprocessing)
        yield store
        return
    plan = _plan(source, preprocessing, masks)
    with scratch_folder() as folder:
        decoded = decode(plan, folder)
        cohort = decoded.cohort
        if cohort.scans.empty:
            columns = ", ".join(f"path_{channel}" for channel in preprocessing.channels)
            hint = f" The model has several channels: give a manifest with {columns}." * ("," in columns)
            raise NeuroclError(f"No scan in {source} is usable.{hint}{audit.listed(cohort.excluded)}")
        for path, reason in cohort.excluded:
            log.warning("%s is left out: %s", path, reason)
        audit.warn_of_doubts(decoded, among_themselves=False)
        splits = [split if split in ("train", "val") else "test" for split in cohort.scans["split"]]
        yield publish(folder, decoded, splits, FrozenSplits(subjects={}, drawn_by=[]))

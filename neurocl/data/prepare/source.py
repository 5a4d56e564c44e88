"""The input of a trained model: a store that fits it, or raw scans prepared as its own were."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from neurocl.data.cohort import Cohort
from neurocl.data.layouts.discovery import attach_masks, read_source
from neurocl.data.options import Options
from neurocl.data.prepare import audit, decoding
from neurocl.data.prepare.publishing import publish
from neurocl.data.preprocessing import Preprocessing
from neurocl.data.store import SHARDS, Store, is_store
from neurocl.data.store.shards import Shards
from neurocl.errors import NeuroclError

log = logging.getLogger(__name__)


def require_preprocessing(store: Store, wanted: Preprocessing) -> None:
    found = store.preprocessing
    if len(found.channels) == len(wanted.channels) == 1:
        # A lone channel cannot be mistaken for another, whatever it is called.
        found = found.model_copy(update={"channels": wanted.channels, "crop_to": found.crop_to and wanted.channels[0]})
    if differences := found.differences(wanted):
        raise NeuroclError(
            f"The store {store.path} was not prepared as the model's scans were. Store against model: "
            f"{'; '.join(differences)}. Give the raw scans, or prepare them with the model's options."
        )


def _find(source: Path, settings: Preprocessing, masks: Path | None) -> Cohort:
    cohort = read_source(source, Options(brain_mask=settings.brain_mask), settings.channels)
    by_channel = [name for name in cohort.scans.columns if name.startswith("path_")]
    if len(cohort.channels) > 1 and not set(settings.channels) <= set(cohort.channels):
        wanted = ", ".join(f"path_{channel}" for channel in settings.channels)
        raise NeuroclError(f"The model needs {wanted}, and {source} has {', '.join(by_channel or cohort.channels)}.")
    if len(cohort.channels) > 1 and by_channel:
        cohort.scans["path"] = cohort.scans[f"path_{settings.channels[0]}"]
    elif len(cohort.channels) > 1 and cohort.channels != settings.channels:
        raise NeuroclError(f"The model needs the channels {settings.channels}, and {source} has {cohort.channels}.")
    if (
        len(names := {*cohort.channels, *settings.channels} - {"image"})
        == len(cohort.channels + settings.channels)
        == 2
    ):
        log.warning("The model and %s name their channel differently: %s.", source, " and ".join(sorted(names)))
    if settings.brain_mask:
        attach_masks(cohort, masks, required=True)
    else:
        cohort.scans = cohort.scans.drop(columns="mask", errors="ignore")
        if masks:
            log.warning("The masks are not used, because the model was trained without them.")
    return cohort


@contextmanager
def open_source(source: Path, preprocessing: Preprocessing, masks: Path | None = None) -> Iterator[Store]:
    """Raw scans go into a temporary store under $TMPDIR. Their split is `test` unless a manifest gives another."""
    source = Path(source)
    if is_store(source):
        store = Store(source)
        require_preprocessing(store, preprocessing)
        yield store
        return
    cohort = _find(source, preprocessing, masks)
    with tempfile.TemporaryDirectory(prefix="neurocl-", ignore_cleanup_errors=True) as folder:
        shards = Shards(Path(folder) / SHARDS, {})
        places, _ = decoding.fill(shards, cohort, preprocessing, {}, workers=None)
        if not places:
            columns = ", ".join(f"path_{channel}" for channel in preprocessing.channels)
            hint = f" The model has several channels: give a manifest with {columns}." * ("," in columns)
            raise NeuroclError(f"No scan in {source} is usable.{hint}{audit.listed(cohort.excluded)}")
        for path, reason in cohort.excluded:
            log.warning("%s is left out: %s", path, reason)
        audit.warn_of_doubts(cohort.scans["path"], map(shards.record, places))
        cohort.scans["split"] = [split if split in ("train", "val") else "test" for split in cohort.scans["split"]]
        publish(Path(folder), cohort, preprocessing, shards, places, {})
        yield Store(folder)

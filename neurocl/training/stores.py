"""Open a run's store: as given, copied to the node's own disk, or made of synthetic scans."""

import logging
import os
import shutil
from pathlib import Path

from neurocl.config.settings import Settings
from neurocl.data.store import Store, open_store
from neurocl.distributed.ranks import on_leaders
from neurocl.errors import NeuroclError

log = logging.getLogger(__name__)


def make_synthetic_store(folder: Path) -> Path:
    from neurocl.data.prepare import prepare
    from neurocl.data.synthetic import write_cohort

    manifest = write_cohort(folder / "scans", subjects=160)
    prepare([manifest], folder / "store", spacing=6.0, shape=(32, 40, 32))
    return folder / "store"


def _stage(store: Store, folder: str) -> Path:
    if "$" in (expanded := os.path.expandvars(folder)):
        raise NeuroclError(f"data.stage_to={folder} names a variable that is not set on this node.")
    copy = Path(expanded).expanduser() / f"neurocl-store-{store.fingerprint[:16]}"

    def copy_store() -> None:
        def update(source: str, target: str) -> None:
            # A job that ran here before may have left the file. The time is copied last, so it marks a whole one.
            old, new = Path(target), Path(source).stat()
            if not old.exists() or (old.stat().st_size, int(old.stat().st_mtime)) != (new.st_size, int(new.st_mtime)):
                partial = old.with_name(f".{old.name}.{os.getpid()}")
                try:
                    Path(shutil.copy2(source, partial)).replace(old)
                finally:
                    partial.unlink(missing_ok=True)

        log.info("Copying the store to %s.", copy)
        shutil.copytree(store.path, copy, ignore=shutil.ignore_patterns(".*"), copy_function=update, dirs_exist_ok=True)

    on_leaders(copy_store, leads=os.environ.get("LOCAL_RANK", "0") == "0")
    return copy


def open_run_store(settings: Settings) -> Store:
    path = settings.data.store
    if path is None:
        log.info("No data.store given: training on a synthetic cohort.")
        path = on_leaders(lambda: make_synthetic_store(settings.run.dir / "synthetic"))
    store = open_store(path)
    return open_store(_stage(store, settings.data.stage_to)) if settings.data.stage_to else store

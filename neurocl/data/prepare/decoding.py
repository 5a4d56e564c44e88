"""Filling the shards in parallel with the scans that are not in them yet."""

import hashlib
import logging
import os
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TypeVar

import pandas as pd
from rich.filesize import decimal
from threadpoolctl import threadpool_limits

from neurocl.data.cohort import Cohort, scan_table
from neurocl.data.images.reader import UnusableScan
from neurocl.data.images.volumes import read_header, reader_for
from neurocl.data.prepare.conversion import Converted, ScanFiles, convert
from neurocl.data.prepare.planning import Plan, estimated_bytes
from neurocl.data.preprocessing import Preprocessing
from neurocl.data.store.index import Index, Place, checksum
from neurocl.data.store.shards import Shards
from neurocl.errors import NeuroclError, counted, some
from neurocl.system.cores import allowed_cores
from neurocl.system.extras import require_extra
from neurocl.system.progress import track

log = logging.getLogger(__name__)

# Raise it when `convert` gives other voxels, so that a store is never part old and part new.
CONVERSION_VERSION = 1
MAX_DEFAULT_WORKERS = 16
_MOST_SAMPLED_BYTES = 1 << 29

T = TypeVar("T")


@dataclass(frozen=True)
class Decoded:
    """The usable scans of a plan, each with a place in the shards."""

    cohort: Cohort
    settings: Preprocessing
    shards: Shards
    places: list[Place]
    stamps: list[str]
    digests: list[str]


def _on_disk(scan: ScanFiles) -> list[Path]:
    names = filter(None, (*scan.images, scan.mask, scan.segmentation, scan.anchor))
    return [path for name in names for path in reader_for(name).files_of(Path(name))]


def _stamp(scan: ScanFiles) -> str:
    """Changes whenever a file may have. A scan with a new stamp is hashed, and decoded only if its bytes are new."""
    try:
        states = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, _on_disk(scan))]
    except (OSError, ValueError, UnusableScan):
        return ""
    return checksum(repr((scan, states)).replace(", anchor=''", "").encode())


def _file_hash(scan: ScanFiles) -> str:
    digests = [repr((len(scan.images), bool(scan.mask), bool(scan.segmentation)))]
    if scan.anchor or not all(scan.images):
        digests.append(repr([bool(path) for path in (*scan.images, scan.anchor)]))
    for path in _on_disk(scan):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return checksum("".join(digests).encode())


def _hash_if_readable(scan: ScanFiles) -> str:
    with suppress(OSError, ValueError, UnusableScan):
        if all(path.is_file() and path.stat().st_size < _MOST_SAMPLED_BYTES for path in _on_disk(scan)):
            return _file_hash(scan)
    return ""


def _is_reachable(scan: ScanFiles) -> bool:
    try:
        return all(os.access(path, os.R_OK) and path.stat().st_size for path in _on_disk(scan))
    except (OSError, ValueError, UnusableScan):
        return False


def _keep_unreachable(
    plan: Plan, earlier: Index, whole: set[Place], places: list[Place | None], stamps: list[str]
) -> None:
    """Give the listed scans whose files are away the places and stamps that they had."""
    files, kept = plan.files(), []
    before = Plan(Cohort(scan_table(pd.DataFrame(earlier.scans, dtype=object)), ""), plan.settings).files()
    stored = dict(zip(before, zip(earlier.places, earlier.stamp, strict=True), strict=True))
    for row, scan in enumerate(files):
        if places[row] is None and scan in stored and stored[scan][0] in whole and not _is_reachable(scan):
            places[row], stamps[row] = stored[scan]
            kept.append(scan.first)
    if kept:
        log.warning(
            "The sources of %s cannot be reached, so they are kept as stored: %s. To drop one, stop listing it.",
            *(counted(len(kept), "scan"), some(kept, 3)),
        )


def _against_declaration(path: str, found: list[int], declared: frozenset[int], ignored: int | None) -> str:
    if ignored in found:
        return f"{path}: has nnU-Net's `ignore` label ({ignored}); neurocl cannot learn from partly labelled volumes"
    if others := sorted(set(found) - declared):
        return f"{path}: has the value {some(others)}, and dataset.json declares only {some(sorted(declared), 8)}"
    return ""


def _in_parallel(work: Callable[[int], T], rows: list[int], workers: int) -> Iterator[T]:
    """Threads, since zlib, NumPy and SciPy release the interpreter's lock. Few results wait, so memory stays flat."""
    pool = ThreadPoolExecutor(workers)
    waiting: deque[Future[T]] = deque()
    try:
        with threadpool_limits(1):
            for row in rows:
                waiting.append(pool.submit(work, row))
                if len(waiting) > 2 * workers:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def decode(
    plan: Plan, out: Path, earlier: Index | None = None, workers: int | None = None, check_all: bool = False
) -> Decoded:
    if plan.settings.registered or plan.settings.stripped or plan.settings.bias_corrected:
        require_extra("raw", "Registering, stripping or bias-correcting scans")
    settings, files, shards = plan.settings, plan.files(), Shards(out, earlier)
    recipe = checksum(f"{CONVERSION_VERSION}{settings.model_dump_json(exclude={'allow_missing'})}".encode())
    by_stamp, by_hash = {}, {}
    for place, record in shards.survivors(recipe, check_all):
        by_stamp[record["stamp"]] = by_hash[record["files"]] = place
    whole = set(by_stamp.values())
    if earlier:
        by_stamp |= {stamp: place for stamp, place in zip(earlier.stamp, earlier.places, strict=True) if place in whole}
    stamps = [_stamp(scan) for scan in files]
    places = [by_stamp.get(stamp) if stamp else None for stamp in stamps]
    if earlier and None in places:
        _keep_unreachable(plan, earlier, whole, places, stamps)
    pending = [row for row, place in enumerate(places) if place is None]
    if pending:
        # A file with the bytes of a stored scan has only moved. A sample says how many have.
        sample = pending[:: 1 + len(pending) // 64] if whole else []
        moved = sum(_hash_if_readable(files[row]) in by_hash for row in sample) * len(pending) // max(len(sample), 1)
        new = [row for row in pending[moved:] if stamps[row]]
        needed, free = estimated_bytes([files[row] for row in new], settings), shutil.disk_usage(out).free
        scans = counted(len(pending), "scan")
        log.info("Reading %s; about %s will be written (%s free).", scans, decimal(needed), decimal(free))
        if needed > free:
            raise NeuroclError(
                f"{out} needs about {decimal(needed)} and its disk has {decimal(free)} free. "
                "Choose another --out, a larger --spacing or a smaller --shape."
            )

    def work(row: int) -> Place | Converted | UnusableScan:
        scan = files[row]
        try:
            # The headers go first, so that a huge file is refused before it is hashed.
            for path in filter(None, scan.images):
                read_header(path, len(settings.channels) // len(scan.images))
            for path in filter(None, (scan.mask, scan.segmentation)):
                read_header(path)
            if (file_hash := _file_hash(scan)) in by_hash:
                return by_hash[file_hash]
            content, facts = convert(scan, settings)
        except UnusableScan as error:
            return UnusableScan(error.path, error.reason)  # without the traceback, which holds the arrays
        except OSError as error:
            return UnusableScan(error.filename or scan.first, f"cannot be read: {error.strerror}")
        except MemoryError:
            raise NeuroclError(f"Out of memory at {scan.first}. Run again with fewer --workers.") from None
        keys = {"recipe": recipe, "stamp": stamps[row], "files": file_hash, "checksum": checksum(content)}
        return Converted(content, facts | keys)

    reasons, decoded = [""] * len(files), 0
    results = _in_parallel(work, pending, workers or min(allowed_cores(), MAX_DEFAULT_WORKERS))
    for result, row in zip(track(results, "scan", len(pending)), pending, strict=True):
        if isinstance(result, UnusableScan):
            own = result.path == files[row].first
            reasons[row] = result.reason if own else f"{result.path}: {result.reason}"
        elif isinstance(result, Converted):
            places[row], decoded = shards.append(*result), decoded + 1
        else:
            places[row] = result
    for row, stored in enumerate(places):
        if stored and (declared := plan.cohort.declared.get(files[row].segmentation)):
            reasons[row] = _against_declaration(
                files[row].segmentation, shards.record(stored)["label_values"], *declared
            )
            places[row] = None if reasons[row] else stored
    kept, stamps = [place for place in places if place], list(compress(stamps, places))
    if (reused := len(kept) - decoded) > 0:
        log.info("%d scans were in the store already; %d are new or changed.", reused, decoded)
    digests = [shards.record(place)["digest"] for place in kept]
    return Decoded(plan.cohort.without(reasons), settings, shards, kept, stamps, digests)

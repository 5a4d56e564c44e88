"""Filling the shards in parallel with the scans that are not in them yet."""

import hashlib
import logging
import math
import shutil
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rich.filesize import decimal
from threadpoolctl import threadpool_limits

from neurocl.data.cohort import Cohort
from neurocl.data.images.framing import covering_grid
from neurocl.data.images.resampling import Grid
from neurocl.data.images.volumes import UnusableScan, files_of, read_header
from neurocl.data.prepare.conversion import Converted, ScanFiles, convert
from neurocl.data.preprocessing import Preprocessing
from neurocl.data.store import checksum
from neurocl.data.store.shards import Place, Shards
from neurocl.errors import NeuroclError
from neurocl.system.cores import allowed_cores
from neurocl.system.progress import track

log = logging.getLogger(__name__)

# Raise it when `convert` gives other voxels, so that a store is never part old and part new.
CONVERSION_VERSION = 1
MAX_DEFAULT_WORKERS = 16

T = TypeVar("T")


def scan_files(cohort: Cohort, settings: Preprocessing) -> list[ScanFiles]:
    scans, blank = cohort.scans, [""] * len(cohort.scans)
    by_channel = [scans.get(f"path_{channel}", blank) for channel in settings.channels]
    masks = scans.get("mask", blank) if settings.brain_mask else blank
    rows = zip(scans["path"], masks, scans.get("segmentation", blank), *by_channel, strict=True)
    return [ScanFiles(tuple(paths) if all(paths) else (path,), mask, labels) for path, mask, labels, *paths in rows]


def estimated_bytes(files: list[ScanFiles], settings: Preprocessing) -> int:
    """Exact for a fixed shape; otherwise from the headers of up to 64 scans."""
    sizes = []
    for scan in files[:: 1 + len(files) // 64]:
        shape: tuple[int, ...] | None = settings.shape
        with suppress(UnusableScan):
            if shape is None:
                header = read_header(scan.images[0], len(settings.channels) // len(scan.images))
                shape = covering_grid(Grid(header.shape, header.affine), settings.spacing).shape
            sizes.append(math.prod(shape) * (2 * len(settings.channels) + bool(scan.segmentation)))
    return sum(sizes) * len(files) // max(1, len(sizes))


def _on_disk(scan: ScanFiles) -> list[Path]:
    paths = []
    for name in filter(None, (*scan.images, scan.mask, scan.segmentation)):
        header, image = files_of(name)
        paths += [header] if header == image else [header, image, *filter(Path.is_file, [header.with_suffix(".mat")])]
    return paths


def _stamp(scan: ScanFiles) -> str:
    """Changes whenever a file may have. A scan with a new stamp is hashed, and decoded only if its bytes are new."""
    try:
        states = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, _on_disk(scan))]
    except (OSError, ValueError, UnusableScan):
        return ""
    return checksum(repr((scan, states)).encode())


def _file_hash(scan: ScanFiles) -> str:
    digests = [repr((len(scan.images), bool(scan.mask), bool(scan.segmentation)))]
    for path in _on_disk(scan):
        with path.open("rb") as file:
            digests.append(hashlib.file_digest(file, "sha256").hexdigest())
    return checksum("".join(digests).encode())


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


def fill(
    shards: Shards, cohort: Cohort, settings: Preprocessing, earlier: dict[str, Any], workers: int | None
) -> tuple[list[Place], list[str]]:
    """The place and the stamp of each usable scan. The others move to `cohort.excluded`."""
    recipe = checksum(f"{CONVERSION_VERSION}{settings.model_dump_json()}".encode())
    by_stamp, by_hash = {}, {}
    for place, record in shards.survivors(recipe):
        by_stamp[record["stamp"]] = by_hash[record["files"]] = place
    whole = set(by_stamp.values())
    for stamp, *spot in zip(*(earlier.get(key, ()) for key in ("stamp", "shard", "line")), strict=True):
        if (place := (spot[0], spot[1])) in whole:
            by_stamp[stamp] = place
    files = scan_files(cohort, settings)
    stamps = [_stamp(scan) for scan in files]
    places = [by_stamp.get(stamp) if stamp else None for stamp in stamps]
    pending = [row for row, place in enumerate(places) if place is None]
    if pending:
        # Stored scans that nothing has claimed have probably just moved.
        new = pending[len(whole - set(places)) :]
        needed, free = estimated_bytes([files[row] for row in new], settings), shutil.disk_usage(shards.folder).free
        log.info("Reading %d scans; about %s will be written (%s free).", len(pending), decimal(needed), decimal(free))
        if needed > free:
            raise NeuroclError(
                f"{shards.folder.parent} needs about {decimal(needed)} and its disk has {decimal(free)} free. "
                "Choose another --out, a larger --spacing or a smaller --shape."
            )

    def work(row: int) -> Place | Converted | UnusableScan:
        scan = files[row]
        try:
            # The headers go first, so that a huge file is refused before it is hashed.
            for path in scan.images:
                read_header(path, len(settings.channels) // len(scan.images))
            for path in filter(None, (scan.mask, scan.segmentation)):
                read_header(path)
            if (file_hash := _file_hash(scan)) in by_hash:
                return by_hash[file_hash]
            content, facts = convert(scan, settings)
        except UnusableScan as error:
            return UnusableScan(error.path, error.reason)  # without the traceback, which holds the arrays
        except OSError as error:
            return UnusableScan(error.filename or scan.images[0], f"cannot be read: {error.strerror}")
        except MemoryError:
            raise NeuroclError(f"Out of memory at {scan.images[0]}. Run again with fewer --workers.") from None
        keys = {"recipe": recipe, "stamp": stamps[row], "files": file_hash, "checksum": checksum(content)}
        return Converted(content, facts | keys)

    reasons, decoded = [""] * len(files), 0
    results = _in_parallel(work, pending, workers or min(allowed_cores(), MAX_DEFAULT_WORKERS))
    for result, row in zip(track(results, "scan", len(pending)), pending, strict=True):
        if isinstance(result, UnusableScan):
            own = result.path == files[row].images[0]
            reasons[row] = result.reason if own else f"{result.path}: {result.reason}"
        elif isinstance(result, Converted):
            places[row], decoded = shards.append(*result), decoded + 1
        else:
            places[row] = result
    cohort.leave_out(reasons)
    if reused := len(cohort.scans) - decoded:
        log.info("%d scans were in the store already; %d are new or changed.", reused, decoded)
    return [place for place in places if place], [stamp for stamp, place in zip(stamps, places, strict=True) if place]

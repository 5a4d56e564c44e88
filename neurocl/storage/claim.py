"""One writer per folder, across hosts, without `flock`, which many cluster file systems refuse or keep node-local."""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from neurocl.errors import NeuroclError

log = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 60.0


def _claims(folder: Path) -> list[Path]:
    return sorted(folder.glob(".claim-*"))


def _process_table() -> int | None:
    """Two containers may share a host name and yet not see each other's processes."""
    try:
        return Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return None


def _age(pid: int) -> float:
    """When the process began, in seconds since boot: tells it from a later one with the same number."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def _beats(path: Path, wait: bool) -> bool:
    def last_beat() -> float:
        # Opening the file makes NFS refresh its cached attributes.
        with path.open() as file:
            return os.fstat(file.fileno()).st_mtime

    first = last_beat()
    silence_left = SILENCE_SECONDS - (time.time() - first)
    if not wait:
        return silence_left > 0
    # The hosts' clocks may differ, so always listen for a few beats, and never for longer than the whole silence.
    patience = min(max(silence_left, 3 * HEARTBEAT_SECONDS), SILENCE_SECONDS)
    log.info("%s was claimed on another host. Listening up to %.0f s for a sign of life.", path.parent, patience)
    until = time.monotonic() + patience
    while last_beat() == first:
        if time.monotonic() > until:
            return False
        time.sleep(HEARTBEAT_SECONDS / 5)
    return True


def _living_owner(path: Path, wait: bool) -> str | None:
    try:
        try:
            owner = json.loads(path.read_text())
        except ValueError:
            # Its owner is writing it this instant, or was killed while doing so.
            time.sleep(1)
            owner = json.loads(path.read_text())
        if (owner["host"], owner.get("table")) == (socket.gethostname(), _process_table()):
            alive = psutil.Process(owner["pid"]).status() != psutil.STATUS_ZOMBIE
            alive = alive and abs(_age(owner["pid"]) - owner["began"]) < 2
        else:
            alive = _beats(path, wait)
    except (FileNotFoundError, ValueError, psutil.NoSuchProcess):
        return None
    return f"process {owner['pid']} on {owner['host']}" if alive else None


def owner_of(folder: Path) -> str | None:
    """Who works in the folder now, in words. A job on another host counts as alive for a minute after its last sign."""
    claims = _claims(folder)
    return _living_owner(claims[-1], wait=False) if claims else None


def is_frozen(folder: Path) -> bool:
    """Of a folder that has an owner: whether it is stopped, or its heartbeat has been silent for a minute."""
    with suppress(OSError, IndexError, ValueError, psutil.Error):
        owner = json.loads((path := _claims(folder)[-1]).read_text())
        is_here = (owner["host"], owner.get("table")) == (socket.gethostname(), _process_table())
        return not _beats(path, False) or (is_here and psutil.Process(owner["pid"]).status() == psutil.STATUS_STOPPED)
    return False


def _beat(path: Path, released: threading.Event) -> None:
    while not released.wait(HEARTBEAT_SECONDS):
        with suppress(OSError):
            if not path.exists() and _claims(path.parent) and not released.is_set():
                # This process was frozen for so long that it was taken for dead. It must not write another byte.
                log.error("Another job has taken over %s, so this one ends.", path.parent)
                os._exit(1)
            os.utime(path)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder, or raise if a living process does."""
    earlier = _claims(folder)
    if earlier and (owner := _living_owner(earlier[-1], wait=True)):
        raise NeuroclError(f"{folder} is in use by {owner}. Wait for it to end, or choose another folder.")
    # Two jobs that find the same dead claim race for the same next number, and only one can create it.
    path = folder / f".claim-{int(earlier[-1].name.rpartition('-')[2]) + 1 if earlier else 0:06d}"
    taken = NeuroclError(f"{folder} is in use by a job that has just started. Choose another folder.")
    me = {"host": socket.gethostname(), "table": _process_table(), "pid": os.getpid(), "began": _age(os.getpid())}
    try:
        with path.open("x") as file:
            json.dump(me, file)
    except FileExistsError:
        raise taken from None
    released = threading.Event()
    try:
        threading.Thread(target=_beat, args=(path, released), daemon=True).start()
        # If the last owner left while this job looked, a third may have begun under a lower number.
        for other in set(_claims(folder)) - {path}:
            if _living_owner(other, wait=False) and _living_owner(other, wait=True):
                raise taken
            other.unlink(missing_ok=True)
        yield
    finally:
        released.set()
        path.unlink(missing_ok=True)

"""One writer per folder, across hosts, without `flock`, which many cluster file systems refuse or keep node-local."""

import json
import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from neurocl.errors import NeuroclError

HEARTBEAT_SECONDS = 5.0
SILENCE_SECONDS = 60.0


def _claims(folder: Path) -> list[Path]:
    return sorted(folder.glob(".claim-*"))


def _age(pid: int) -> float:
    """When the process began, in seconds since boot: tells it from a later one with the same number."""
    return psutil.Process(pid).create_time() - psutil.boot_time()


def _beats(path: Path, wait: bool) -> bool:
    def last_beat() -> float:
        # Opening the file makes NFS refresh its cached attributes.
        with path.open() as file:
            return os.fstat(file.fileno()).st_mtime

    first = last_beat()
    while time.time() - first < SILENCE_SECONDS:
        if not wait or last_beat() != first:
            return True
        time.sleep(HEARTBEAT_SECONDS / 5)
    return False


def _living_owner(path: Path, wait: bool) -> str | None:
    try:
        try:
            owner = json.loads(path.read_text())
        except ValueError:
            # Its owner is writing it this instant, or was killed while doing so.
            time.sleep(1)
            owner = json.loads(path.read_text())
        if owner["host"] == socket.gethostname():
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


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Hold the folder, or raise if a living process does."""
    earlier = _claims(folder)
    if earlier and (owner := _living_owner(earlier[-1], wait=True)):
        raise NeuroclError(f"{folder} is in use by {owner}. Wait for it to end, or choose another folder.")
    # Two jobs that find the same dead claim race for the same next number, and only one can create it.
    path = folder / f".claim-{int(earlier[-1].name.rpartition('-')[2]) + 1 if earlier else 0:06d}"
    try:
        with path.open("x") as file:
            json.dump({"host": socket.gethostname(), "pid": os.getpid(), "began": _age(os.getpid())}, file)
    except FileExistsError:
        raise NeuroclError(f"{folder} is in use by a job that has just started. Choose another folder.") from None
    released = threading.Event()

    def beat() -> None:
        while not released.wait(HEARTBEAT_SECONDS):
            with suppress(OSError):
                os.utime(path)

    threading.Thread(target=beat, daemon=True).start()
    try:
        for dead in earlier:
            dead.unlink(missing_ok=True)
        yield
    finally:
        released.set()
        path.unlink(missing_ok=True)

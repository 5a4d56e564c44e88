"""The files through which ranks that make no progress speak to each other, to `status` and to the batch script."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

# After this many hangs with no new checkpoint between them, a run is not requeued.
MOST_HANGS = 3
# The share of its limit after which a wait is noted, and shown as a stall.
SUSPECT = 1 / 12
_FRESH_SECONDS = 60


class Note(NamedTuple):
    """`idle` is the time since the rank's last sign of progress, and `limit` the most that it may be."""

    phase: str
    idle: float
    limit: float
    collectives: int
    stack: str
    time: float


def note_file(run: Path, rank: int) -> Path:
    return run / f".waiting-{rank}"


def read_notes(run: Path) -> dict[int, Note]:
    notes = {}
    for path in run.glob(".waiting-*"):
        with suppress(OSError, ValueError, TypeError):
            notes[int(path.name.rpartition("-")[2])] = Note(*json.loads(path.read_bytes()))
    return notes


def remove_notes(run: Path) -> None:
    for path in run.glob(".waiting-*"):
        path.unlink(missing_ok=True)


def stall(run: Path) -> Note | None:
    """Of a job that is alive: the note of the rank that moved last, if even that was suspiciously long ago."""
    notes = [note for note in read_notes(run).values() if time.time() - note.time < _FRESH_SECONDS]
    if not notes:
        return None
    latest = min(notes, key=lambda note: note.idle)._replace(limit=max(note.limit for note in notes))
    return latest if latest.idle >= SUSPECT * latest.limit else None


def hang_reports(run: Path, checkpoint: str | None) -> list[Path]:
    """Of the hangs since this checkpoint was saved."""
    return sorted(run.glob(f"hang-{checkpoint or 'start'}-[0-9]*.txt"))

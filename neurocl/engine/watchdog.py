"""Ends a job in which no rank makes progress, and says which one is stuck and where. Each rank has its own thread."""

import faulthandler
import json
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from neurocl.config.durations import clock
from neurocl.distributed.ranks import collectives_entered, gather_lists, on_leaders, rank
from neurocl.storage.atomic import write_json, write_text
from neurocl.storage.stalls import SUSPECT, Note, hang_reports, note_file, read_notes, remove_notes
from neurocl.storage.status import STATUS_FILE, read_status
from neurocl.system.pulse import PULSE

# A phase may take this many times its longest.
_FACTOR = 24
# What has not been timed, or waits for files, may take this many times `budget.hang`.
_PATIENCE = 15
_TICKS = 60
_DEBUGGERS = ("bdb.py", "pydevd")


def _stacks() -> str:
    frames, threads = sys._current_frames(), threading.enumerate()
    return "".join(
        f"Thread {thread.name}:\n{''.join(traceback.format_stack(frames[thread.ident]))}"
        for thread in threads
        if thread.ident in frames and (thread is threading.main_thread() or not thread.daemon)
    )


def _has_died(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class Watchdog:
    """Counts time in its own ticks, so that a suspended job, or one whose run folder stalls, is not taken for hung."""

    def __init__(self, run: Path, floor: float, deadline: float | None, may_compile: bool) -> None:
        self._run, self._floor, self._deadline, self._may_compile = run, floor, deadline, may_compile
        self._rank, self._tick, self._stopped = rank(), floor / _TICKS, threading.Event()
        me = socket.gethostname(), Path("/proc/self/ns/pid").stat().st_ino
        self._ranks = gather_lists([(me, os.getpid())])
        self._neighbours = {
            other: psutil.Process(pid)
            for other, (host, pid) in enumerate(self._ranks)
            if host == me and other != rank()
        }
        # The others' notes, each with the seconds for which it has not changed.
        self._heard: dict[int, tuple[Note, float]] = {}

    def _note(self, idle: float, on_disk: bool) -> Note:
        phase = "reading of scans" if PULSE.is_reading else PULSE.phase
        is_patient = on_disk or PULSE.is_reading or phase == "save" or not PULSE.longest() or self._may_compile
        limit = max(self._floor * (_PATIENCE if is_patient else 1), _FACTOR * PULSE.longest())
        return Note(phase, idle, limit, collectives_entered(), _stacks(), time.time())

    def watch(self) -> None:
        file, marks = note_file(self._run, self._rank), (0, 0)
        in_phase, idle, on_disk = 0.0, 0.0, False
        while not self._stopped.wait(self._tick):
            is_same_phase, is_idle = marks[0] == PULSE.phases, marks[1] == PULSE.beats
            marks, was_noted = (PULSE.phases, PULSE.beats), bool(self._heard)
            in_phase, idle = (in_phase + self._tick) * is_same_phase, (idle + self._tick) * is_idle
            # The kernel's own word for a thread that waits for a file system.
            on_disk = is_idle and (on_disk or psutil.Process().status() == psutil.STATUS_DISK_SLEEP)
            is_long = in_phase >= SUSPECT * max(self._floor, _FACTOR * PULSE.longest())
            note = self._note(idle, on_disk) if is_long else None
            if note and not any(name in note.stack for name in _DEBUGGERS):
                with suppress(OSError):
                    write_text(file, json.dumps(note))
                self._judge(note)
            elif was_noted:
                self._heard.clear()
                with suppress(OSError):
                    file.unlink()
        with suppress(OSError):
            file.unlink()

    def _judge(self, own: Note) -> None:
        for other, note in (read_notes(self._run) | {self._rank: own}).items():
            earlier, silence = self._heard.get(other, (None, 0))
            self._heard[other] = note, silence + self._tick if note == earlier else 0
        heard = self._heard.values()
        idle, limit = min(note.idle + silence for note, silence in heard), max(note.limit for note, _ in heard)
        answering = {other: note for other, (note, silence) in self._heard.items() if silence < 10 * self._tick}
        dead = [other for other, process in self._neighbours.items() if _has_died(process)]
        is_late = self._deadline is not None and time.time() > self._deadline
        if dead or (is_late and own.phase != "save"):
            limit = max(SUSPECT * limit, 12 * self._tick)
        # The first rank that answers speaks for all. The others leave it time to.
        if idle >= limit + 10 * self._tick * (self._rank != min(answering)):
            self._end(answering, dead, idle)

    def _verdict(self, answering: dict[int, Note], dead: list[int]) -> str:
        if dead:
            return f"rank {dead[0]} has died"
        if silent := [other for other in range(len(self._ranks)) if other not in answering]:
            stuck, how = silent, "does not answer"
        else:
            # The others have gone ahead into a collective, and wait there.
            fewest = min(note.collectives for note in answering.values())
            stuck = sorted(other for other, note in answering.items() if note.collectives == fewest)
            how = f"is stuck in the {answering[stuck[0]].phase}"
        if len(stuck) == len(self._ranks) > 1:
            return f"every rank {how}"
        return ", ".join(
            f"rank {other} (process {self._ranks[other][1]} on {self._ranks[other][0][0]}) {how}" for other in stuck
        )

    def _end(self, answering: dict[int, Note], dead: list[int], idle: float) -> None:
        reason = f"no progress for {clock(idle)}: {self._verdict(answering, dead)}"
        status, speaks = read_status(self._run), self._rank == min(answering)
        earlier = hang_reports(self._run, status.get("checkpoint"))
        report = self._run / f"hang-{status.get('checkpoint') or 'start'}-{len(earlier) + 1}.txt"
        text = reason + "\n" + "".join(f"\nRank {other}\n{note.stack}" for other, note in sorted(answering.items()))
        try:
            for other, process in self._neighbours.items():
                with suppress(psutil.Error):
                    if other not in answering:
                        os.write(2, f"Rank {other} does not answer. If it can, it now prints its stack.\n".encode())
                        process.send_signal(signal.SIGUSR2)
                        process.resume()
                        time.sleep(0.5)
            for process in self._neighbours.values():
                with suppress(psutil.Error):
                    process.kill()
            if speaks:
                os.write(2, f"{text}\nerror: The job ends after {reason}. See {report}.\n".encode())
                ended = {"state": "failed", "reason": reason, "stalled": not dead, "time": time.time()}
                write_json(self._run / STATUS_FILE, status | ended)
                write_text(report, text)
        finally:
            # The main thread may never return to Python, so nothing gentler is sure to work.
            os._exit(1)

    def stop(self) -> None:
        self._stopped.set()


@contextmanager
def watching(run: Path, floor: float | None, deadline: float | None, may_compile: bool) -> Iterator[None]:
    """On every rank. `floor` is `budget.hang`. Past the `deadline`, a suspicion is enough."""
    PULSE.reset()
    on_leaders(lambda: remove_notes(run))
    if not floor:
        yield
        return
    watchdog = Watchdog(run, floor, deadline, may_compile)
    thread = threading.Thread(target=watchdog.watch, name="watchdog", daemon=True)
    # This needs no Python, so it also works in a rank that is stuck in a library.
    faulthandler.register(signal.SIGUSR2, 2)
    thread.start()
    try:
        yield
    finally:
        watchdog.stop()
        thread.join()
        faulthandler.unregister(signal.SIGUSR2)

"""Breaking off work in the main thread, on all ranks, so that their collectives stay in step.

The work may use no collective but `gather_lists`. A rank that breaks off joins the others' next one to tell them.
"""

import signal
import threading
from collections.abc import Callable
from typing import TypeVar

from neurocl.distributed import ranks
from neurocl.distributed.ranks import Interrupted, gather_lists

T = TypeVar("T")

_POLL_SECONDS = 0.2
# Ignored by default, so one that comes late does no harm.
_WAKE = signal.SIGURG


def unless_interrupted(work: Callable[[], T], is_wanted: Callable[[], bool]) -> T | None:
    """None on every rank, if `is_wanted` (asked from another thread) became true on any while the work ran."""
    done, armed, is_main = threading.Event(), False, threading.current_thread() is threading.main_thread()

    def poll(target: int) -> None:
        while is_main and not done.wait(_POLL_SECONDS):
            if is_wanted():
                signal.pthread_kill(target, _WAKE)

    def interrupt(*_: object) -> None:
        nonlocal armed
        if armed and not ranks.GATHERING.is_set():
            armed = False
            raise Interrupted(is_known=False)

    previous = signal.signal(_WAKE, interrupt) if is_main else None
    poller = threading.Thread(target=poll, args=(threading.get_ident(),), daemon=True)
    poller.start()
    try:
        try:
            armed = True
            result = work()
        finally:
            armed = False
        gather_lists(())
    except Interrupted as interruption:
        if not interruption.is_known:
            ranks.announce_interruption()
        return None
    finally:
        ranks.GATHERING.clear()
        done.set()
        poller.join()
        if is_main:
            signal.signal(_WAKE, previous)
    return result

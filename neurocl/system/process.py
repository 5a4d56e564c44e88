"""This process: who started it and when, and the signals that it has received. Light, so that it loads first."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

PAUSE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)

_launched = "TORCHELASTIC_RUN_ID" in os.environ or "ACCELERATE_MIXED_PRECISION" in os.environ
_launcher = os.getppid() if _launched else None
_received: list[int] = []


def start_time() -> float:
    """When the user's command began: the launcher's start, if there is one."""
    try:
        return psutil.Process(_launcher).create_time()
    except psutil.Error:
        return psutil.Process().create_time()


def signalled() -> bool:
    """Also true once the launcher is gone: SIGUSR1 kills it without reaching the ranks."""
    return bool(_received) or (_launcher is not None and os.getppid() != _launcher)


@contextmanager
def catching_signals() -> Iterator[None]:
    """Turn the pause signals into a flag, which the loop reads at its next safe point."""
    numbers = PAUSE_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, lambda caught, _: _received.append(caught)) for number in numbers}
    try:
        yield
    finally:
        _received.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)

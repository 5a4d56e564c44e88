"""Clocks and summaries."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def seconds(work: Callable[[], object]) -> float:
    """Wall time, including whatever the work left queued on the GPU."""
    began = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def spread(values: Sequence[float]) -> dict[str, float]:
    return {"median": statistics.median(values), "min": min(values), "max": max(values)}


def peak_bytes() -> int:
    """Of this process so far: on the GPU if there is one, otherwise resident."""
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated()
    # Unlike getrusage's figure, this one does not inherit the parent's peak.
    with open("/proc/self/status") as status:  # noqa: PTH123
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))

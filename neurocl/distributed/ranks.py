"""Who this process is among the ranks, and how they share work and Python objects."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, TypeVar

import torch.distributed as dist

from neurocl.errors import NeuroclError

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def split(items: range, parts: int) -> list[range]:
    """Consecutive parts whose lengths differ by at most one, the longer ones first."""
    size, extra = divmod(len(items), parts)
    edges = [part * size + min(part, extra) for part in range(parts + 1)]
    return [items[start:stop] for start, stop in pairwise(edges)]


def share(count: int) -> range:
    """This rank's part of `count` items; empty where there are more ranks than items."""
    return split(range(count), world_size())[rank()]


def gather_lists(items: Sequence[T]) -> list[T]:
    """All ranks' items in rank order, on every rank. Tensors among them should be on the CPU."""
    if world_size() == 1:
        return list(items)
    parts: list[Any] = [None] * world_size()
    dist.all_gather_object(parts, list(items))
    return [item for part in parts for item in part]


def on_leaders(action: Callable[[], T], leads: bool | None = None) -> T:
    """Run `action` on rank 0 (or wherever `leads`), and give every rank the first result, or the first error."""
    outcomes: list[tuple[Any, str | None]] = []
    if rank() == 0 if leads is None else leads:
        try:
            outcomes.append((action(), None))
        except (NeuroclError, OSError) as error:
            outcomes.append((None, str(error)))
    outcomes = gather_lists(outcomes)
    for _, message in outcomes:
        if message is not None:
            raise NeuroclError(message)
    return outcomes[0][0]

"""Several scans as one tensor, copied once: from the memory map straight into the buffer that a GPU reads."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor

from neurocl.data.store import Store

_MOST_READERS = 8
_BYTES_PER_READER = 8 << 20
_pinned = ContextVar("pinned", default=False)


@contextmanager
def pinning() -> Iterator[None]:
    """Read into pinned memory. torch hands such a buffer out again once the GPU has fetched it."""
    token = _pinned.set(True)
    try:
        yield
    finally:
        _pinned.reset(token)


def read_volumes(store: Store, rows: Sequence[int]) -> Tensor:
    """Float16 `[B, C, X, Y, Z]`. Large batches are read by several threads, which hides a file system's latency."""
    first = store.voxels(rows[0])
    volumes = torch.empty(len(rows), *first.shape, dtype=torch.float16, pin_memory=_pinned.get())
    target, readers = volumes.numpy(), min(torch.get_num_threads(), volumes.nbytes // _BYTES_PER_READER, _MOST_READERS)

    def read(index: int) -> None:
        np.copyto(target[index], store.voxels(rows[index]) if index else first)

    with ThreadPoolExecutor(max(readers, 1)) as pool:
        list((pool.map if readers > 1 else map)(read, range(len(rows))))
    return volumes


def read_each_once(store: Store, rows: Sequence[int]) -> tuple[Tensor, Tensor]:
    """The distinct scans, and for each of the rows its index among them."""
    distinct, sources = np.unique(rows, return_inverse=True)
    return read_volumes(store, distinct.tolist()), torch.from_numpy(sources)

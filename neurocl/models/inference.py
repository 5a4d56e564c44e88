"""Run a trained network over stored scans."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from neurocl.data.store import Store
from neurocl.data.store.batches import read_volumes
from neurocl.errors import NeuroclError

_VOXELS_PER_BATCH = 4_000_000


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def require_finite(outputs: Tensor, store: Store, rows: Sequence[int]) -> Tensor:
    for path in store.scans["path"].iloc[list(rows)][~outputs.isfinite().flatten(1).all(1).numpy()]:
        raise NeuroclError(
            f"The output for {path} is not finite. Check the model with `neurocl verify`, or use an earlier checkpoint."
        )
    return outputs


@torch.no_grad()
def run_on_scans(
    network: Callable[[Tensor], Tensor], store: Store, rows: Sequence[int], device: torch.device
) -> Tensor:
    """The network's outputs for `rows` (at least one), as float32 on the CPU."""
    same_shape = store.preprocessing.shape is not None
    size = max(_VOXELS_PER_BATCH // store.voxels(rows[0]).size, 1) if same_shape else 1
    batches = (read_volumes(store, rows[start : start + size]) for start in range(0, len(rows), size))
    return torch.cat([network(batch.to(device).float()).float().cpu() for batch in batches])

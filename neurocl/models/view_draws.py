"""Random numbers inside a network that belong to a view's slot, and so do not change with ranks or chunks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neurocl.data.sampling.sampler import Stream, random_for

# The seed, the step and the slots of the chunk at hand; its generators are made on first use.
_chunk: tuple[int, int, Sequence[int]] | None = None
_generators: list[np.random.Generator] = []


def seed_views(chunk: tuple[int, int, Sequence[int]] | None) -> None:
    global _chunk
    _chunk = chunk
    _generators.clear()


@torch.compiler.disable
def uniform_for_views(views: int, *shape: int) -> Tensor:
    """`[views, *shape]` on the CPU. A slot may have several views, one after another. Outside a step, torch draws."""
    if _chunk is None:
        return torch.rand(views, *shape)
    seed, step, slots = _chunk
    if not _generators:
        _generators.extend(random_for(seed, Stream.NETWORK, step, slot) for slot in slots)
    each = views // len(slots)
    return torch.from_numpy(np.concatenate([rng.random((each, *shape), np.float32) for rng in _generators]))

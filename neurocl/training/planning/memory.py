"""A rank's memory in each layout, and the layout to use."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from neurocl.training.planning.tracing import Footprint

# DeepSpeed's buckets, as the shipped files size them.
_BUCKETS = 80e6
# Smaller chunks leave a GPU idle, so sharding comes before them.
_GOOD_CHUNK = 8


class Layout(NamedTuple):
    """`stage` is ZeRO's, or 0 for none."""

    stage: int
    chunk: int


@dataclass(frozen=True)
class Memory:
    """In bytes. `share` is the most slots that one of the `ranks` has."""

    trained: int
    frozen: int
    moments: int
    passes: Footprint
    ranks: int
    share: int

    def state(self, stage: int) -> float:
        """Weights, gradients and moments. Stages 1 and 2 keep a second copy of their shard of the weights."""
        weights, shard = self.trained + self.frozen, (self.trained + self.moments) / self.ranks
        if stage == 0:
            return weights + self.trained + self.moments
        gradients = self.trained / (1 if stage == 1 else self.ranks)
        return _BUCKETS + gradients + shard + (self.frozen / self.ranks if stage == 3 else weights)

    def peak(self, layout: Layout) -> float:
        """The views are those of this chunk and of the one before; one more is loaded ahead."""
        passing = self.passes.of(layout.chunk).peak
        if layout.stage == 0 and self.ranks == 1 and layout.chunk >= self.share:
            # The gradients then appear only as the activations go.
            passing = max(passing - self.trained, 0)
        if layout.stage == 3:
            # Validation has the whole weights.
            passing = max(passing, self.trained + self.frozen)
        return self.state(layout.stage) + passing + layout.chunk * 2 * (self.passes.augmented + self.passes.loaded)

    def choose(self, room: float, stages: list[int], chunks: list[int] | None) -> Layout | None:
        """The least sharding that allows a good chunk, with the fewest chunks."""
        sizes = chunks or sorted({math.ceil(self.share / count) for count in range(1, self.share + 1)}, reverse=True)
        fitting = [Layout(stage, size) for stage in stages for size in sizes if self.peak(Layout(stage, size)) <= room]
        return max(fitting, key=lambda layout: min(layout.chunk, _GOOD_CHUNK), default=None)

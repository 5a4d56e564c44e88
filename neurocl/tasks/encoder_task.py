"""What the tasks share that feed augmented scans to an encoder."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from neurocl.augment.apply import augment
from neurocl.augment.draw import Draw, draw_views
from neurocl.augment.settings import AugmentSettings
from neurocl.config.settings import Settings
from neurocl.data.sampling.patches import cut
from neurocl.data.sampling.sampler import Stream, random_for, shuffled_rows
from neurocl.data.store import Store
from neurocl.data.store.batches import read_volumes
from neurocl.distributed.ranks import gather_lists, share
from neurocl.engine.task import Batch, Task
from neurocl.errors import NeuroclError
from neurocl.models.encoders.base import Encoder
from neurocl.models.encoders.settings import AnyEncoder
from neurocl.models.encoders.tissue import count_ahead
from neurocl.models.saved.card import NetworkCard

_PICTURED = 4
_MOST_VALIDATION_SCANS = 500


class EncoderTaskSettings(Settings):
    model: AnyEncoder
    augment: AugmentSettings = AugmentSettings()


class EncoderTask(Task):
    """As it stands, each epoch shows each training scan once, whole and augmented, as `inputs["volumes"]`."""

    Settings: ClassVar[type[EncoderTaskSettings]] = EncoderTaskSettings

    def __init__(self, settings: Any, store: Store) -> None:
        super().__init__(settings, store)
        self.train_rows = store.rows("train")
        self.steps_per_epoch = math.ceil(len(self.train_rows) / settings.train.batch_size)

    @property
    def shape(self) -> tuple[int, int, int]:
        """Of the views that the encoder is built for."""
        if self.store.preprocessing.shape is None:
            raise NeuroclError(f"The scans in {self.store.path} differ in extent. Prepare them again with --shape.")
        return self.store.preprocessing.shape

    @property
    def keeps_background(self) -> bool:
        """Whether voxels that are 0 must stay so under noise and filters."""
        return getattr(self.settings.model, "skip_background", False)

    def build_encoder(self) -> Encoder:
        return self.settings.model.build(self.channels, self.shape)

    def random(self, step: int, slot: int) -> np.random.Generator:
        """The task's own random numbers for one slot: the same on any rank, and in any chunk."""
        return random_for(self.settings.run.seed, Stream.TASK, step, slot)

    def rows(self, step: int, slots: range) -> list[int]:
        if not len(self.train_rows):
            raise NeuroclError(f"{self.store.path} has no scan in its `train` split.")
        return shuffled_rows(self.train_rows, self.settings.train.batch_size, self.settings.run.seed, step)[
            slots
        ].tolist()

    def draw(self, step: int, slot: int, turn: int | None = None) -> Draw:
        return self._draw_slots(step, [slot], None if turn is None else turn - slot)[0]

    def _draw_slots(self, step: int, slots: Sequence[int], first_turn: int | None = None) -> list[Draw]:
        """What `draw` gives for each slot, several times more quickly."""
        generators = [random_for(self.settings.run.seed, Stream.VIEW, step, slot) for slot in slots]
        own = (int(rng.integers(1 << 30)) for rng in generators)
        turns = own if first_turn is None else (first_turn + slot for slot in slots)
        return draw_views(self.settings.augment, generators, self.shape, self.store.preprocessing.spacing, turns)

    def load(self, step: int, slots: range) -> Batch:
        rows = self.rows(step, slots)
        # A plug-in may have its own `draw`.
        is_plain = type(self).draw is EncoderTask.draw
        draws = self._draw_slots(step, slots) if is_plain else [self.draw(step, slot) for slot in slots]
        return Batch(rows, {"volumes": read_volumes(self.store, rows)}, {}, draws)

    def views(self, volumes: Tensor, draws: Sequence[Draw], shape: Sequence[int] | None = None) -> Tensor:
        """The draws applied to `volumes [B, C, X, Y, Z]`; with a `shape`, that much about their centres."""
        return augment(volumes, draws, self.store.preprocessing.spacing, self.keeps_background, shape)

    def augment(self, batch: Batch) -> Batch:
        return replace(batch, inputs={**batch.inputs, "volumes": self.views(batch.inputs["volumes"], batch.draws)})

    def augmenting_ahead(self) -> Callable[[Batch], Batch] | None:
        # A plug-in's `augment` may count on running in the loop's thread.
        is_built_in = type(self).__module__.startswith("neurocl.")
        skips = getattr(self.settings.model, "skip_background", False)
        return self._augment_and_count if skips and is_built_in else None

    def _augment_and_count(self, batch: Batch) -> Batch:
        batch = self.augment(batch)
        for views in (tensor for tensor in batch.inputs.values() if tensor.ndim >= 5):
            count_ahead(views.flatten(0, -5), self.settings.model.stride(), batch.inputs.get("visible"))
        return batch

    def central(self, rows: Sequence[int], device: torch.device) -> Tensor:
        """The middle `[B, C, *self.shape]` of each scan, in float32."""
        scans = map(self.store.voxels, rows)
        crops = [cut(voxels, np.array(voxels.shape[1:]) // 2, self.shape) for voxels in scans]
        return torch.from_numpy(np.stack(crops)).to(device).float()

    def pictured_rows(self) -> list[int]:
        return [*self.store.rows("val").tolist(), *self.train_rows[:_PICTURED].tolist()][:_PICTURED]

    def validate(self, model: nn.Module, volumes: Tensor, row: int) -> dict[str, float]:
        """Figures of one validation scan `[1, C, *self.shape]`. `evaluate` gives their means."""
        return {}

    def evaluate(self, model: nn.Module, device: torch.device) -> dict[str, float]:
        rows = self.store.rows("val")
        rows = rows[:: math.ceil(len(rows) / _MOST_VALIDATION_SCANS) or 1]
        mine = [self.validate(model, self.central([row], device), row) for row in rows[share(len(rows))].tolist()]
        scans = gather_lists(mine)
        return {name: float(np.mean([float(scan[name]) for scan in scans])) for name in (scans[0] if scans else ())}

    def card(self) -> dict[str, Any]:
        return {
            "encoder": NetworkCard(
                settings=self.settings.model.architecture(), channels=self.channels, shape=self.shape
            )
        }

"""Everything that a run needs to go on, into and out of a checkpoint."""

from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from neurocl.distributed.ranks import on_leaders, rank
from neurocl.engine.backend.replicated import Backend
from neurocl.engine.hook import Hook, Progress
from neurocl.storage.checkpoint import Checkpoint, write_checkpoint
from neurocl.storage.history import LOG_FILE


@dataclass
class Saver:
    """`constants` is the part of the state that never changes: settings, fingerprint and model card.

    The random state is the seed in the settings together with the step, as every generator is seeded from those.
    """

    run: Path
    backend: Backend
    constants: dict[str, Any]
    left_out: set[str]

    def save(self, progress: Progress, hooks: Sequence[Hook]) -> Checkpoint:
        state = {
            **self.constants,
            "progress": asdict(progress),
            "loss_scale": self.backend.scaler.state_dict(),
            "hooks": {type(hook).__name__: hook.state_dict() for hook in hooks},
        }
        streams = {"weights": self.backend.weights(self.left_out), "optimizer": self.backend.optimizer_state()}

        def drain() -> None:
            # Each tensor of a sharded model is a collective that all ranks must join, even after rank 0 has failed.
            for stream in streams.values():
                deque(stream, maxlen=0)

        def write() -> Checkpoint:
            history = self.run / LOG_FILE
            try:
                return write_checkpoint(
                    self.run, progress.step, not progress.evaluation_due, state, history, {**streams}
                )
            finally:
                drain()

        if rank() != 0:
            drain()
        return on_leaders(write)


def restore(checkpoint: Checkpoint, backend: Backend, hooks: Sequence[Hook]) -> None:
    """All but the weights, which are loaded before the backend shards them."""
    backend.load_optimizer_state(checkpoint.tensors("optimizer"))
    backend.scaler.load_state_dict(checkpoint.state["loss_scale"])
    for hook in hooks:
        if state := checkpoint.state["hooks"].get(type(hook).__name__):
            hook.load_state_dict(state)

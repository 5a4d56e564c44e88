"""Curves and a picture of the augmented views, for TensorBoard."""

import threading
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from neurocl.engine.hook import Figures, Hook, Progress, Request
from neurocl.engine.task import Batch
from neurocl.reporting.slices import grey, planes, tile
from neurocl.storage.atomic import naming

MOST_PICTURES = 20


def picture(volumes: Tensor, window: tuple[float, float] | None = None) -> np.ndarray:
    """Any `[B, C, X, Y, Z]` as RGB bytes `[3, H, W]`: a column for each of 8 views, and 3 rows for each of 3 channels.

    Each channel has one scale of greys for all its views. Pictures with the same `window` can be compared.
    """
    channels = volumes[:8, :3].detach().float().nan_to_num(0, 0, 0).cpu().numpy().swapaxes(0, 1)
    cells = [grey(np.stack([planes(view) for view in views], axis=1), window) for views in channels]
    return tile(np.concatenate(cells)).transpose(2, 0, 1)


class TensorBoard(Hook):
    """`earlier` is the history of the model that this run continues; it is shown as a run of its own."""

    def __init__(self, run: Path, batch_size: int, earlier: Sequence[Figures] = ()) -> None:
        self._folder, self._batch_size, self._earlier = run / "tensorboard", batch_size, earlier
        self._writer: SummaryWriter | None = None
        self._excepthook = threading.excepthook

    def _thread_failed(self, failure: threading.ExceptHookArgs) -> None:
        # The writer raises a full disk's error again in the main thread, which reports it plainly.
        if not type(failure.thread).__module__.startswith("tensorboard."):
            self._excepthook(failure)

    def start(self, progress: Progress) -> None:
        threading.excepthook = self._thread_failed
        if self._earlier and not (self._folder / "before").exists():
            with SummaryWriter(self._folder / "before") as self._writer:
                for line in self._earlier:
                    self._add(line["step"], {name: value for name, value in line.items() if name != "step"})
        # Hides what a killed job logged after its last checkpoint.
        self._writer = SummaryWriter(self._folder, purge_step=progress.step + 1 if progress.step else 0)
        self._writer.add_custom_scalars({"train": {"loss and chance": ["Multiline", ["train/loss", "train/chance"]]}})
        self._pictured, self._part_shown = False, -1

    def _add(self, step: int, figures: Figures) -> None:
        assert self._writer
        with naming(self._folder):
            for name, value in figures.items():
                if value is not None:
                    self._writer.add_scalar(f"{'train' if 'loss' in figures else 'validation'}/{name}", value, step)

    def after_step(self, progress: Progress, figures: Figures, batch: Batch) -> None:
        assert self._writer
        seconds = progress.seconds["step"]
        speed = {"views_per_second": self._batch_size / seconds, "data_wait": progress.seconds["data_wait"] / seconds}
        self._add(progress.step, figures | speed)
        if not self._pictured and "volumes" in batch.inputs and batch.inputs["volumes"].ndim == 5:
            self._writer.add_image("augmented views", picture(batch.inputs["volumes"]), progress.step)
            self._pictured = True

    def after_evaluation(self, progress: Progress, figures: Figures) -> Request:
        self._add(progress.step, figures)
        return Request.NONE

    def show(self, progress: Progress, pictures: dict[str, Tensor]) -> None:
        assert self._writer
        part = progress.step * (MOST_PICTURES - 1) // progress.total_steps
        for name, volumes in pictures.items() if part != self._part_shown else ():
            self._writer.add_image(name, picture(volumes), progress.step)
        self._part_shown = part

    def before_save(self, progress: Progress) -> None:
        assert self._writer
        with naming(self._folder):
            self._writer.flush()

    def close(self, progress: Progress, outcome: Request | BaseException) -> None:
        threading.excepthook = self._excepthook
        # After a failed write its thread is dead, and closing would raise that error again over the real one.
        if self._writer and not isinstance(outcome, BaseException):
            self._writer.close()

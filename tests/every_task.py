"""A tiny run of every registered task. A task without an entry here gets the tiny ViT on the small store."""

from functools import cached_property

from neurocl.data.prepare.pipeline import prepare
from neurocl.registry import TASKS
from neurocl.training.resolve import task_of
from tests.runs import small_run
from tests.segmented import write_cases
from tests.tiny_sam import tiny_keys, write_tiny_sam

TASK_NAMES = TASKS.names()
DYNUNET = {"model.name": "dynunet", "model.filters": 8, "model.levels": 3, "task.patch": [16, 16, 16]}


def without_noise(keys):
    """A GPU draws other noise than a CPU, so runs that compare the two do without."""
    known = task_of(keys).Settings.keys()
    return keys | {key: 0 for key in known if key.endswith(".noise.probability")}


class TinyRuns:
    """A method named after a task gives the keys that it needs. Files are made in `folder` when first used."""

    def __init__(self, small_store, folder):
        self.small_store, self.folder = small_store, folder

    def keys(self, task, name, *changes):
        """The keys of the run called `name`, with the `changes` (dicts of keys) on top."""
        own = getattr(self, task, dict)()
        return small_run(self.small_store, self.folder / f"{task}-{name}", {"task.name": task}, own, *changes)

    def supervised(self):
        return {"task.target": "site", "task.mixup": 0.4, "task.balance_classes": True}

    def cotraining(self):
        return {"task.target": "sex"}

    def segmentation(self):
        return self._with_masks | DYNUNET | {"augment.affine.shift_mm": 2}

    def promptable(self):
        return self._with_masks | tiny_keys(self._sam) | {"task.channel": "pet", "optim.lr": 0.01}

    @cached_property
    def cases(self):
        """The manifest of the scans with segmentations."""
        return write_cases(self.folder / "cases")

    @cached_property
    def _with_masks(self):
        store = prepare([self.cases], self.folder / "segmented", spacing=2.0, workers=1)
        return {"data.store": str(store.path), "train.batch_size": 5}

    @cached_property
    def _sam(self):
        return write_tiny_sam(self.folder / "sam")

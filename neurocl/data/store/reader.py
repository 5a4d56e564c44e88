"""Reading a prepared store. docs/formats.md describes its files."""

import json
import logging
import math
import time
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from neurocl.data.preprocessing import placing
from neurocl.data.store.index import REMEDY, SHARDS, checksum, damaged, fingerprint, read_index
from neurocl.data.tables import columns
from neurocl.data.tables.columns import SPLITS
from neurocl.errors import NeuroclError, nearest_choice
from neurocl.system.pulse import PULSE

if TYPE_CHECKING:
    import torch

log = logging.getLogger(__name__)

# The share of the time that may go into checking scans that have been checked before.
_RECHECKING = 0.005


class Store:
    """Scans in RAS at one spacing, read from memory maps. Row i of `scans` describes `store[i]`."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path)
        index = read_index(self.path)
        self.preprocessing, self.fingerprint = index.preprocessing, index.fingerprint
        self.scans, self._places = pd.DataFrame(index.scans, dtype=object), index.places
        self._digests, self.remedy = index.digest, REMEDY
        self._checked, self._next_recheck = set[tuple[str, int]](), 0.0
        self.label_values = index.label_values
        self.label_names = {int(value): name for value, name in index.label_names.items()}
        self._maps: dict[str, np.ndarray] = {}
        self._records: dict[str, list[bytes]] = {}
        for name, shard in index.shards.items():
            voxels = self.path / SHARDS / f"{name}.voxels"
            try:
                size, records = voxels.stat().st_size, voxels.with_suffix(".jsonl").read_bytes()
            except FileNotFoundError as error:
                raise damaged(self.path, f"{error.filename} is missing") from None
            if size < shard["bytes"]:
                raise damaged(self.path, f"the shard {voxels.name} is truncated ({size:,} of {shard['bytes']:,} bytes)")
            if checksum(records) != shard["records"]:
                raise damaged(self.path, f"{name}.jsonl is truncated or altered")
            self._maps[name] = np.asarray(np.memmap(voxels, np.uint8, "r"))
            self._records[name] = records.split(b"\n")
        table = self.path / "scans.tsv"
        if table.is_file() and checksum(table.read_bytes()) != index.scans_tsv:
            log.warning("%s was changed, but it is only a copy. Set labels and splits with `prepare --labels`.", table)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # A DataLoader's workers must map the shards again, not receive a copy of them.
        return Store, (self.path,)

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r}, {len(self)} scans, {self.preprocessing})"

    def __fspath__(self) -> str:
        return str(self.path)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, row: int) -> "torch.Tensor":
        """float32 [C, X, Y, Z]."""
        import torch

        return torch.from_numpy(np.array(self.voxels(row))).float()

    def record(self, row: int) -> dict[str, Any]:
        """What `prepare` noted about the row."""
        shard, line = self._places[row]
        return json.loads(self._records[shard][line])

    def _check(self, row: int) -> None:
        """Each scan when it is first read, and again whenever there is time to spare."""
        place, began = self._places[row], time.monotonic()
        if place in self._checked and began < self._next_recheck:
            return
        record = self.record(row)
        if checksum(self._maps[place[0]][record["offset"] :][: record["bytes"]].data) != record["checksum"]:
            what = f"the voxels of {self.scans['path'].iloc[row]} in {place[0]}.voxels do not match their checksum"
            raise damaged(self.path, what, self.remedy)
        self._checked.add(place)
        self._next_recheck = began + (time.monotonic() - began) / _RECHECKING

    def _view(self, row: int, offset: int, shape: list[int], dtype: str) -> np.ndarray:
        self._check(row)
        PULSE.beat()
        return np.ndarray(shape, dtype, self._maps[self._places[row][0]], offset)

    def voxels(self, row: int) -> np.ndarray:
        """A read-only float16 view [C, X, Y, Z] of the memory map."""
        record = self.record(row)
        return self._view(row, record["offset"], record["shape"], "<f2")

    def has_segmentation(self, row: int) -> bool:
        return "label_type" in self.record(row)

    def segmentation(self, row: int) -> np.ndarray:
        """A read-only integer view [X, Y, Z] with the source's label values."""
        record = self.record(row)
        if "label_type" not in record:
            raise NeuroclError(f"{self.scans['path'].iloc[row]} has no segmentation in {self.path}.")
        offset = record["offset"] + 2 * math.prod(record["shape"])
        return self._view(row, offset, record["shape"][1:], record["label_type"])

    def digest(self, row: int) -> str:
        """A hash of the source's voxels: the same at any spacing, under any name and in any axis order."""
        return self.record(row)["digest"]

    def stored_affine(self, row: int) -> np.ndarray:
        """4x4, from stored voxels to millimetres: the template's if the scans were registered."""
        return placing(self.record(row), self.preprocessing.spacing, in_source_world=False)

    def affine(self, row: int) -> np.ndarray:
        """4x4, from stored voxels to the source's world in millimetres."""
        return placing(self.record(row), self.preprocessing.spacing)

    def source_grid(self, row: int) -> tuple[tuple[int, int, int], np.ndarray]:
        """The first channel's shape and affine, in its file's axis order and in millimetres."""
        record = self.record(row)
        return tuple(record["source_shape"]), np.array([*record["source_affine"], [0, 0, 0, 1]])

    def source_paths(self, row: int) -> dict[str, Path]:
        """The file of each channel, and of the `mask` and the `segmentation` where the row has them."""
        scan = self.scans.iloc[row]
        present = [name for name in self.preprocessing.channels if name not in self.record(row).get("missing", ())]
        paths = {name: scan.get(f"path_{name}") or scan["path"] for name in present}
        paths |= {role: scan[role] for role in ("mask", "segmentation") if scan.get(role)}
        return {name: Path(path) for name, path in paths.items()}

    def rows(self, *splits: str) -> np.ndarray:
        """The rows of the given splits in order; all rows if none is given."""
        for split in set(splits) - set(SPLITS):
            raise NeuroclError(f"There is no split {split}. {nearest_choice(split, SPLITS)}")
        return np.flatnonzero(self.scans["split"].isin(splits or SPLITS))

    def order(self) -> list[str]:
        """A short name for each row, whatever its place and path."""
        rows = zip(self._digests, self.scans["subject"], self.scans["session"], strict=True)
        return [checksum(json.dumps(row).encode())[:10] for row in rows]

    def in_order(self, order: list[str]) -> "Store":
        """The rows as they lay in the store that gave this `order`. If that had other rows, the store as it is."""
        own = self.order()
        if own == order or sorted(own) != sorted(order):
            return self
        rows = np.argsort(own, kind="stable")[np.argsort(np.argsort(order, kind="stable"))]
        other = object.__new__(type(self))
        vars(other).update(vars(self), scans=self.scans.iloc[rows].reset_index(drop=True))
        other._places, other._digests = [self._places[row] for row in rows], [self._digests[row] for row in rows]
        other.fingerprint = fingerprint(self.preprocessing.spacing, map(other.record, range(len(rows))), other.scans)
        return other

    def repeated(self, count: int) -> "Store":
        """For planning: `count` rows, which repeat these under new subjects' names."""
        turns, rows = np.divmod(np.arange(count), len(self))
        other, scans = object.__new__(type(self)), self.scans.iloc[rows].reset_index(drop=True)
        subjects = [f"{name}-{turn}" if turn else name for name, turn in zip(scans["subject"], turns, strict=True)]
        vars(other).update(vars(self), scans=scans.assign(subject=pd.Series(subjects, dtype=object)))
        other._places, other._digests = [self._places[row] for row in rows], [self._digests[row] for row in rows]
        return other

    def with_splits(self, of_subject: Mapping[str, str]) -> "Store":
        """The same scans, divided in another way. Subjects that are not named belong to no split."""
        other = object.__new__(type(self))
        splits = self.scans["subject"].map(of_subject).fillna("").astype(object)
        vars(other).update(vars(self), scans=self.scans.assign(split=splits))
        other.fingerprint = checksum(json.dumps([self.fingerprint, splits.tolist()]).encode())
        return other

    @property
    def label_columns(self) -> list[str]:
        return columns.label_columns(self.scans.columns)

    def label(self, column: str) -> pd.Series:
        """Floats if every value is a number, else text; NaN where missing."""
        return columns.typed(self.scans[columns.find_column(self.scans, column, f"The store {self.path}")])


def open_store(path: Path | str) -> Store:
    return Store(path)

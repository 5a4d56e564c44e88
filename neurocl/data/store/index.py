"""`store.json`, which alone decides what is in a store. docs/formats.md describes its keys."""

import hashlib
import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, TypedDict

from neurocl.data.preprocessing import Preprocessing
from neurocl.errors import NeuroclError
from neurocl.storage.atomic import write_text
from neurocl.storage.checksums import is_intact, sealed

log = logging.getLogger(__name__)

FORMAT_VERSION = 2
INDEX, SHARDS = "store.json", "shards"
REMEDY = "Run the same `neurocl prepare` again, with --verify, to mend it."

Place = tuple[str, int]  # a shard's name and a line of its log


class SealedShard(TypedDict):
    bytes: int
    modified: int
    records: str
    unused: list[int]


class FrozenSplits(TypedDict):
    subjects: dict[str, str]
    drawn_by: list[Any]


@dataclass(frozen=True)
class Index:
    preprocessing: Preprocessing
    fingerprint: str
    label_values: list[int]
    label_names: dict[str, str]
    shards: dict[str, SealedShard]
    scans_tsv: str
    scans: dict[str, list[str]]
    shard: list[str]
    line: list[int]
    stamp: list[str]
    digest: list[str]
    splits: FrozenSplits

    @property
    def places(self) -> list[Place]:
        return list(zip(self.shard, self.line, strict=True))

    def write(self, folder: Path) -> None:
        keys = {
            "format_version": self.preprocessing.format_version,
            **vars(self),
            "preprocessing": self.preprocessing.model_dump(),
        }
        write_text(folder / INDEX, json.dumps(sealed(keys)))


def checksum(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def fingerprint(spacing: float, records: Iterable[Mapping[str, Any]], scans: Any) -> str:
    """Of the rows' stored arrays, order, subjects, sessions and splits."""
    contents = [f"{record['checksum']}{record['shape']}" for record in records]
    identity = [list(scans[column]) for column in ("subject", "session", "split")]
    return checksum(json.dumps([spacing, contents, identity]).encode())


def is_store(path: Path) -> bool:
    return (path / INDEX).is_file() or any((path / SHARDS).glob("*.voxels"))


def damaged(path: Path, what: str, remedy: str = REMEDY) -> NeuroclError:
    return NeuroclError(f"The store {path} is damaged: {what}. {remedy}")


class NewerFormat(NeuroclError):
    """The store is not damaged, so `prepare` must not write over it."""


def read_index(path: Path) -> Index:
    if not (path / INDEX).is_file():
        if (path / SHARDS).is_dir():
            raise NeuroclError(f"The store {path} is not finished. Run the same `neurocl prepare` again.")
        raise NeuroclError(f"There is no store at {path}. Make one with `neurocl prepare SOURCE --out {path}`.")
    try:
        keys = json.loads((path / INDEX).read_bytes())
        if (version := keys["format_version"]) > FORMAT_VERSION:
            raise NewerFormat(f"{path} has store format {version}. Upgrade neurocl to read it.")
        if not is_intact(keys):
            log.warning("%s was changed or damaged after it was written. %s", path / INDEX, REMEDY)
        keys["preprocessing"] = Preprocessing.model_validate(keys["preprocessing"])
        return Index(*(keys[field.name] for field in fields(Index)))
    except (ValueError, KeyError, TypeError):
        raise damaged(path, f"{INDEX} cannot be read") from None

"""The shards of a store while it is written: append-only files, each with a log of the scans in it.

Each `prepare` starts a shard of its own and changes no other, so readers and a kill are both harmless.
"""

import json
import re
import secrets
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from neurocl.data.store.index import SHARDS, Index, Place, SealedShard, checksum
from neurocl.storage.atomic import naming, sync

SHARD_BYTES = 16 * 2**30
MAX_SMALL_SHARDS = 8
_ALIGNMENT = 64


class Shards:
    def __init__(self, store: Path, earlier: Index | None) -> None:
        self.folder, self._published = store / SHARDS, earlier.shards if earlier else {}
        self.folder.mkdir(exist_ok=True)
        self._logs: dict[str, list[bytes]] = {}
        self._current, self._size = "", 0

    def _voxels(self, name: str) -> Path:
        return self.folder / f"{name}.voxels"

    def _log(self, name: str) -> Path:
        return self.folder / f"{name}.jsonl"

    def record(self, place: Place) -> dict[str, Any]:
        return json.loads(self._logs[place[0]][place[1]])

    def digests(self) -> set[str]:
        """Of every scan in the logs that `survivors` has read."""
        return {
            found.decode()
            for lines in self._logs.values()
            for found in re.findall(rb'"digest":"(\w+)"', b"".join(lines))
        }

    def _content(self, name: str, record: dict[str, Any]) -> bytes:
        with self._voxels(name).open("rb") as file:
            file.seek(record["offset"])
            return file.read(record["bytes"])

    def survivors(self, recipe: str, check_all: bool = False) -> Iterator[tuple[Place, dict[str, Any]]]:
        """The whole scans that earlier runs made by the same recipe. Shards touched since then are checked."""
        for path in sorted(self.folder.glob("*.voxels")):
            name, status = path.stem, path.stat()
            lines = self._log(name).read_bytes() if self._log(name).is_file() else b""
            published = self._published.get(name)
            if published and published["records"] != checksum(lines):
                continue
            state = status.st_mtime_ns, status.st_size
            untouched = not check_all and published and (published["modified"], published["bytes"]) == state
            self._logs[name] = lines.split(b"\n")
            for line in range(len(self._logs[name]) - 1):
                try:
                    record = self.record((name, line))
                except ValueError:
                    continue
                trusted = published and untouched and line not in published["unused"]
                if record["recipe"] == recipe and (
                    trusted or checksum(self._content(name, record)) == record["checksum"]
                ):
                    yield (name, line), record

    def append(self, content: bytes, record: dict[str, Any]) -> Place:
        if not self._current or self._size >= SHARD_BYTES:
            self._current, self._size = secrets.token_hex(6), 0
            self._logs[self._current] = []
        name = self._current
        line = json.dumps(record | {"offset": self._size, "bytes": len(content)}, separators=(",", ":")).encode()
        with naming(self._voxels(name)), self._voxels(name).open("ab") as file:
            self._size += file.write(content) + file.write(bytes(-len(content) % _ALIGNMENT))
        with naming(self._log(name)), self._log(name).open("ab") as file:
            file.write(line + b"\n")
        self._logs[name].append(line)
        return name, len(self._logs[name]) - 1

    def compacted(self, places: list[Place]) -> list[Place]:
        """Move the scans out of shards that are mostly dead, and out of small ones if there are many."""
        live: dict[str, int] = defaultdict(int)
        for place in set(places):
            live[place[0]] += self.record(place)["bytes"] + _ALIGNMENT
        live.pop(self._current, None)
        leaving = {name for name, size in live.items() if size < self._voxels(name).stat().st_size / 2}
        if len(small := {name for name, size in live.items() if size < SHARD_BYTES / 16}) >= MAX_SMALL_SHARDS:
            leaving |= small
        moved = {}
        for place in dict.fromkeys(place for place in places if place[0] in leaving):
            record = self.record(place)
            moved[place] = self.append(self._content(place[0], record), record)
        return [moved.get(place, place) for place in places]

    def sealed(self, places: list[Place]) -> dict[str, SealedShard]:
        """Flush the shards in use to the disk, and describe them for the index."""
        described, used = {}, set(places)
        for name in sorted({name for name, _ in used}):
            sync(self._voxels(name))
            sync(self._log(name))
            status, lines = self._voxels(name).stat(), self._log(name).read_bytes()
            unused = [line for line in range(lines.count(b"\n")) if (name, line) not in used]
            described[name] = SealedShard(
                bytes=status.st_size, modified=status.st_mtime_ns, records=checksum(lines), unused=unused
            )
        sync(self.folder)
        return described

    def remove_all_but(self, names: set[str]) -> None:
        for path in self.folder.glob("*.voxels"):
            if path.stem not in names:
                # NFS may refuse while a reader has it open; the next run tries again.
                with suppress(OSError):
                    self._log(path.stem).unlink(missing_ok=True)
                    path.unlink()

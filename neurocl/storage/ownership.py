"""Whose a file is. A command replaces only what it wrote itself, and what nobody has changed since."""

import gzip
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neurocl.errors import NeuroclError, some
from neurocl.storage.checksums import file_checksum

RECEIPTS = ".neurocl"
CONFIG_HEADER = "# Written by neurocl at the start of each job.\n"
_MOST_MASK_BYTES = 1 << 30


def receipts(folder: Path) -> dict[Path, dict[str, Any]]:
    """Each has the `command` that wrote into the folder, and its `files` with their checksums. Oldest first."""
    found = {}
    for path in sorted((folder / RECEIPTS).glob("*.json")):
        with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            content = json.loads(path.read_bytes())
            found[path] = {"command": content["command"], "files": dict(content["files"])}
    return found


def _holds(file: Path, pattern: str) -> bool:
    """Whether the file's first megabyte matches."""
    if not file.is_file():
        return False
    with file.open("rb") as opened:
        return bool(re.search(pattern.encode(), opened.read(1 << 20), re.DOTALL))


def is_export(folder: Path) -> bool:
    return _holds(folder / "config.json", r'"neurocl": "')


def is_run(folder: Path) -> bool:
    return _holds(folder / "config.yaml", rf"\A{CONFIG_HEADER}") or any(folder.glob("checkpoints/step-*/manifest.json"))


def _is_of_run(folder: Path, file: Path) -> bool:
    if file.name == "job.sbatch":
        return _holds(file, "# Written by `neurocl submit`")
    return is_run(folder) or (file.name == "checkpoints" and not any(file.glob("[!.]*")))


def _is_first_release_mask(file: Path) -> bool:
    """By its header's unit and forms, and by the compression, which no editor repeats."""
    with suppress(OSError, EOFError), gzip.open(file) if file.suffix == ".gz" else file.open("rb") as opened:
        header = opened.read(348)
        is_alike = (
            header[123:124] == b"\2" and header[252:256] == b"\1\0\1\0" and not any(header[4:40] + header[148:228])
        )
        if is_alike and file.suffix == ".gz":
            return gzip.compress(header + opened.read(_MOST_MASK_BYTES), 3, mtime=0) == file.read_bytes()
    return False


# For what has no receipt: whether the file, in this folder, is the command's own by its content.
_RECOGNISED: dict[str, Callable[[Path, Path], bool]] = {
    "train": _is_of_run,
    "prepare": lambda folder, _: (
        _holds(folder / "store.json", r'\A\{\s*"format_version"')
        or any(_holds(log, '"digest":') for log in folder.glob("shards/*.jsonl"))
        or _holds(folder / "excluded.tsv", r"\Apath\treason\n")
    ),
    "demo": lambda folder, file: (
        _holds(file, '"against_scratch"') or (file.name != "few_labels.json" and (folder / "seed.txt").is_file())
    ),
    "study": lambda folder, _: _holds(folder / "study.json", '"identities"'),
    "embed": lambda _, file: _holds(file, r"\Apath\tsubject\tsession(\tf\d+)+\n"),
    # The first release wrote these three without receipts.
    "export": lambda folder, _: is_export(folder),
    "evaluate": lambda folder, _: _holds(folder / "results.json", r'\A\{\s*"format_version": 1,\s*"model": \{'),
    "predict": lambda _, file: _holds(file, r"\Apath\tsubject\tsession\tprediction\b") or _is_first_release_mask(file),
}


@dataclass(frozen=True)
class Guard:
    """What `command` may replace in `folder`. `overwrite` is None for a command without that flag."""

    command: str
    folder: Path
    overwrite: bool | None = None
    inputs: Iterable[Path | None] = ()

    def check(self, names: Iterable[str]) -> None:
        """Refuse unless each of these files is absent or may be replaced."""
        flag = "run.dir" if self.command == "train" else "--out"
        for above in (self.folder, *self.folder.parents):
            if above.exists() and not above.is_dir():
                raise NeuroclError(f"{above} is a file, and {flag} needs a folder there.")
        taken = {name: path for name in names if (path := self.folder / name).exists() or path.is_symlink()}
        inputs = {path.resolve() for path in self.inputs if path} if taken else ()
        for path in taken.values():
            if path.resolve() in inputs:
                raise NeuroclError(f"The output would overwrite the input {path}. Choose another {flag}.")
            if path.is_dir() and self.overwrite is not None:
                raise NeuroclError(f"{path} is a folder, where a file is to be written. Choose another {flag}.")
        known = [*receipts(self.folder).values()] if taken else []
        if not self.overwrite and (foreign := [path for name, path in taken.items() if not self._is_own(name, known)]):
            raise NeuroclError(
                f"This would overwrite {some(foreign, 3)}, which `neurocl {self.command}` did not write, or which "
                f"changed since. Choose another {flag}{', or add --overwrite' * (self.overwrite is not None)}."
            )

    def _is_own(self, name: str, known: list[dict[str, Any]]) -> bool:
        file = self.folder / name
        if not (listed := [receipt for receipt in known if name in receipt["files"]]):
            return self.command in _RECOGNISED and _RECOGNISED[self.command](self.folder, file)
        own = {receipt["files"][name] for receipt in listed if receipt["command"] == self.command}
        return file.is_file() and file_checksum(file) in own

"""A command's output appears whole or not at all: it is written aside, checked by the guard, and then moved in."""

import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from neurocl.errors import NeuroclError
from neurocl.storage.atomic import sync
from neurocl.storage.checksums import file_checksum
from neurocl.storage.ownership import RECEIPTS, Guard, receipts
from neurocl.storage.scratch import remove_abandoned, scratch_folder

_READY = ".neurocl-ready-"
_under_way: dict[Path, Guard] = {}


def _guard_of(path: Path) -> tuple[Path, Guard] | None:
    return next(((aside, guard) for aside, guard in _under_way.items() if path.is_relative_to(aside)), None)


def published(path: Path) -> Path:
    """Where a file that is being written aside will lie. For messages."""
    return found[1].folder / path.relative_to(found[0]) if (found := _guard_of(path)) else path


def reserve(paths: list[Path], inputs: Iterable[Path] = ()) -> None:
    """Have the guard refuse these files now, rather than after the slow work."""
    if paths and (found := _guard_of(paths[0])):
        aside, guard = found
        _under_way[aside] = guard = replace(guard, inputs=[*guard.inputs, *inputs])
        guard.check(str(path.relative_to(aside)) for path in paths)


def _files(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def finish_moving(folder: Path) -> None:
    """Move in each output that is whole. After a kill between two renames, the next command does it."""
    for ready in sorted(folder.glob(f"{_READY}*")):
        names = _files(ready)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            # Another command may be moving them too.
            with suppress(FileNotFoundError):
                (ready / name).replace(folder / name)
        for parent in {(folder / name).parent for name in names}:
            sync(parent)
        shutil.rmtree(ready, ignore_errors=True)


def _publish(aside: Path, guard: Guard) -> None:
    names, stamp = _files(aside), f"{time.time_ns()}-{os.getpid()}"
    guard.check(names)
    for parent in {(guard.folder / name).parent for name in names}:
        replace(guard, folder=parent).check(())
    superseded = [path for path, old in receipts(guard.folder).items() if old["files"].keys() <= set(names)]
    files = {name: file_checksum(aside / name) for name in names}
    (aside / RECEIPTS).mkdir()
    (aside / RECEIPTS / f"{stamp}.json").write_text(json.dumps({"command": guard.command, "files": files}))
    for path in (*aside.rglob("*"), aside):
        sync(path)
    aside.rename(guard.folder / f"{_READY}{stamp}")
    finish_moving(guard.folder)
    for path in superseded:
        path.unlink(missing_ok=True)


@contextmanager
def writing_aside(guard: Guard, names: Iterable[str] = ()) -> Iterator[Path]:
    """A folder to fill, whose files then go into the guard's. `names` are those that are known beforehand."""
    finish_moving(guard.folder)
    guard.check(names)
    made = [folder for folder in (guard.folder, *guard.folder.parents) if not folder.exists()]
    try:
        guard.folder.mkdir(parents=True, exist_ok=True)
        with scratch_folder(guard.folder) as aside:
            _under_way[aside] = guard
            try:
                yield aside
                _publish(aside, _under_way[aside])
            except OSError as error:
                if error.filename and not _guard_of(Path(error.filename)):
                    raise
                file = published(Path(error.filename or aside))
                raise NeuroclError(f"Could not write {file}: {error.strerror}. No earlier file was changed.") from None
            finally:
                del _under_way[aside]
        remove_abandoned(guard.folder)
    except BaseException:
        with suppress(OSError):
            for folder in made:
                folder.rmdir()
        raise

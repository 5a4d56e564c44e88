"""The figures that a run has logged. Needs no torch."""

from pathlib import Path
from typing import Any

from neurocl.storage.checkpoint import list_checkpoints
from neurocl.storage.history import LOG_FILE, parsed

Line = dict[str, Any]


def read_history(run: Path, only_validation: bool = False) -> list[Line]:
    file = run / LOG_FILE
    # What follows the last line break is still being written.
    lines = file.read_bytes().split(b"\n")[:-1] if file.exists() else []
    kept = [line for line in lines[:-2] if b'"val_' in line] + lines[-2:] if only_validation else lines
    return parsed(b"\n".join([*kept, b""]))


def is_validation(line: Line) -> bool:
    return any(name.startswith("val_") for name in line)


def best_line(run: Path, history: list[Line]) -> Line | None:
    """The validation at which the watched metric was best."""
    try:
        step = list_checkpoints(run)[-1].state["progress"]["best_step"]
    except (IndexError, OSError, ValueError, KeyError):
        return None
    return next((line for line in history if line["step"] == step and is_validation(line)), None)

"""The figures that a run has logged. Needs no torch."""

import json
from pathlib import Path
from typing import Any

from neurocl.storage.checkpoint import list_checkpoints

Line = dict[str, Any]


def read_history(run: Path, only_validation: bool = False) -> list[Line]:
    file = run / "metrics.jsonl"
    # What follows the last line break is still being written.
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    kept = [line for line in lines[:-2] if '"val_' in line] + lines[-2:] if only_validation else lines
    return [*map(json.loads, kept)]


def is_validation(line: Line) -> bool:
    return any(name.startswith("val_") for name in line)


def best_line(run: Path, history: list[Line]) -> Line | None:
    """The validation at which the watched metric was best."""
    try:
        step = list_checkpoints(run)[-1].state["progress"]["best_step"]
    except (IndexError, OSError, ValueError, KeyError):
        return None
    return next((line for line in history if line["step"] == step and is_validation(line)), None)

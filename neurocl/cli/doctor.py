import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import typer

if TYPE_CHECKING:
    from neurocl.training.doctor import Finding

CONTEXT = {"allow_extra_args": True, "ignore_unknown_options": True}


def _report(findings: "Iterable[Finding]") -> None:
    levels = set()
    for topic, text, level in findings:
        levels.add(level)
        if os.environ.get("RANK", "0") == "0":
            print(f"{level:<9}{topic:<12}{text}", flush=True)
    if "problem" in levels:
        raise typer.Exit(1)


def command(context: typer.Context) -> None:
    """Check versions, devices, DeepSpeed, Slurm and the disk.

    With a recipe and keys, as for `neurocl train`, also take a few trial steps and report speed and memory.
    """
    from neurocl.config.recipe import read_arguments
    from neurocl.training.doctor import disk, examine

    keys = read_arguments(context.args) if context.args else None
    _report(examine(cpu=keys is not None and str(keys.get("train.device")).lower() == "cpu"))
    if keys is None:
        return _report([disk(Path())])

    from neurocl.engine.backend.launch import leave_ranks
    from neurocl.training.trial import try_recipe

    _report(try_recipe(keys))
    leave_ranks()

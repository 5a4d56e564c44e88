import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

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


def command(
    context: typer.Context,
    gpu: Annotated[str | None, typer.Option(help="Plan the run for this GPU, such as h100 or a100-80.")] = None,
    gpus: Annotated[int | None, typer.Option(min=1, help="How many of them in all; one by default.")] = None,
    scans: Annotated[int | None, typer.Option(min=1, help="The cohort's size, if data.store is a pilot.")] = None,
) -> None:
    """Check versions, devices, DeepSpeed, Slurm and the disk.

    With a recipe and keys, as for `neurocl train`, also take a few trial steps and report speed and memory.
    With --gpu, run nothing, and calculate memory, layout, disk and hours instead.
    """
    from neurocl.config.recipe import read_arguments
    from neurocl.errors import NeuroclError
    from neurocl.training.doctor import disk, examine

    keys = read_arguments(context.args) if context.args else None
    if gpu or gpus or scans:
        if not (gpu and keys):
            raise NeuroclError("A plan needs a recipe and a GPU, as in `pretrain-vit-b data.store=PILOT --gpu h100`.")
        from neurocl.training.planning.plan import plan_run

        return _report(plan_run(keys, gpu, gpus or 1, scans))
    _report(examine(cpu=keys is not None and str(keys.get("train.device")).lower() == "cpu"))
    if keys is None:
        return _report([disk(Path())])

    from neurocl.engine.backend.launch import leave_ranks
    from neurocl.training.trial import try_recipe

    _report(try_recipe(keys))
    leave_ranks()

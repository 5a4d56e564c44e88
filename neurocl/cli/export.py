from pathlib import Path
from typing import Annotated

import typer

from neurocl import api
from neurocl.cli.options import Overwrite


def command(
    run: Annotated[Path, typer.Argument(help="A run, or one folder of its checkpoints.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    format: Annotated[str, typer.Option(help="neurocl, onnx, torch, monai or nnunet.")] = "neurocl",
    overwrite: Overwrite = False,
    trust: Annotated[
        bool, typer.Option("--trust", help="Import the code that the model names. The format neurocl needs none.")
    ] = False,
) -> None:
    """Write a run's weights and preprocessing as a folder to share."""
    api.export(run, out, format=format, overwrite=overwrite, trust=trust)

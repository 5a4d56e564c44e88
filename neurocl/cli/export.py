from pathlib import Path
from typing import Annotated

import typer

from neurocl import api
from neurocl.cli.options import Overwrite


def command(
    run: Annotated[Path, typer.Argument(help="A run, or one folder of its checkpoints.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    overwrite: Overwrite = False,
    trust: Annotated[
        bool, typer.Option("--trust", help="Not needed: exporting imports none of the model's code.")
    ] = False,
) -> None:
    """Write a run's weights and preprocessing as a folder to share."""
    api.export(run, out, overwrite=overwrite, trust=trust)

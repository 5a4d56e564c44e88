from pathlib import Path
from typing import Annotated

import typer

from neurocl import api
from neurocl.cli.options import Overwrite


def command(
    runs: Annotated[list[Path], typer.Argument(help="The folders of two or more runs.")],
    out: Annotated[Path | None, typer.Option(help="A folder for a page with the curves, and the tables.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Show the keys in which runs differ, their curves and their final scores."""
    api.compare(runs, out, overwrite=overwrite)

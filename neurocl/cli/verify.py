from pathlib import Path
from typing import Annotated

import typer

from neurocl import api
from neurocl.errors import NeuroclError, counted


def command(
    path: Annotated[Path, typer.Argument(help="A store, run, checkpoint, study, export or other output folder.")],
) -> None:
    """Check files against their checksums, and name each damaged one with the remedy. Changes nothing."""
    if damage := api.verify(path):
        raise NeuroclError("\n  ".join([f"{counted(len(damage), 'fault')} in {path}:", *damage]))
    print(f"Found no damage in {path}.")

from pathlib import Path
from typing import Annotated

import typer


def command(run: Annotated[Path, typer.Argument(help="The run's folder.")]) -> None:
    """Show a run's state, progress, time left and last checkpoint."""
    from neurocl.training.status import describe

    for topic, text in describe(run).items():
        print(f"{topic:<12}{text}")

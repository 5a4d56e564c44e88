from pathlib import Path
from typing import Annotated

import typer


def command(
    run: Annotated[Path, typer.Argument(help="A run, or one folder of its checkpoints.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
) -> None:
    """Write a run's weights and preprocessing as a folder to share."""
    from neurocl.models.saved.loading import export, open_model

    model = open_model(run)
    export(model, out)
    print(f"Exported step {model.card['step']} to {out}.")

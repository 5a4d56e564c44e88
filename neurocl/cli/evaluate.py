from pathlib import Path
from typing import Annotated

import typer

from neurocl import api
from neurocl.cli.options import Model, Overwrite, Trust


def command(
    model: Model,
    store: Annotated[Path, typer.Argument(help="A store, prepared as the model's was.")],
    out: Annotated[Path, typer.Option(help="The folder for report.html and results.json.")],
    target: Annotated[
        list[str] | None, typer.Option(help="A label column to probe; repeat for more. Default: the first six.")
    ] = None,
    include_seen: Annotated[
        bool, typer.Option("--include-seen", help="Also use the subjects that the model was trained on.")
    ] = False,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Judge a model on subjects that it has not seen; an encoder beside simple controls."""
    api.evaluate(model, store, out, target=target or (), include_seen=include_seen, overwrite=overwrite, trust=trust)
    print(f"See {out / 'report.html'}")

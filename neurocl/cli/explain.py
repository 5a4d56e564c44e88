from pathlib import Path
from typing import Annotated

import typer

from neurocl import api
from neurocl.cli.options import Model, Overwrite, Source, Trust


def command(
    model: Model,
    source: Source,
    out: Annotated[Path, typer.Option(help="The folder for the maps, their mean and report.html.")],
    masks: Annotated[Path | None, typer.Option(help="Brain masks, if the model was trained on masked scans.")] = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Map where in each scan a model of classes or values is most sensitive."""
    api.explain(model, source, out, masks=masks, overwrite=overwrite, trust=trust)

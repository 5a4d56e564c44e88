import glob
from pathlib import Path
from typing import Annotated

import typer

from neurocl import api
from neurocl.cli.options import Model, Overwrite, Source, Trust
from neurocl.errors import counted


def command(
    model: Model,
    source: Source,
    out: Annotated[Path, typer.Option(help="The TSV file to write.")],
    masks: Annotated[Path | None, typer.Option(help="Brain masks, if the model was trained on masked scans.")] = None,
    overwrite: Overwrite = False,
    trust: Trust = False,
) -> None:
    """Write the encoder's features of each scan as a table."""
    from neurocl.data.tables.files import write_table
    from neurocl.storage.atomic import remove_partial_files
    from neurocl.storage.ownership import Guard

    guard = Guard("embed", out.parent, overwrite, [source])
    guard.check([out.name])
    table = api.embed(model, source, masks=masks, trust=trust)
    guard.check([out.name])
    out.parent.mkdir(parents=True, exist_ok=True)
    remove_partial_files(out.parent, glob.escape(out.name))
    write_table(table, out)
    print(f"Wrote {table.shape[1] - 3} features of {counted(len(table), 'scan')} to {out}.")

from pathlib import Path
from typing import Annotated

import typer


def command(
    model: Annotated[Path, typer.Argument(help="An export or a run.")],
    source: Annotated[Path, typer.Argument(help="Raw scans or a store.")],
    out: Annotated[Path, typer.Option(help="The TSV file to write.")],
    masks: Annotated[Path | None, typer.Option(help="Brain masks, if the model was trained on masked scans.")] = None,
) -> None:
    """Write the encoder's features of each scan as a table."""
    import pandas as pd

    from neurocl.data.prepare.source import open_source
    from neurocl.data.tables.files import write_table
    from neurocl.models.inference import best_device, run_on_scans
    from neurocl.models.saved.loading import open_model

    saved, device = open_model(model), best_device()
    encoder = saved.encoder().to(device)
    with open_source(source, saved.preprocessing, masks) as store:
        features = pd.DataFrame(run_on_scans(encoder, store, range(len(store)), device).numpy()).add_prefix("f")
        out.parent.mkdir(parents=True, exist_ok=True)
        write_table(store.scans[["path", "subject", "session"]].join(features), out)
    print(f"Wrote {features.shape[1]} features of {len(features)} scans to {out}.")

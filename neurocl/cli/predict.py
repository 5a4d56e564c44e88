from pathlib import Path
from typing import Annotated

import typer


def command(
    model: Annotated[Path, typer.Argument(help="An export or a run.")],
    source: Annotated[Path, typer.Argument(help="Raw scans or a store.")],
    out: Annotated[Path, typer.Option(help="The folder to write.")],
    masks: Annotated[Path | None, typer.Option(help="Brain masks, if the model was trained on masked scans.")] = None,
    ensemble: Annotated[
        list[Path] | None, typer.Option(help="Segmentation: a further model, such as another fold, to average with.")
    ] = None,
    box: Annotated[
        tuple[int, int, int, int, int, int] | None,
        typer.Option(metavar="I0 J0 K0 I1 J1 K1", help="Promptable: two corners on one slice, in the scan's voxels."),
    ] = None,
    point: Annotated[
        tuple[int, int, int] | None, typer.Option(metavar="I J K", help="Promptable: a voxel inside the structure.")
    ] = None,
) -> None:
    """Predict labels (a table) or masks (on each scan's own grid)."""
    from neurocl.errors import NeuroclError
    from neurocl.models.saved.loading import open_model
    from neurocl.tasks import find_task

    saved = open_model(model)
    task = find_task(saved.card["task"])
    options = {"masks": masks, "ensemble": ensemble, "box": box, "point": point}
    given = {name: value for name, value in options.items() if value}
    for name in given.keys() - set(task.predict_options):
        raise NeuroclError(f"--{name} does not apply to a {saved.card['task']} model.")
    task.predict(saved, source, out, **given)

from pathlib import Path
from typing import Annotated

import typer


def command(
    model: Annotated[Path, typer.Argument(help="An export or a run.")],
    store: Annotated[Path, typer.Argument(help="A store, prepared as the model's was.")],
    out: Annotated[Path, typer.Option(help="The folder for report.html and results.json.")],
    target: Annotated[
        list[str] | None, typer.Option(help="A label column to probe; repeat for more. Default: the first six.")
    ] = None,
    include_seen: Annotated[
        bool, typer.Option("--include-seen", help="Also use the subjects that the model was trained on.")
    ] = False,
) -> None:
    """Judge a model on subjects that it has not seen; an encoder beside simple controls."""
    from neurocl.data.prepare.source import require_preprocessing
    from neurocl.data.store import open_store
    from neurocl.errors import NeuroclError
    from neurocl.models.saved.loading import open_model
    from neurocl.tasks import find_task

    saved, scans = open_model(model), open_store(store)
    require_preprocessing(scans, saved.preprocessing)
    if own_report := getattr(find_task(saved.card["task"]), "report", None):
        if target:
            raise NeuroclError(f"--target does not apply to a {saved.card['task']} model.")
        own_report(saved, scans, out, include_seen)
        return

    from neurocl.evaluation.encoder.judge import judge_encoder
    from neurocl.evaluation.encoder.summary import print_results

    print_results(judge_encoder(saved, scans, out, target or (), include_seen))
    print(f"See {out / 'report.html'}")

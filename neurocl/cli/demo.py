from pathlib import Path
from typing import Annotated

import typer


def command(
    out: Annotated[Path, typer.Option(help="The folder for the scans, the run and the report.")] = Path("demo"),
) -> None:
    """Pretrain on a synthetic cohort and judge the result. Needs no data, network or GPU."""
    from neurocl.config.recipe import read_arguments
    from neurocl.data.store import open_store
    from neurocl.engine.hook import Request
    from neurocl.evaluation.encoder.judge import judge_encoder
    from neurocl.evaluation.encoder.summary import print_results
    from neurocl.models.saved.loading import open_model
    from neurocl.system.process import catching_signals
    from neurocl.training.run import train
    from neurocl.training.stores import make_synthetic_store

    print("1. A synthetic cohort: head phantoms with two visits each, from three sites.", flush=True)
    store = make_synthetic_store(out / "synthetic")

    print("\n2. Pretraining: a person's two visits are drawn together, other people's apart.", flush=True)
    run, report = out / "run", out / "report"
    keys = read_arguments(["demo"]) | {"data.store": str(store), "run.dir": str(run)}
    with catching_signals():
        if train(keys) is not Request.FINISH:
            return

    print("\n3. Judging the encoder on the subjects that it has not seen.", flush=True)
    results = judge_encoder(open_model(run), open_store(store), report, ["age", "sex"])
    print_results(results)
    retrieval = results["retrieval"]["all"]
    top1 = {name: figure["value"] for name, figure in retrieval["metrics"]["top1"]["features"].items()}
    print(
        f"\nHeld-out retrieval (top-1, the other visit among {retrieval['gallery']} scans): "
        f"{top1['untrained']:.0%} before training, {top1['encoder']:.0%} after; chance is {top1['chance']:.0%}.\n"
        f"The cohort is synthetic, so this says nothing of real scans. Report: {report / 'report.html'}"
    )

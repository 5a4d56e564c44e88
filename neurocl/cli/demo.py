from pathlib import Path
from typing import Annotated

import typer


def command(
    out: Annotated[Path, typer.Option(help="The folder for the scans, the runs and the report.")] = Path("demo"),
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="Draws the cohort and seeds the training.")] = 0,
    only_scans: Annotated[bool, typer.Option("--only-scans", help="Write the raw scans, and stop.")] = False,
) -> None:
    """Pretrain on a synthetic cohort, and compare with training from scratch. Needs no data, network or GPU."""
    from neurocl.demo import run_demo, write_scans

    if only_scans:
        print(f"The synthetic scans are listed in {write_scans(out / 'synthetic', seed)}")
    else:
        run_demo(out, seed)

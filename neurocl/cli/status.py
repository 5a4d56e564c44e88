from pathlib import Path
from typing import Annotated

import typer


def command(run: Annotated[list[Path], typer.Argument(help="The folders of runs or studies.")]) -> None:
    """Show the state, progress, time left and metrics of runs or of a study."""
    from neurocl.studies.plan import PLAN_FILE
    from neurocl.studies.status import describe_study
    from neurocl.training.status import describe

    described: dict[Path, dict[str, str]] = {}
    for folder in run:
        described[folder], begun = describe_study(folder) if (folder / PLAN_FILE).exists() else (describe(folder), [])
        described |= {own: describe(own) for own in begun}
    for index, (folder, lines) in enumerate(described.items()):
        if len(described) > 1:
            print("\n" * bool(index) + str(folder))
        for topic, text in lines.items():
            print(f"{topic:<12}{text}")

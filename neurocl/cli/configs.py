from pathlib import Path
from typing import Annotated

import typer


def command(out: Annotated[Path | None, typer.Option(help="Copy them here; existing files are kept.")] = None) -> None:
    """List the shipped recipes and launch files, or copy them to edit."""
    from neurocl.config.shipped import FOLDERS, shipped
    from neurocl.storage.atomic import write_bytes

    for folder in FOLDERS:
        files = sorted(shipped(folder).iterdir())
        print(f"{out / folder if out else shipped(folder)}: {', '.join(file.stem for file in files)}")
        if out:
            (out / folder).mkdir(parents=True, exist_ok=True)
            for file in files:
                if not (out / folder / file.name).exists():
                    write_bytes(out / folder / file.name, file.read_bytes())

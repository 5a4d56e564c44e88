"""Where the recipes and launch files that ship with the package are."""

from pathlib import Path

FOLDERS = ("recipes", "accelerate_configs", "ds_configs")


def shipped(folder: str) -> Path:
    """A wheel has the launch files inside the package; a checkout has them at its root."""
    here = Path(__file__).parent
    return here / folder if (here / folder).is_dir() else here.parents[1] / folder

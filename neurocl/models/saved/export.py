"""Weights and card as a folder to share."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from safetensors.torch import save

from neurocl.errors import NeuroclError
from neurocl.models.saved.loading import SavedModel
from neurocl.models.saved.readme import write_readme
from neurocl.storage.atomic import write_bytes, write_json
from neurocl.storage.checksums import file_checksum, sealed
from neurocl.storage.outputs import writing_aside
from neurocl.storage.ownership import Guard, is_run

_WEIGHTS, _HISTORY, _CARD = "model.safetensors", "history.jsonl", "config.json"


def public_card(model: SavedModel) -> dict[str, Any]:
    """Subject IDs stay behind; scans are named by a hash of their voxels."""
    card = model.card.as_json()
    card["seen"].pop("subjects", None)
    return card


def exporting(model: SavedModel, out: Path, overwrite: bool, names: Sequence[str]) -> AbstractContextManager[Path]:
    """A folder to fill. One that holds other files must have some of these `names`, as an earlier export does."""
    if is_run(out) or (out / "state.json").exists():
        raise NeuroclError(f"{out} holds other files, those of a run. Choose an empty folder for --out.")
    if not overwrite and any(out.glob("[!.]*")) and not any((out / name).exists() for name in names):
        raise NeuroclError(f"{out} holds other files. Choose an empty folder for --out, or add --overwrite.")
    return writing_aside(Guard("export", out, overwrite, [model.path / _WEIGHTS]), names)


def write_export(model: SavedModel, out: Path, overwrite: bool = False) -> None:
    left_out = tuple(model.card.training_only)
    with exporting(model, out, overwrite, (_WEIGHTS, _CARD)) as aside:
        weights = {name: tensor for name, tensor in model.weights().items() if not name.startswith(left_out)}
        write_bytes(aside / _WEIGHTS, save(weights))
        write_bytes(aside / _HISTORY, model.read_log())
        files = {name: file_checksum(aside / name) for name in (_WEIGHTS, _HISTORY)}
        version = model.preprocessing.format_version
        write_json(aside / _CARD, sealed(public_card(model) | {"format_version": version, "files": files}))
        write_readme(model, aside, out, "neurocl")

"""Weights and card as a folder to share."""

from pathlib import Path

from safetensors.torch import save

from neurocl.errors import NeuroclError
from neurocl.models.saved.loading import SavedModel
from neurocl.storage.atomic import write_bytes, write_json
from neurocl.storage.checksums import file_checksum, sealed
from neurocl.storage.outputs import writing_aside
from neurocl.storage.ownership import Guard, is_run

_WEIGHTS, _HISTORY, _CARD = "model.safetensors", "history.jsonl", "config.json"


def write_export(model: SavedModel, out: Path, overwrite: bool = False) -> None:
    """Subject IDs stay behind; scans are named by a hash of their voxels."""
    if is_run(out) or (out / "state.json").exists():
        raise NeuroclError(f"{out} holds other files, those of a run. Choose an empty folder for --out.")
    if not overwrite and any(out.glob("[!.]*")) and not any((out / name).exists() for name in (_WEIGHTS, _CARD)):
        raise NeuroclError(f"{out} holds other files. Choose an empty folder for --out, or add --overwrite.")
    left_out, card = tuple(model.card.training_only), model.card.as_json()
    card["seen"].pop("subjects", None)
    with writing_aside(Guard("export", out, overwrite, [model.path / _WEIGHTS]), (_WEIGHTS, _HISTORY, _CARD)) as aside:
        weights = {name: tensor for name, tensor in model.weights().items() if not name.startswith(left_out)}
        write_bytes(aside / _WEIGHTS, save(weights))
        write_bytes(aside / _HISTORY, model.read_log())
        files = {name: file_checksum(aside / name) for name in (_WEIGHTS, _HISTORY)}
        write_json(aside / _CARD, sealed(card | {"format_version": model.preprocessing.format_version, "files": files}))

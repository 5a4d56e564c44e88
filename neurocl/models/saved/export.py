"""Weights and card as a folder to share."""

import json
from pathlib import Path

from safetensors.torch import save

from neurocl.errors import NeuroclError
from neurocl.models.saved.loading import FORMAT_VERSION, SavedModel
from neurocl.storage.atomic import write_bytes, write_json, write_text


def write_export(model: SavedModel, out: Path) -> None:
    """Subject IDs stay behind; scans are named by a hash of their voxels."""
    if out.exists() and any(out.iterdir()) and not (out / "model.safetensors").exists():
        raise NeuroclError(f"{out} holds other files. Choose an empty folder for --out.")
    left_out = tuple(model.card.training_only)
    weights = save({name: tensor for name, tensor in model.weights().items() if not name.startswith(left_out)})
    card = model.card.as_json()
    card["seen"].pop("subjects", None)
    out.mkdir(parents=True, exist_ok=True)
    # Without config.json a half-replaced export does not open.
    (out / "config.json").unlink(missing_ok=True)
    write_bytes(out / "model.safetensors", weights)
    write_text(out / "history.jsonl", "".join(json.dumps(line) + "\n" for line in model.history))
    write_json(out / "config.json", card | {"format_version": FORMAT_VERSION})

"""Trained models on disk: an export, a run or one of its checkpoints."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from neurocl.data.preprocessing import Preprocessing
from neurocl.errors import NeuroclError
from neurocl.models.encoders.base import Encoder, EncoderSettings, build_encoder
from neurocl.storage.atomic import write_bytes, write_json
from neurocl.storage.checkpoint import Checkpoint, DamagedCheckpoint, list_checkpoints

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def load_weights(module: nn.Module, weights: Mapping[str, Tensor], source: Path, absent: Any = ()) -> None:
    """All of the module's weights except the names in `absent`, or an error: never a partial load."""
    own = module.state_dict()
    problems = [f"{name} is missing" for name in own if name not in weights and name not in absent]
    for name, tensor in weights.items():
        if name not in own:
            problems.append(f"{name} has no place")
        elif tensor.shape != own[name].shape:
            problems.append(f"{name} is {list(tensor.shape)} and the model's is {list(own[name].shape)}")
    if problems:
        more = f", and {len(problems) - 3} more" if len(problems) > 3 else ""
        raise NeuroclError(f"The weights in {source} do not fit the model: {'; '.join(problems[:3])}{more}.")
    module.load_state_dict(weights, strict=False)


@dataclass(frozen=True)
class SavedModel:
    """`card` is what docs/formats.md lists for config.json; `history` has the lines of metrics.jsonl."""

    path: Path
    card: dict[str, Any]
    read_weights: Callable[[], dict[str, Tensor]]
    history: list[dict[str, Any]]

    @property
    def preprocessing(self) -> Preprocessing:
        return Preprocessing.model_validate(self.card["preprocessing"])

    def weights(self, prefix: str = "") -> dict[str, Tensor]:
        return {name.removeprefix(prefix): v for name, v in self.read_weights().items() if name.startswith(prefix)}

    def encoder_card(self) -> dict[str, Any]:
        if "encoder" not in self.card:
            raise NeuroclError(f"{self.path} is a {self.card['task']} model without a neurocl ResNet or ViT encoder.")
        return self.card["encoder"]

    def untrained_encoder(self) -> Encoder:
        card = self.encoder_card()
        return build_encoder(EncoderSettings(**card["settings"]), card["channels"], card["shape"]).eval()

    def encoder(self) -> Encoder:
        encoder = self.untrained_encoder()
        load_weights(encoder, self.weights("encoder."), self.path)
        return encoder


def _read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _from_checkpoint(checkpoint: Checkpoint) -> SavedModel:
    checkpoint.verify(skip="optimizer")
    card = {**checkpoint.state["card"], "step": checkpoint.state["progress"]["step"]}
    # Read now: a run that is still going may remove this checkpoint.
    weights = dict(checkpoint.tensors("weights"))
    return SavedModel(checkpoint.path, card, lambda: weights, _read_lines(checkpoint.history))


def _from_export(folder: Path) -> SavedModel:
    try:
        card = json.loads((folder / "config.json").read_text())
        version = card["format_version"]
    except (ValueError, KeyError):
        raise NeuroclError(f"{folder / 'config.json'} was not written by `neurocl export`.") from None
    if version > FORMAT_VERSION:
        raise NeuroclError(f"{folder} has export format {version}. Upgrade neurocl to read it.")

    def read_weights() -> dict[str, Tensor]:
        try:
            return load_file(folder / "model.safetensors")
        except (SafetensorError, FileNotFoundError) as error:
            raise NeuroclError(f"{folder / 'model.safetensors'} is damaged ({error}). Export it again.") from None

    return SavedModel(folder, card, read_weights, _read_lines(folder / "history.jsonl"))


def _at_epoch(checkpoints: list[Checkpoint], epoch: int, run: Path) -> Checkpoint:
    per_epoch = checkpoints[-1].state["progress"]["steps_per_epoch"]
    milestones = {found.step // per_epoch: found for found in checkpoints if found.step % per_epoch == 0}
    reached = [kept for kept in milestones if kept <= epoch]
    if not reached:
        raise NeuroclError(f"{run} has no milestone up to epoch {epoch}. It has epochs {list(milestones)}.")
    if max(reached) != epoch:
        log.warning("%s has no milestone at epoch %d; using epoch %d.", run, epoch, max(reached))
    return milestones[max(reached)]


def open_model(path: Path | str, epoch: int | None = None) -> SavedModel:
    """Of a run, this takes the milestone at `epoch`, or else its result: the best or the newest, as its task says."""
    path = Path(path)
    checkpoints = list_checkpoints(path)
    if epoch and not checkpoints:
        raise NeuroclError(f"An epoch can be chosen only from a run with checkpoints, and {path} is none.")
    if epoch:
        return _from_checkpoint(_at_epoch(checkpoints, epoch, path))
    if (path / "config.json").is_file():
        return _from_export(path)
    if (path / "state.json").is_file():
        return _from_checkpoint(Checkpoint(path))
    for checkpoint in reversed(checkpoints):
        try:
            newest = _from_checkpoint(checkpoint)
        except DamagedCheckpoint as error:
            log.warning("%s", error)
            continue
        best_step = checkpoint.state["progress"]["best_step"] if newest.card["result"] == "best" else None
        best = [found for found in checkpoints if found.step == best_step != checkpoint.step]
        if not best:
            return newest
        log.info("Using the best checkpoint, %s.", best[-1].path)
        chosen = _from_checkpoint(best[-1])
        return SavedModel(chosen.path, chosen.card, chosen.read_weights, newest.history)
    raise NeuroclError(f"{path} is neither an export nor a run with a whole checkpoint.")


def export(model: SavedModel, out: Path) -> None:
    """Write weights and card for sharing. Subject IDs stay behind; scans are named by a hash of their voxels."""
    if out.exists() and any(out.iterdir()) and not (out / "model.safetensors").exists():
        raise NeuroclError(f"{out} holds other files. Choose an empty folder for --out.")
    weights = save(model.weights())
    card = {**model.card, "format_version": FORMAT_VERSION, "seen": {"scans": model.card["seen"]["scans"]}}
    out.mkdir(parents=True, exist_ok=True)
    # Without config.json a half-replaced export does not open.
    (out / "config.json").unlink(missing_ok=True)
    write_bytes(out / "model.safetensors", weights)
    write_bytes(out / "history.jsonl", "".join(json.dumps(line) + "\n" for line in model.history).encode())
    write_json(out / "config.json", card)


def load_encoder(path: Path | str) -> nn.Module:
    """The backbone of an export or a run, in evaluation mode: `[B, C, X, Y, Z]` to features `[B, D]`.

    Its attribute `preprocessing` says how its scans were prepared.
    """
    model = open_model(path)
    encoder = model.encoder()
    encoder.preprocessing = model.preprocessing  # type: ignore[assignment]
    return encoder

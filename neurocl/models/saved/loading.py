"""Trained models on disk: an export, a run or one of its checkpoints."""

import json
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from neurocl.data.preprocessing import Preprocessing
from neurocl.errors import NeuroclError
from neurocl.models.encoders.base import Encoder
from neurocl.models.encoders.settings import encoder_settings
from neurocl.models.saved.card import ModelCard, NetworkCard
from neurocl.registry import ENCODERS, TASKS, Registry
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


def require_trust(source: object, registry: Registry, name: str, trust: bool) -> None:
    """A saved model may be a stranger's, and importing a module runs it."""
    if registry.is_foreign(name) and not trust:
        raise NeuroclError(
            f"{source} names the code {name}, which is neither part of neurocl nor an installed plug-in. "
            "If you trust it, add --trust (in Python, trust=True; in a recipe, model.trust=true)."
        )


@dataclass(frozen=True)
class SavedModel:
    """`history` has the lines of metrics.jsonl. Unless it is `trusted`, no foreign code is imported for it."""

    path: Path
    card: ModelCard
    read_weights: Callable[[], dict[str, Tensor]]
    history: list[dict[str, Any]]
    trusted: bool = False

    @property
    def preprocessing(self) -> Preprocessing:
        return self.card.preprocessing

    def identity(self) -> dict[str, Any]:
        """Which model a report is about."""
        return {"path": str(self.path), "task": self.card.task, "step": self.card.step}

    def weights(self, prefix: str = "") -> dict[str, Tensor]:
        return {name.removeprefix(prefix): v for name, v in self.read_weights().items() if name.startswith(prefix)}

    def allowed(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A network's `settings` from the card, once its name may be looked up."""
        require_trust(self.path, ENCODERS, str(settings.get("name")), self.trusted)
        return settings

    def encoder_card(self) -> NetworkCard:
        if self.card.encoder is None:
            raise NeuroclError(f"{self.path} is a {self.card.task} model without an encoder that stands alone.")
        return self.card.encoder

    def untrained_encoder(self) -> Encoder:
        card = self.encoder_card()
        return encoder_settings(self.allowed(card.settings)).build(card.channels, card.shape).eval()

    def encoder(self) -> Encoder:
        encoder = self.untrained_encoder()
        load_weights(encoder, self.weights("encoder."), self.path)
        return encoder


def _read_card(content: Mapping[str, Any], source: Path) -> ModelCard:
    try:
        return ModelCard.model_validate(content)
    except ValidationError as error:
        entry = ".".join(map(str, error.errors()[0]["loc"]))
        raise NeuroclError(f"The model card of {source} is damaged at `{entry}`: {error.errors()[0]['msg']}.") from None


def _read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def _from_checkpoint(checkpoint: Checkpoint) -> SavedModel:
    checkpoint.verify(skip="optimizer")
    card = _read_card({**checkpoint.state["card"], "step": checkpoint.state["progress"]["step"]}, checkpoint.path)
    # Read now: a run that is still going may remove this checkpoint.
    weights = dict(checkpoint.tensors("weights"))
    return SavedModel(checkpoint.path, card, lambda: weights, _read_lines(checkpoint.history))


def _from_export(folder: Path) -> SavedModel:
    try:
        card = json.loads((folder / "config.json").read_text())
        version = card.pop("format_version")
    except (ValueError, KeyError):
        raise NeuroclError(f"{folder / 'config.json'} was not written by `neurocl export`.") from None
    if version > FORMAT_VERSION:
        raise NeuroclError(f"{folder} has export format {version}. Upgrade neurocl to read it.")

    def read_weights() -> dict[str, Tensor]:
        try:
            return load_file(folder / "model.safetensors")
        except (SafetensorError, FileNotFoundError) as error:
            raise NeuroclError(f"{folder / 'model.safetensors'} is damaged ({error}). Export it again.") from None

    return SavedModel(folder, _read_card(card, folder), read_weights, _read_lines(folder / "history.jsonl"))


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
        best_step = checkpoint.state["progress"]["best_step"] if newest.card.result == "best" else None
        best = [found for found in checkpoints if found.step == best_step != checkpoint.step]
        if not best:
            return newest
        log.info("Using the best checkpoint, %s.", best[-1].path)
        return replace(_from_checkpoint(best[-1]), history=newest.history)
    raise NeuroclError(f"{path} is neither an export nor a run with a whole checkpoint.")


def open_trusted(path: Path, trust: bool) -> SavedModel:
    """For running the model, which needs its task and its network."""
    saved = replace(open_model(path), trusted=trust)
    require_trust(path, TASKS, saved.card.task, trust)
    if saved.card.encoder:
        saved.allowed(saved.card.encoder.settings)
    return saved

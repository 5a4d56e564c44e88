"""From dotted keys to the task and its checked settings."""

from collections.abc import Mapping
from typing import Any

from neurocl.config.settings import Settings
from neurocl.engine.task import Task
from neurocl.errors import NeuroclError
from neurocl.models.encoders.base import ARCHITECTURE
from neurocl.models.saved.loading import SavedModel, open_model
from neurocl.storage.checkpoint import Checkpoint
from neurocl.tasks import find_task


def task_of(keys: Mapping[str, Any]) -> type[Task]:
    return find_task(keys.get("task.name") or "contrastive")


def resolve(keys: Mapping[str, Any], encoder: Mapping[str, Any] | None = None) -> Settings:
    """`encoder` has the saved settings of `model.init_from`, which supply the architecture."""
    kind = task_of(keys).Settings
    if encoder is None:
        return kind.parse(keys)
    inherited = {f"model.{name}": encoder[name] for name in ARCHITECTURE if name in encoder}
    inherited = {key: value for key, value in inherited.items() if key in kind.keys()}  # noqa: SIM118
    asked = kind.parse({**keys} if "model.name" in keys else {**inherited, **keys}).flat()
    differences = [
        f"{key}={asked[key]} (it has {'that unset' if value is None else value})"
        for key, value in inherited.items()
        if key in keys and asked[key] != value
    ]
    if differences:
        raise NeuroclError(
            f"The weights in {keys['model.init_from']} do not fit {', '.join(differences)}. "
            "Leave those keys out, and the architecture is taken from the weights."
        )
    return kind.parse({**keys, **inherited})


def resolve_alone(keys: Mapping[str, Any]) -> Settings:
    """Opens nothing. With model.init_from, the keys of the architecture are known only once it is opened."""
    inherits = bool(keys.get("model.init_from"))
    return resolve({k: v for k, v in keys.items() if not (inherits and k.startswith("model.") and "init_" not in k)})


def resolve_with_parent(keys: Mapping[str, Any], checkpoint: Checkpoint | None) -> tuple[Settings, SavedModel | None]:
    """The final settings, and the model to start from. A run with a checkpoint no longer needs that model."""
    settings = resolve_alone(keys)
    if not settings.model.init_from:
        return settings, None
    parent = None if checkpoint else open_model(settings.model.init_from, settings.model.init_epoch)
    card = parent.card if parent else checkpoint.state["card"] if checkpoint else {}
    return resolve(keys, card.get("encoder", {}).get("settings")), parent

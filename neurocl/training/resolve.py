"""From dotted keys to the task and its checked settings."""

from collections.abc import Mapping
from typing import Any

from neurocl.config.settings import Settings
from neurocl.engine.task import Task
from neurocl.errors import NeuroclError
from neurocl.models.encoder import ARCHITECTURE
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
        f"{key}={asked[key]} (it has {v})" for key, v in inherited.items() if key in keys and asked[key] != v
    ]
    if differences:
        raise NeuroclError(
            f"The weights in {keys['model.init_from']} do not fit {', '.join(differences)}. "
            "Leave those keys out, and the architecture is taken from the weights."
        )
    return kind.parse({**keys, **inherited})

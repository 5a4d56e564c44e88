"""The model card: what travels with the weights."""

import logging
from importlib.metadata import version
from typing import Any

from neurocl.engine.task import Task
from neurocl.models.saved.loading import SavedModel

log = logging.getLogger(__name__)


def build_card(task: Task, parent: SavedModel | None) -> dict[str, Any]:
    store, rows = task.store, task.train_rows.tolist()
    inherited = parent.card["seen"] if parent else {}
    card = {
        "neurocl": version("neurocl"),
        "task": task.settings.task.name,
        "result": task.result,
        "preprocessing": store.preprocessing.model_dump(mode="json"),
        "seen": {
            "scans": sorted({*map(store.digest, rows), *inherited.get("scans", ())}),
            "subjects": sorted({*store.scans["subject"].iloc[rows], *inherited.get("subjects", ())}),
        },
        **task.card(),
    }
    if parent:
        card["parents"] = [*parent.card.get("parents", ()), {key: parent.card[key] for key in ("task", "step")}]
        was, now = parent.card["preprocessing"], card["preprocessing"]
        if changes := [f"{key} {was.get(key)} -> {now[key]}" for key in now if was.get(key) != now[key]]:
            log.warning("%s was trained on scans prepared differently: %s.", parent.path, "; ".join(changes))
    return card

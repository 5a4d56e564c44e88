"""Contrastive pretraining, fine-tuning and segmentation of 3D medical images.

The public names are listed in docs/api.md. They load on first use, so that `neurocl --help` never imports torch.
"""

from importlib import import_module
from typing import Any

__all__ = ["NeuroclError", "distributed", "load_encoder", "losses", "open_store"]

_HOMES = {"NeuroclError": "errors", "load_encoder": "models.saved.loading", "open_store": "data.store"}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"neurocl.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"neurocl.{name}")
    raise AttributeError(f"module 'neurocl' has no attribute {name!r}")

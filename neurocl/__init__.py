"""Self-supervised pretraining, fine-tuning and segmentation of 3D medical images.

The public names are listed in docs/api.md. Heavy ones load on first use, so that `neurocl --help` never imports torch.
"""

from importlib import import_module
from typing import Any

from neurocl.api import (
    compare,
    embed,
    evaluate,
    explain,
    export,
    load_encoder,
    load_model,
    predict,
    prepare,
    study,
    train,
    verify,
)
from neurocl.errors import NeuroclError
from neurocl.version import __version__

__all__ = [
    "NeuroclError",
    "__version__",
    "compare",
    "distributed",
    "embed",
    "evaluate",
    "explain",
    "export",
    "extend",
    "load_encoder",
    "load_model",
    "losses",
    "open_store",
    "predict",
    "prepare",
    "study",
    "train",
    "verify",
]


def __getattr__(name: str) -> Any:
    if name == "open_store":
        return import_module("neurocl.data.store").open_store
    if name in __all__:
        return import_module(f"neurocl.{name}")
    raise AttributeError(f"module 'neurocl' has no attribute {name!r}")

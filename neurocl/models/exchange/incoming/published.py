"""Another tool's weights as a `SavedModel` to start from."""

import logging
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from neurocl.data.preprocessing import Preprocessing
from neurocl.errors import NeuroclError, some
from neurocl.models.encoders.settings import encoder_settings
from neurocl.models.exchange.incoming import resnets, unets, vits
from neurocl.models.exchange.incoming.converting import Converted
from neurocl.models.exchange.incoming.files import Source, read_tensors
from neurocl.models.saved.card import PUBLISHED, ModelCard, NetworkCard, Seen
from neurocl.models.saved.loading import SavedModel, misfits
from neurocl.version import __version__

log = logging.getLogger(__name__)

_KNOWN = "a ResNet or ViT of timm, Hugging Face or MONAI, or a U-Net of nnU-Net"


def _network_in(tensors: Mapping[str, Tensor], source: Source) -> tuple[str, ModuleType]:
    """The start of its weights' names, such as `state_dict.module.`, and its family."""
    found = {
        name.removesuffix(sign): family
        for name in tensors
        for family in (resnets, vits, unets)
        for sign in family.SIGNS
        if f".{name}".endswith(f".{sign}") and not f".{name}".endswith(f".decoder.{sign}")
    }
    if not found:
        raise NeuroclError(f"{source.file} is not {_KNOWN}. Its weights are called {some(tensors, 3)}.")
    chosen = [start for start in found if start == f"{source.part}."] or [s for s in found if source.part in s]
    if len(chosen) != 1:
        choices = " or ".join(f"{source.file}#{start.rstrip('.')}" for start in found)
        raise NeuroclError(f"{source.file} holds {len(found)} networks. Choose one: {choices}")
    return chosen[0], found[chosen[0]]


def _check(converted: Converted, settings: Any) -> None:
    """Every weight has its place, and every place its weight."""
    with torch.device("meta"):
        model = torch.nn.ModuleDict({"encoder": (encoder := settings.build(converted.channels, (64, 64, 64)))})
        if any(name.startswith("decoder.") for name in converted.weights) and encoder.can("build_decoder"):
            model["decoder"] = encoder.build_decoder(1)
    fitted_later = ("encoder.tokens.positions", "decoder.head.1.weight", "decoder.head.1.bias")
    weights = {name: tensor for name, tensor in converted.weights.items() if name not in fitted_later}
    if problems := misfits(model, weights, fitted_later):
        raise ValueError(f"it is not quite a {settings.name}: {problems}")
    for name in (name for name, tensor in converted.weights.items() if not tensor.isfinite().all()):
        raise ValueError(f"{name} holds values that are not numbers")


@cache
def _say_once(level: int, message: str) -> None:
    """A study opens its models many times."""
    log.log(level, "%s", message)


def _report(introduction: str, converted: Converted, unused: list[str]) -> None:
    stems = dict.fromkeys(re.sub(r"\.\d+|\.(weight|bias)$", "", name) for name in unused)
    reshaped, left = "; ".join(converted.notes) or "nothing", some(stems, 6) or "nothing"
    _say_once(logging.INFO, f"{introduction}. Reshaped: {reshaped}. Not taken: {left}.")


def open_published(given: Path, source: Source, asked: Mapping[str, Any], quiet: bool = False) -> SavedModel:
    """`asked` are the user's `model.` keys, which settle what the weights leave open."""
    tensors = read_tensors(source.file)
    start, family = _network_in(tensors, source)
    inside = {name.removeprefix(start): tensor for name, tensor in tensors.items() if name.startswith(start)}
    own = {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in inside.items()
        if not re.match(family.HEADS, name)
    }
    try:
        converted = family.convert(own, source.config, asked)
        settings = encoder_settings(converted.settings)
        _check(converted, settings)
    except KeyError as error:
        raise NeuroclError(f"{given} cannot be taken: it is like {_KNOWN}, but lacks {error}.") from None
    except ValidationError as error:
        first = error.errors()[0]
        cause = "".join(f"model.{key}: " for key in first["loc"][:1]) + first["msg"].removeprefix("Value error, ")
        raise NeuroclError(f"{given} cannot be taken: {cause}.") from None
    except (ValueError, TypeError) as error:
        raise NeuroclError(f"{given} cannot be taken: {error}.") from None

    if not quiet:
        unused = [name.removeprefix(start) for name in tensors if name.removeprefix(start) not in own]
        _report(f"{given} is a {settings.name} (licence: {source.licence})", converted, unused)
        for guess in converted.guesses:
            _say_once(logging.WARNING, f"{given} does not say so, but neurocl assumes that {guess}.")
    card = ModelCard(
        neurocl=__version__,
        task=PUBLISHED,
        result="latest",
        preprocessing=Preprocessing(channels=tuple(f"channel_{index}" for index in range(converted.channels))),
        encoder=NetworkCard(settings=settings.architecture(), channels=converted.channels, shape=[]),
        seen=Seen(complete=False),
        origin=source.origin,
        licence=source.licence,
    )
    return SavedModel(given, card, lambda: converted.weights, bytes)

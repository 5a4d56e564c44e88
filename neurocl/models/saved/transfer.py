"""Starting a model from the weights of another."""

import logging
from collections.abc import Collection, Mapping

from torch import Tensor, nn

from neurocl.errors import some
from neurocl.models.encoders.base import Encoder
from neurocl.models.saved.loading import SavedModel, load_weights

log = logging.getLogger(__name__)


def _for_more_channels(weights: Mapping[str, Tensor], module: nn.Module, channels: int) -> dict[str, Tensor]:
    """Repeat one-channel kernels and divide them by the count, so that equal channels give the earlier result."""
    own, widened = module.state_dict(), dict(weights)
    for name, kernel in weights.items():
        if name in own and kernel.ndim > 1:
            outputs, inputs, *sides = kernel.shape
            if own[name].shape == (outputs, inputs * channels, *sides):
                widened[name] = kernel.repeat(1, channels, *[1] * len(sides)) / channels
                log.info("%s was trained on one channel, and is spread over %d.", name, channels)
    return widened


def take_part(
    model: nn.Module, part: str, saved: SavedModel, channels: int, except_for: str | tuple[()] = ()
) -> set[str]:
    """Load all of the submodule `part`, bar the weights under `except_for`, and return their names in the model."""
    module, prefix = model.get_submodule(part), f"{part}." if part else ""
    left = {name for name in module.state_dict() if name.startswith(except_for)}
    weights = {name: tensor for name, tensor in saved.weights(prefix).items() if not name.startswith(except_for)}
    if isinstance(module, Encoder):
        weights = module.fit_weights(weights)
    if len(saved.preprocessing.channels) == 1 < channels:
        weights = _for_more_channels(weights, module, channels)
    load_weights(module, weights, saved.path, left)
    return {prefix + name for name in weights}


def describe_transfer(model: nn.Module, loaded: Collection[str], ignored: Collection[str]) -> str:
    """What was loaded and what is new, by the shortest names that tell the two apart."""
    sizes = {name: weight.numel() for name, weight in model.named_parameters() if name not in ignored}

    def parts(wanted: bool) -> str:
        others = [name for name in sizes if (name in loaded) != wanted]
        names = [name for name in sizes if (name in loaded) == wanted]
        stems = ([".".join(name.split(".")[:depth]) for depth in range(1, name.count(".") + 2)] for name in names)
        shortest = (next(s for s in own if not any(other.startswith(f"{s}.") for other in others)) for own in stems)
        return (
            f"{some(dict.fromkeys(shortest), 8)} ({sum(map(sizes.__getitem__, names)):,} weights)"
            if names
            else "nothing"
        )

    return f"Loaded: {parts(True)}. New: {parts(False)}."

"""The optimizer and its parameter groups."""

from collections import defaultdict
from inspect import ismethod
from typing import Any

import torch
from torch import nn

from neurocl.config.settings import OptimSettings
from neurocl.errors import NeuroclError
from neurocl.optim.muon import Muon


def _layered_parts(model: nn.Module) -> list[list[nn.Module]]:
    """The `layers()` of each part that has them, such as an encoder."""
    if ismethod(layers := getattr(model, "layers", None)):
        return [layers()]
    return [layers for child in model.children() for layers in _layered_parts(child)]


def parameter_groups(model: nn.Module, optim: OptimSettings) -> list[dict[str, Any]]:
    """Groups by weight decay, by `lr_scale` (the encoder's lower rates) and by whether Muon may take them."""
    named = (module for name, module in model.named_modules() if name.rpartition(".")[2] == "encoder")
    encoders: list[Any] = [module for module in named if ismethod(getattr(module, "layers", None))]
    stacks = [layers for encoder in encoders if (layers := encoder.layers())]
    if not stacks and (optim.layer_decay < 1 or optim.name == "muon"):
        raise NeuroclError("optim.layer_decay and optim.name=muon need a model with an encoder that has `layers`.")
    if not encoders and optim.encoder_lr_scale < 1:
        raise NeuroclError("optim.encoder_lr_scale needs a model with an encoder, such as model.name=resunet.")
    in_encoder = {weight for encoder in encoders for weight in encoder.parameters()}
    heights = {
        w: len(layers) - depth for layers in stacks for depth, layer in enumerate(layers) for w in layer.parameters()
    }
    first = {weight for layers in stacks for weight in layers[0].parameters()}
    inner = {weight for layers in _layered_parts(model) for layer in layers for weight in layer.parameters()} - first
    grouped = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            # Norms, biases and learned tokens or positions do not decay.
            is_matrix = parameter.ndim > 1 and name.endswith("weight")
            hidden = optim.name == "muon" and is_matrix and parameter in inner
            scale = optim.layer_decay ** heights.get(parameter, 0) * (
                optim.encoder_lr_scale if parameter in in_encoder else 1
            )
            grouped[optim.weight_decay if is_matrix else 0.0, scale, hidden].append(parameter)
    return [
        {"params": parameters, "weight_decay": decay, "lr_scale": scale, "hidden": hidden}
        for (decay, scale, hidden), parameters in grouped.items()
    ]


def build_optimizer(model: nn.Module, optim: OptimSettings) -> torch.optim.Optimizer:
    groups = parameter_groups(model, optim)
    if optim.name == "sgd":
        return torch.optim.SGD(groups, optim.lr, momentum=optim.momentum)
    if optim.name == "rmsprop":
        return torch.optim.RMSprop(groups, optim.lr, momentum=optim.momentum)
    kind = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "muon": Muon}[optim.name]
    return kind(groups, optim.lr, betas=(optim.momentum, optim.beta2), fused=True)

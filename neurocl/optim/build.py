"""The optimizer and its parameter groups."""

from collections import defaultdict
from typing import Any

import torch
from torch import nn

from neurocl.config.settings import OptimSettings
from neurocl.errors import NeuroclError
from neurocl.optim.muon import Muon


def parameter_groups(model: nn.Module, optim: OptimSettings) -> list[dict[str, Any]]:
    """Groups by weight decay, by `lr_scale` (layer-wise decay) and by whether Muon may take them.

    The last two follow `model.encoder.layers()`, the encoder's parts from input to output.
    """
    layers = model.encoder.layers() if hasattr(getattr(model, "encoder", None), "layers") else []  # type: ignore[union-attr, operator]
    if not layers and (optim.layer_decay < 1 or optim.name == "muon"):
        raise NeuroclError("optim.layer_decay and optim.name=muon need a model built on a neurocl ResNet or ViT.")
    depths = {parameter: depth for depth, layer in enumerate(layers) for parameter in layer.parameters()}
    grouped = defaultdict(list)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad:
            depth = depths.get(parameter, len(layers))
            # Norms, biases and learned tokens or positions do not decay.
            is_matrix = parameter.ndim > 1 and name.endswith("weight")
            hidden = optim.name == "muon" and is_matrix and 0 < depth < len(layers)
            scale = optim.layer_decay ** (len(layers) - depth)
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

"""nnU-Net's plain and residual U-Nets."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from neurocl.models.exchange.incoming.converting import Converted, count

SIGNS = ("encoder.stages.0.0.convs.0.conv.weight", "encoder.stem.convs.0.conv.weight")
HEADS = "(?!)"
# nnU-Net saves most weights under several names.
_SECOND_NAME = re.compile(r"^decoder\.encoder\.|\.all_modules\.")


def convert(given: Mapping[str, Tensor], config: Mapping[str, Any], asked: Mapping[str, Any]) -> Converted:
    weights = {name: tensor for name, tensor in given.items() if not _SECOND_NAME.search(name)}
    residual, stages = SIGNS[1] in weights, count(weights, "encoder.stages")
    layers, first = ("blocks", "conv1.conv") if residual else ("0.convs", "conv")
    kernels = [weights[f"encoder.stages.{stage}.{layers}.0.{first}.weight"] for stage in range(stages)]
    if kernels[0].ndim != 5:
        raise ValueError("it is nnU-Net's 2D network")
    # The decoder enlarges by what the encoder shrinks by.
    strides = [weights[f"decoder.transpconvs.{index}.weight"].shape[2:] for index in reversed(range(stages - 1))]
    settings = {
        "name": "nnunet",
        "features": [len(kernel) for kernel in kernels],
        "kernels": [list(kernel.shape[2:]) for kernel in kernels],
        "strides": [[1, 1, 1], *map(list, strides)],
        "encoder_depths": [count(weights, f"encoder.stages.{stage}.{layers}") for stage in range(stages)],
        "decoder_depths": [count(weights, f"decoder.stages.{stage}.convs") for stage in range(stages - 1)],
        "residual": residual,
        "axes": asked.get("axes") or (0, 1, 2),
    }
    # The coarser outputs serve nnU-Net's deep supervision alone.
    finest = f"decoder.seg_layers.{stages - 2}."
    weights = {name.replace(finest, "decoder.head.1."): tensor for name, tensor in weights.items()}
    weights = {name: tensor for name, tensor in weights.items() if ".seg_layers." not in name}
    return Converted(settings, weights[SIGNS[residual]].shape[1], weights)

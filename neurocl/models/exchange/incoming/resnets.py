"""ResNets: MONAI's in 3D, and in 2D timm's, torchvision's and Hugging Face's."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from neurocl.models.encoders.resnet import BLOCKS, ResNetSettings
from neurocl.models.exchange.incoming.converting import Converted, count, inflated, renamed

SIGNS = ("layer1.0.conv1.weight", "embedder.embedder.convolution.weight")
HEADS = r"(fc|classifier|head|conv_seg)\."

_OF_HUGGING_FACE = [
    (r"^embedder\.embedder\.convolution", "conv1"),
    (r"^embedder\.embedder\.normalization", "bn1"),
    (r"^encoder\.stages\.(\d)\.layers", r"stages.\1"),
    (r"shortcut\.convolution", "downsample.0"),
    (r"shortcut\.normalization", "downsample.1"),
    *((rf"layer\.{index}\.convolution", f"conv{index + 1}") for index in range(3)),
    *((rf"layer\.{index}\.normalization", f"bn{index + 1}") for index in range(3)),
]
_RULES = [
    *_OF_HUGGING_FACE,
    (r"^conv1\.", "stem.0."),
    (r"^bn1\.", "stem.1."),
    *((rf"^layer{stage + 1}\.", f"stages.{stage}.") for stage in range(4)),
]


def _name(weights: Mapping[str, Tensor]) -> str:
    block = "bottleneck" if "stages.0.0.conv3.weight" in weights else "basic"
    depths = [count(weights, f"stages.{stage}") for stage in range(4)]
    for name in (name for name, own in BLOCKS.items() if own == (block, depths)):
        return name
    raise ValueError(f"it has {depths} {block} blocks, and neurocl builds {', '.join(BLOCKS)}")


def convert(given: Mapping[str, Tensor], config: Mapping[str, Any], asked: Mapping[str, Any]) -> Converted:
    weights = renamed(given, _RULES)
    stem = weights["stem.0.weight"]
    for option in ("downsample_in_bottleneck", "downsample_in_first_stage"):
        if config.get(option):
            raise ValueError(f"its config.json has {option}")
    if "stem.1.running_mean" not in weights:
        raise ValueError("its first norm is no BatchNorm")
    width = len(stem) if len(stem) != ResNetSettings().first_width() or "width" in asked else None
    settings = {"name": _name(weights), "width": width, "norm": "batch", "regions": asked.get("regions")}
    settings["shortcut"] = "projected" if "stages.1.0.downsample.0.weight" in weights else "padded"
    result = Converted(settings, 1, weights)
    if stem.ndim == 4:
        weights["stem.0.weight"] = stem.sum(1, keepdim=True)
        kernels = {name: inflated(kernel, kernel.shape[-1]) for name, kernel in weights.items() if kernel.ndim == 4}
        weights |= kernels
        result.notes.append(f"{stem.shape[1]} colour channels summed, and {len(kernels)} kernels inflated to 3D")
    else:
        strided = str(asked.get("stem")).lower() == "standard"
        result.channels, settings["stem"] = stem.shape[1], "standard" if strided else "unstrided"
        if "stem" not in asked:
            result.guesses.append(
                "its first convolution has MONAI's default stride of 1 (model.stem=unstrided); with "
                "conv1_t_stride=2, as in MedicalNet, set model.stem=standard"
            )
    for name, tensor in list(weights.items()):
        if name.endswith("downsample.0.weight"):
            weights.setdefault(name.replace("weight", "bias"), torch.zeros(len(tensor)))
        elif name.endswith("running_mean"):
            weights.setdefault(name.replace("running_mean", "num_batches_tracked"), torch.tensor(0))
    result.weights = renamed(weights, [("^", "encoder.")])
    return result

"""Run in nnU-Net's environment, this records its own networks' keys and outputs in nnunet_reference.json."""

import json
import math
import zlib
from pathlib import Path

import torch

RECORD = Path(__file__).with_suffix(".json")
DEPTHS = {"PlainConvUNet": "n_conv_per_stage", "ResidualEncoderUNet": "n_blocks_per_stage"}
CHANNELS, CLASSES = 2, 2


def architecture(kind):
    options = {"n_stages": 3, "features_per_stage": [3, 5, 5], DEPTHS[kind]: [1, 2, 1]}
    options |= {"kernel_sizes": [[1, 3, 3], [3, 3, 3], [3, 3, 3]], "strides": [[1, 1, 1], [1, 2, 2], [2, 2, 2]]}
    options |= {"n_conv_per_stage_decoder": [2, 1], "conv_bias": True, "conv_op": "torch.nn.modules.conv.Conv3d"}
    options |= {"norm_op": "torch.nn.modules.instancenorm.InstanceNorm3d", "nonlin": "torch.nn.LeakyReLU"}
    options |= {"norm_op_kwargs": {"eps": 1e-5, "affine": True}, "nonlin_kwargs": {"inplace": True}}
    options |= {"dropout_op": None, "dropout_op_kwargs": None}
    return {"network_class_name": f"dynamic_network_architectures.architectures.unet.{kind}", "arch_kwargs": options}


def filled(name, shape):
    """The same irregular values in any version of torch."""
    steps = torch.arange(math.prod(shape), dtype=torch.float64) + zlib.crc32(name.encode()) % 1000
    return steps.square().sin().reshape(shape).float()


def volumes():
    return filled("volumes", (1, CHANNELS, 8, 12, 16))


def sample(logits):
    return logits.flatten()[::101]


def record(kind):
    from nnunetv2.utilities.get_network_from_plans import get_network_from_plans

    classes = ["conv_op", "norm_op", "dropout_op", "nonlin"]
    network = get_network_from_plans(*architecture(kind).values(), classes, CHANNELS, CLASSES, deep_supervision=True)
    first_names = {weight.data_ptr(): name for name, weight in network.named_parameters()}
    with torch.no_grad():
        for name, weight in network.named_parameters():
            weight.copy_(filled(name, weight.shape))
        logits = sample(network.eval()(volumes())[0]).tolist()
    names = {}
    for name, weight in network.state_dict().items():
        names.setdefault(first_names[weight.data_ptr()], [list(weight.shape)]).append(name)
    return {"logits": logits, "shape and names": list(names.values())}


if __name__ == "__main__":
    RECORD.write_text(json.dumps({kind: record(kind) for kind in DEPTHS}) + "\n")

"""A tiny, randomly initialised SAM, and a stand-in for a trained one."""

from pathlib import Path

import torch


def write_tiny_sam(folder, seed=0) -> Path:
    """A folder for `model.name`. It takes 32 pixels, and has one windowed and one global block."""
    from transformers import SamConfig, SamModel

    image = {"image_size": 32, "patch_size": 4}
    blocks = {"num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 19}
    encoder = {
        "hidden_size": 12,
        "output_channels": 16,
        "num_pos_feats": 8,
        "window_size": 5,
        "global_attn_indexes": [1],
    }
    config = SamConfig(
        vision_config=image | blocks | encoder,
        prompt_encoder_config=image | {"hidden_size": 16, "mask_input_channels": 4},
        mask_decoder_config=blocks | {"hidden_size": 16, "iou_head_hidden_dim": 9},
    )
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(seed)
        sam = SamModel(config)
        # SAM's own initialisation is all but zero, which would hide wrong wiring.
        for name, parameter in sam.named_parameters():
            if "norm" not in name:
                parameter.normal_(std=1.0 if "positional" in name else 0.25)
    sam.save_pretrained(folder)
    return Path(folder)


def tiny_keys(folder):
    """The keys that make a run on any store with segmentations a promptable one."""
    return {"task.name": "promptable", "model.name": str(folder), "task.validation_scans": 2}


class Threshold:
    """Stands in for a trained model: it marks what is bright within a tenth of the image of the prompt."""

    image_size = 64

    def __init__(self, iou=lambda slices: torch.ones(len(slices))):
        self.iou = iou

    def to(self, device):
        return self

    def __call__(self, slices, corners, is_point):
        centres = (torch.arange(self.image_size) + 0.5) / self.image_size
        reach = torch.where(is_point, 0.25, 0.1)[:, None, None]
        x, y = ((centres > corners[:, :2, None] - reach) & (centres < corners[:, 2:, None] + reach)).unbind(1)
        good = torch.where((y[:, :, None] & x[:, None])[:, None], slices - 0.5, -0.5)
        # The other candidates mark everything, and know that they are bad.
        logits = torch.stack([torch.ones_like(good), good, torch.ones_like(good)], dim=1)
        return logits, self.iou(slices)[:, None] * torch.tensor([0.1, 1.0, 0.2])

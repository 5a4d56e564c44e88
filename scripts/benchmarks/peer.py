"""The training step that a competent MONAI user would write."""

from collections.abc import Callable
from pathlib import Path

import torch
import workloads as w
from monai.losses import DiceCELoss
from monai.networks.blocks import SABlock
from monai.networks.nets import MaskedAutoEncoderViT, ResNet, SegResNet, ViT
from peer_data import batches
from torch import Tensor, nn

from neurocl.data.store import Store, open_store
from neurocl.models.encoders.resnet import BLOCKS
from neurocl.models.encoders.resnet.network import replace_norms
from neurocl.models.patches import pad_evenly

Objective = tuple[nn.Module, Callable[..., Tensor]]


def _whole_patches(store: Store) -> list[int]:
    return [size + -size % 16 for size in store.preprocessing.shape]


class _PooledViT(nn.Module):
    def __init__(self, store: Store) -> None:
        super().__init__()
        self.vit = ViT(1, _whole_patches(store), 16, 384, 1536, 12, 6, qkv_bias=True)

    def forward(self, volumes: Tensor) -> Tensor:
        return self.vit(pad_evenly(volumes, 16))[0].mean(1)


def _contrastive(work: w.Workload, store: Store) -> Objective:
    if work.model == "vit-small":
        encoder, width = _PooledViT(store), 384
    else:
        widths = [(work.width or 64) << stage for stage in range(4)]
        encoder = ResNet(*BLOCKS[work.model], widths, n_input_channels=1, conv1_t_stride=2, feed_forward=False)
        replace_norms(encoder, "group")
        width = widths[-1]

    def loss(model: nn.Module, image: Tensor) -> Tensor:
        z = model(image)
        with torch.autocast(z.device.type, enabled=False):
            z, own = nn.functional.normalize(z.float()), torch.eye(len(z), device=z.device)
            labels = torch.arange(len(z), device=z.device) // work.views_per_subject
            positives = (labels[:, None] == labels).float() - own
            return -((z @ z.T / 0.1 - 1e9 * own).log_softmax(1) * positives).sum() / positives.sum()

    return nn.Sequential(encoder, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128)), loss


def _masked(work: w.Workload, store: Store) -> Objective:
    decoder = {"decoder_hidden_size": 384, "decoder_mlp_dim": 1536, "decoder_num_layers": 2, "decoder_num_heads": 6}

    def loss(model: nn.Module, image: Tensor) -> Tensor:
        image = pad_evenly(image, 16)
        guess, hidden = model(image)
        truth = image.unfold(2, 16, 16).unfold(3, 16, 16).unfold(4, 16, 16).reshape(guess.shape)
        return ((guess - truth).square().mean(2) * hidden).sum() / hidden.sum()

    return MaskedAutoEncoderViT(1, _whole_patches(store), 16, 384, 1536, 12, 6, 0.75, **decoder, qkv_bias=True), loss


def _segmentation(work: w.Workload, store: Store) -> Objective:
    dice = DiceCELoss(include_background=False, to_onehot_y=True, softmax=True)
    network = SegResNet(3, work.width, 1, len({0, *store.label_values}))
    return network, lambda model, image, label: dice(model(image), label)


def monai_step(work: w.Workload, folder: Path, precision: str, gpu_transforms: bool = False) -> Callable[[], object]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    objective = {"contrastive": _contrastive, "masked": _masked, "segmentation": _segmentation}[work.task]
    model, loss_of = objective(work, open_store(folder / work.store))
    for attention in (module for module in model.to(device).modules() if isinstance(module, SABlock)):
        attention.use_flash_attention = True
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    network, feed = torch.compile(model) if work.compile else model, batches(work, folder, gpu_transforms)

    def step() -> float:
        batch = next(feed)
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            loss = loss_of(network, **batch)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step

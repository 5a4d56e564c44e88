"""The script that a competent MONAI user would write, and TorchIO's augmentation."""

import math
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import workloads as w
from monai import transforms
from monai.data import CacheDataset, DataLoader, set_track_meta
from monai.networks.nets import ResNet, ViT
from torch import nn

from neurocl.data.store import open_store
from neurocl.models.encoders.resnet import BLOCKS
from neurocl.models.encoders.resnet.network import replace_norms
from neurocl.system.cores import allowed_cores


def _six_transforms(shape: tuple[int, ...], spacing: float) -> transforms.Compose:
    sigma = tuple(mm / spacing for mm in w.BLUR_MM)
    return transforms.Compose(
        [
            transforms.RandFlip(1.0, spatial_axis=0),
            transforms.RandAffine(
                1.0,
                rotate_range=[math.radians(w.DEGREES)] * 3,
                translate_range=[w.SHIFT_MM / spacing] * 3,
                scale_range=[w.SCALE] * 3,
                spatial_size=shape,
                padding_mode="zeros",
                cache_grid=True,
            ),
            transforms.RandBiasField(coeff_range=(-w.BIAS / 3, w.BIAS / 3), prob=1.0),
            transforms.RandAdjustContrast(1.0, gamma=w.GAMMA),
            transforms.RandGaussianSmooth(sigma, sigma, sigma, prob=1.0),
            transforms.RandGaussianNoise(1.0, std=w.NOISE),
        ]
    )


def _batches(work: w.Workload, folder: Path) -> Iterator[torch.Tensor]:
    """Augmented views `[subjects * views, C, X, Y, Z]`. With a GPU, all cores load."""
    set_track_meta(False)
    store = open_store(folder / work.store)
    six = _six_transforms(store.preprocessing.shape, store.preprocessing.spacing)
    scans = CacheDataset(range(len(store)), transforms.Compose([store.__getitem__, six]), progress=False)
    batches = [
        torch.randperm(len(store))[: work.subjects].repeat_interleave(work.views_per_subject).tolist()
        for _ in range(1000)
    ]
    on_gpu = torch.cuda.is_available()
    workers = allowed_cores() - 1 if on_gpu else 0
    for batch in DataLoader(scans, batch_sampler=batches, num_workers=workers, pin_memory=on_gpu):
        yield batch.to("cuda" if on_gpu else "cpu", non_blocking=True)


def monai_augmentation(work: w.Workload, folder: Path) -> Callable[[], object]:
    return _batches(work, folder).__next__


def torchio_augmentation(work: w.Workload, folder: Path) -> Callable[[], object]:
    import torchio as tio

    store = open_store(folder / work.store)
    scans = [tio.ScalarImage(tensor=store[row], affine=store.affine(row)) for row in range(work.views)]
    six = tio.Compose(
        [
            tio.RandomFlip(flip_probability=1.0),
            tio.RandomAffine(w.SCALE, w.DEGREES, w.SHIFT_MM, default_pad_value=0),
            tio.RandomBiasField(w.BIAS / 3),
            tio.RandomGamma(tuple(map(math.log, w.GAMMA))),
            tio.RandomBlur(w.BLUR_MM),
            tio.RandomNoise(std=w.NOISE),
        ]
    )
    return lambda: [six(scan) for scan in scans]


class _PooledViT(nn.Module):
    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.gaps = [part for size in reversed(shape) for part in (-size % 16 // 2, -size % 16 - -size % 16 // 2)]
        self.vit = ViT(1, [size + -size % 16 for size in shape], 16, 384, 1536, 12, 6, qkv_bias=True)
        for block in self.vit.blocks:
            block.attn.use_flash_attention = True

    def forward(self, volumes: torch.Tensor) -> torch.Tensor:
        return self.vit(nn.functional.pad(volumes, self.gaps))[0].mean(1)


def monai_step(work: w.Workload, folder: Path, precision: str) -> Callable[[], object]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cudnn.benchmark = True
    if work.model == "vit-small":
        encoder, width = _PooledViT(open_store(folder / work.store).preprocessing.shape), 384
    else:
        widths = [(work.width or 64) << stage for stage in range(4)]
        encoder = ResNet(*BLOCKS[work.model], widths, n_input_channels=1, conv1_t_stride=2, feed_forward=False)
        replace_norms(encoder, "group")
        width = widths[-1]
    model = nn.Sequential(encoder, nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 128)).to(device)
    optimizer, batches = torch.optim.AdamW(model.parameters(), 1e-4), _batches(work, folder)
    labels, own = (
        torch.arange(work.views, device=device) // work.views_per_subject,
        torch.eye(work.views, device=device),
    )
    positives = (labels[:, None] == labels) & (own == 0)

    def step() -> float:
        with torch.autocast(device, torch.bfloat16, enabled=precision == "bf16"):
            z = model(next(batches))
        z = nn.functional.normalize(z.float())
        loss = -(z @ z.T / 0.1 - 1e9 * own).log_softmax(1)[positives].mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        return loss.item()

    return step

"""Apply drawn parameters to a batch. A view's result does not depend on its batch-mates."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from neurocl.augment.draw import Draw
from neurocl.augment.noise import standard_noise
from neurocl.augment.separable import along, filter_window, smooth_field, sobel
from neurocl.augment.warp import resample, sampling_grid
from neurocl.augment.window import WHOLE, Window, foreground_window


def _collate(draws: Sequence[Draw], device: torch.device) -> dict[str, Tensor]:
    """Stack each parameter, giving views without it the value that changes nothing."""
    stacked = {}
    for name, example in {name: v for draw in draws for name, v in draw.items() if name != "noise_seed"}.items():
        shape = np.shape(example)
        is_matrix = name.startswith(("matrix", "filter"))
        neutral = np.eye(*shape) if is_matrix else np.full(shape, float(name in ("bias", "gamma")))
        values = torch.from_numpy(np.array([draw.get(name, neutral) for draw in draws], dtype=np.float32))
        values = values if shape else values.view(-1, 1, 1, 1, 1)
        stacked[name] = values.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else values
    return stacked


def _cut_holes(views: Tensor, holes: Tensor) -> None:
    centres = [torch.arange(size, device=views.device) + 0.5 for size in views.shape[2:]]
    for hole in holes.unbind(1):
        x, y, z = ((hole[:, :1, axis] < centres[axis]) & (centres[axis] < hole[:, 1:, axis]) for axis in range(3))
        views.masked_fill_((x[:, :, None, None] & (y[:, None, :, None] & z[:, None, None, :]))[:, None], 0)


def _to_full_size(views: Tensor, window: Window, shape: torch.Size) -> Tensor:
    if views.shape[2:] == shape:
        return views
    full = views.new_zeros(*views.shape[:2], *shape)
    full[:, :, window[0], window[1], window[2]] = views
    return full


def _apply_together(
    volumes: Tensor, draws: Sequence[Draw], spacing: float, labels: Tensor | None, keep_background: bool
) -> tuple[Tensor, Tensor | None]:
    drawn, shape = _collate(draws, volumes.device), volumes.shape[2:]
    source = volumes.to(torch.float32, copy=True)
    # Finding the window would make a GPU wait for the host, and labels may lie where the image is 0.
    one_on_cpu = len(draws) == 1 and source.device.type == "cpu"
    window = foreground_window(source[0].numpy(), draws[0], spacing) if one_on_cpu and labels is None else WHOLE
    views = source[:, :, window[0], window[1], window[2]]
    if "matrix" in drawn:
        grid = sampling_grid(drawn["matrix"], drawn.get("elastic"), shape, spacing, window)
        views = resample(source, grid)
        # Even the identity resamples with rounding, which would smear tissue into empty background.
        for index, draw in enumerate(draws):
            if "matrix" not in draw:
                views[index] = source[index]
        if labels is not None:
            labels = resample(labels[:, None].float(), grid, "nearest")[:, 0].to(labels.dtype)
    foreground = _to_full_size(views.sign().abs_(), window, shape) if keep_background else None
    if "bias" in drawn:
        views *= smooth_field(drawn["bias"], shape, window)
    if "gamma" in drawn:
        # x |x|^(g - 1) keeps zeros and signs, and is quicker than pow.
        views *= views.abs().add_(1e-6).log_().mul_(drawn["gamma"] - 1).exp_()
    filters = [drawn.get(f"filter{axis}") for axis in range(3)]
    if one_on_cpu:
        view, window = filter_window(views[0], window, [None if each is None else each[0] for each in filters])
        views = _to_full_size(view[None], window, shape)
    else:
        for axis, matrices in enumerate(filters):
            views = views if matrices is None else along(views, matrices, axis)
    for index, draw in enumerate(draws):
        view = views[index : index + 1]
        if "sobel" in draw:
            view.copy_(sobel(view))
        if "noise" in draw:
            view.add_(standard_noise(view, draw["noise_seed"]), alpha=draw["noise"])
    if "holes" in drawn:
        _cut_holes(views, drawn["holes"])
    return views if foreground is None else views.mul_(foreground), labels


@torch.no_grad()
def augment_with_labels(
    volumes: Tensor, labels: Tensor | None, draws: Sequence[Draw], spacing: float, keep_background: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Float32 views of `volumes [B, C, X, Y, Z]`, and integer `labels [B, X, Y, Z]` warped with them.

    With `keep_background`, voxels that are 0 after the warp stay 0, so that a ViT can skip them.
    """
    if volumes.device.type != "cpu":
        return _apply_together(volumes, draws, spacing, labels, keep_background)
    # One view fits a CPU's cache and a batch does not.
    views = torch.empty(volumes.shape)
    warped_labels = None if labels is None else torch.empty_like(labels)
    for index, draw in enumerate(draws):
        one = slice(index, index + 1)
        own_labels = None if labels is None else labels[one]
        views[one], own_labels = _apply_together(volumes[one], [draw], spacing, own_labels, keep_background)
        if warped_labels is not None and own_labels is not None:
            warped_labels[one] = own_labels
    return views, warped_labels


def augment(volumes: Tensor, draws: Sequence[Draw], spacing: float, keep_background: bool = False) -> Tensor:
    return augment_with_labels(volumes, None, draws, spacing, keep_background)[0]

"""The loss of promptable segmentation."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torchvision.ops import sigmoid_focal_loss

FOCAL_WEIGHT, FOCAL_ALPHA, FOCAL_GAMMA = 20.0, 0.2, 2.0
_PIXELS = (2, 3, 4)


class PromptLoss(NamedTuple):
    """Each is `[B]`. The IoUs are true ones: of the candidate that trains, and of the one that inference would take."""

    loss: Tensor
    best_iou: Tensor
    chosen_iou: Tensor


def best_candidate_loss(
    logits: Tensor, predicted_iou: Tensor, masks: Tensor, labelled: Tensor, all_ious: bool = False
) -> PromptLoss:
    """The lowest `20 focal + Dice` among the candidates, plus the squared error of that candidate's predicted IoU.

    `logits [B, K, 3, h, w]` are resized to `masks [B, 3, H, W]`; `predicted_iou` is `[B, K]`.
    Only the slices in `labelled [B, 3]` count, and each view needs one.
    With `all_ious`, the squared error is the mean over all candidates.
    """
    resized = functional.interpolate(logits.flatten(1, 2), masks.shape[2:], mode="bilinear")
    logits = resized.unflatten(1, logits.shape[1:3])
    counts = labelled[:, None, :, None, None].to(logits.dtype).expand_as(logits)
    truth, probability = masks[:, None] * counts, logits.sigmoid() * counts

    focal = (sigmoid_focal_loss(logits, truth, FOCAL_ALPHA, FOCAL_GAMMA) * counts).sum(_PIXELS) / counts.sum(_PIXELS)
    dice = 1 - (2 * (probability * truth).sum(_PIXELS) + 1) / ((probability + truth).sum(_PIXELS) + 1)
    found = (logits > 0) * counts
    iou = (found * truth).sum(_PIXELS) / torch.maximum(found, truth).sum(_PIXELS).clamp(min=1)

    mask_loss, best = (FOCAL_WEIGHT * focal + dice).min(1)
    views = torch.arange(len(logits), device=logits.device)
    errors = (predicted_iou - iou).square()
    iou_loss = errors.mean(1) if all_ious else errors[views, best]
    return PromptLoss(mask_loss + iou_loss, iou[views, best], iou[views, predicted_iou.argmax(1)])

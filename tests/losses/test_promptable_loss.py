import math
from itertools import product

import pytest
import torch

from neurocl.tasks.promptable.loss import best_candidate_loss


def case():
    generator = torch.Generator().manual_seed(0)
    logits = 3 * torch.randn(4, 3, 3, 4, 5, generator=generator)
    masks = torch.rand(4, 3, 4, 5, generator=generator) > 0.6
    labelled = torch.tensor([[1, 1, 1], [0, 1, 0], [1, 1, 0], [0, 1, 1]]).bool()
    return logits.requires_grad_(), torch.rand(4, 3, generator=generator).requires_grad_(), masks, labelled


def by_hand(logits, masks, labelled):
    """One candidate's mask loss and true IoU, in Python floats."""
    pixels = list(zip(logits[labelled].flatten().tolist(), masks[labelled].flatten().tolist(), strict=True))
    pairs = [(1 / (1 + math.exp(-logit)), truth) for logit, truth in pixels]
    focal = sum(-0.2 * (1 - p) ** 2 * math.log(p) if t else -0.8 * p**2 * math.log(1 - p) for p, t in pairs)
    dice = 1 - (2 * sum(p * t for p, t in pairs) + 1) / (sum(p + t for p, t in pairs) + 1)
    iou = sum(p > 0.5 and t for p, t in pairs) / sum(p > 0.5 or t for p, t in pairs)
    return 20 * focal / len(pairs) + dice, iou


def test_matches_a_float64_loop():
    logits, predicted, masks, labelled = case()
    result, with_all = (best_candidate_loss(logits, predicted, masks, labelled, all_ious) for all_ious in (False, True))
    for view in range(4):
        scores = [by_hand(candidate, masks[view], labelled[view]) for candidate in logits[view]]
        loss, iou = min(scores)
        errors = [(guess - true) ** 2 for guess, (_, true) in zip(predicted[view].tolist(), scores, strict=True)]
        assert result.loss[view].item() == pytest.approx(loss + errors[scores.index((loss, iou))], rel=1e-5)
        assert with_all.loss[view].item() == pytest.approx(loss + sum(errors) / 3, rel=1e-5)
        assert result.best_iou[view].item() == pytest.approx(iou)
        assert result.chosen_iou[view].item() == pytest.approx(scores[predicted[view].argmax()][1])


def test_only_labelled_slices_of_the_best_candidate_get_a_gradient():
    logits, predicted, masks, labelled = case()
    best_candidate_loss(logits, predicted, masks, labelled).loss.sum().backward()
    for view, candidate in product(range(4), range(3)):
        losses = [by_hand(other, masks[view], labelled[view])[0] for other in logits[view]]
        is_best = losses[candidate] == min(losses)
        assert logits.grad[view, candidate].flatten(1).any(1).tolist() == (labelled[view] & is_best).tolist()
        assert bool(predicted.grad[view, candidate]) == is_best

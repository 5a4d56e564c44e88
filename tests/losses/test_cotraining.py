import math

import pytest
import torch

from neurocl.tasks.cotraining.loss import cotraining_loss, disagreement


def entropy(p):
    return -sum(value * math.log(value) for value in p if value)


def loss_by_loop(members, label, weight):
    """One scan's loss in Python's float64."""
    probabilities = []
    for logits in members:
        powers = [math.exp(logit - max(logits)) for logit in logits]
        probabilities.append([power / sum(powers) for power in powers])
    mean = [sum(column) / len(members) for column in zip(*probabilities, strict=True)]
    divergence = entropy(mean) - sum(map(entropy, probabilities)) / len(members)
    return sum(-math.log(p[label]) for p in probabilities) + weight * divergence


@pytest.mark.parametrize(("members", "classes", "scale"), [(2, 2, 1), (4, 3, 3), (8, 10, 60)])
def test_loss_matches_a_float64_loop(members, classes, scale):
    torch.manual_seed(0)
    logits, labels = scale * torch.randn(6, members, classes), torch.randint(classes, (6,))
    expected = [loss_by_loop(scan, label, 0.5) for scan, label in zip(logits.tolist(), labels.tolist(), strict=True)]
    targets = torch.eye(classes)[labels]
    assert cotraining_loss(logits, targets, 0.5).tolist() == pytest.approx(expected, rel=1e-6)
    assert cotraining_loss(logits.double(), targets, 0.5).tolist() == pytest.approx(expected, rel=1e-12)


def test_gradient_matches_finite_differences():
    torch.manual_seed(0)
    logits, targets = torch.randn(3, 2, 4, dtype=torch.float64, requires_grad=True), torch.rand(3, 4).softmax(1)
    assert torch.autograd.gradcheck(lambda x: cotraining_loss(x, targets, 0.5), logits)


def test_disagreement_spans_zero_to_log_members_with_finite_gradients():
    logits = torch.tensor([[[1.0, 2.0], [4.0, 5.0]], [[1e4, -1e4], [-1e4, 1e4]]], requires_grad=True)
    values = disagreement(logits)
    assert values.tolist() == pytest.approx([0, math.log(2)], abs=1e-6)
    assert torch.autograd.grad(values.sum(), logits)[0].isfinite().all()

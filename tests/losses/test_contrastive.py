import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from neurocl.losses import contrastive, eps_sup_info_nce, sup_con, y_aware


def cosines(z, temperature):
    rows = [row / row.norm() if row.any() else row for row in z.double()]
    return [[a @ b / temperature for b in rows] for a in rows]


def looped(z, labels, temperature, epsilon=None):
    """Epsilon-SupInfoNCE, or SupCon without an epsilon, term by term in float64."""
    s, anchors = cosines(z, temperature), []
    for i, label in enumerate(labels):
        terms = []
        for p in (p for p, other in enumerate(labels) if other == label and p != i):
            if epsilon is None:
                below = sum(s[i][k].exp() for k in range(len(z)) if k != i)
            else:
                below = (s[i][p] - epsilon).exp() + sum(s[i][n].exp() for n in range(len(z)) if labels[n] != label)
            terms.append(below.log() - s[i][p])
        anchors += [sum(terms) / len(terms)] if terms else []
    return sum(anchors) / len(anchors) if anchors else 0 * z.sum().double()


def looped_y_aware(z, y, temperature, sigma):
    s, total = cosines(z, temperature), 0
    for i in range(len(z)):
        others = [k for k in range(len(z)) if k != i]
        weights = [math.exp(-((y[i] - y[k]) ** 2) / (2 * sigma**2)) for k in others]
        below = sum(s[i][k].exp() for k in others).log()
        total += sum(weight / sum(weights) * (below - s[i][k]) for weight, k in zip(weights, others, strict=True))
    return total / len(z)


def projections(count, seed=0):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(seed)).requires_grad_()


def assert_same_value_and_gradient(loss, expected, z):
    torch.testing.assert_close(loss.double(), expected, rtol=1e-5, atol=1e-5)
    torch.testing.assert_close(*(torch.autograd.grad(value, z)[0] for value in (loss, expected)), rtol=1e-4, atol=1e-5)


@given(st.lists(st.integers(0, 3), min_size=2, max_size=7), st.sampled_from([0.05, 0.5]), st.sampled_from([0.0, 0.5]))
def test_label_losses_match_a_float64_loop(labels, temperature, epsilon):
    z, tensor = projections(len(labels)), torch.tensor(labels)
    loss = eps_sup_info_nce(z, tensor, temperature, epsilon)
    assert_same_value_and_gradient(loss, looped(z, labels, temperature, epsilon), z)
    assert_same_value_and_gradient(sup_con(z, tensor, temperature), looped(z, labels, temperature), z)


@given(st.lists(st.integers(20, 80), min_size=2, max_size=7), st.sampled_from([3.0, 10.0]))
def test_y_aware_matches_a_float64_loop(ages, sigma):
    z = projections(len(ages))
    assert_same_value_and_gradient(y_aware(z, torch.tensor(ages), 0.1, sigma), looped_y_aware(z, ages, 0.1, sigma), z)


@pytest.mark.parametrize("labels", [[0, 1, 1, 3], [0, 1, 2, 3], [5, 5, 5, 5]])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_hard_inputs_stay_finite_and_close(labels, dtype):
    z = projections(4).detach().to(dtype)
    z[1] = 0
    z.requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        losses = eps_sup_info_nce(z, torch.tensor(labels), 0.01, 0.1), sup_con(z, torch.tensor(labels), 0.01)
    for loss, epsilon in zip(losses, (0.1, None), strict=True):
        assert loss.item() == pytest.approx(looped(z, labels, 0.01, epsilon).item(), rel=1e-5, abs=1e-4)
        assert torch.autograd.grad(loss, z)[0].isfinite().all()


def test_y_aware_with_labels_too_far_apart_for_exp():
    assert y_aware(projections(3), torch.tensor([0.0, 1e3, 1e4]), sigma=1.0).isfinite()


@pytest.mark.parametrize("loss", [eps_sup_info_nce, sup_con, y_aware])
def test_shares_of_anchors_add_up(loss):
    z, labels = projections(7), torch.tensor([0, 1, 2, 2, 3, 3, 3])
    shares = [loss(z, labels, anchors=rows) for rows in (slice(0, 2), slice(2, 3), slice(3, 7))]
    torch.testing.assert_close(sum(shares), loss(z, labels))


def test_blocks_of_rows_give_the_same_and_keep_no_block_for_the_backward_pass(monkeypatch):
    monkeypatch.setattr(contrastive, "BLOCK_ELEMENTS", 3 * 11)
    z, labels, kept = projections(11), [0, 0, 1, 1, 1, 2, 3, 3, 0, 4, 4], []
    for loss, expected in (
        (lambda **rows: eps_sup_info_nce(z, torch.tensor(labels), 0.2, 0.5, **rows), looped(z, labels, 0.2, 0.5)),
        (lambda **rows: sup_con(z, torch.tensor(labels), 0.2, **rows), looped(z, labels, 0.2)),
        (lambda **rows: y_aware(z, torch.tensor(labels), 0.2, 2.0, **rows), looped_y_aware(z, labels, 0.2, 2.0)),
    ):
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.shape) or x, lambda x: x):
            shares = loss(anchors=slice(0, 4)) + loss(anchors=slice(4, 11))
        assert_same_value_and_gradient(shares, expected, z)
    assert kept and all(shape[1:] != (11,) for shape in kept)
    nearest = (torch.tensor(cosines(z.detach(), 1)) - 3 * torch.eye(11)).argmax(1)
    assert torch.equal(contrastive.nearest_other(z, slice(2, 11)), nearest[2:])

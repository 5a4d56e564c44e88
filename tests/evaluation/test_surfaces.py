import numpy as np
import pytest
import torch
from monai.metrics import compute_hausdorff_distance, compute_surface_dice
from scipy import ndimage

from neurocl.evaluation.metrics.surfaces import surface_measures


@pytest.mark.parametrize(("seed", "sizes"), [(0, (1, 1, 1)), (1, (0.8, 2.0, 3.0)), (2, (2, 2, 2))])
def test_surface_distances_are_monais(seed, sizes):
    noise = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(2, 20, 22, 18)), (0, 2, 2, 2))
    truth, predicted = noise[0] > 0.04, noise[0] + 0.7 * noise[1] > 0.05
    masks = [torch.from_numpy(mask)[None, None] for mask in (predicted, truth)]
    expected = {
        "hd95": compute_hausdorff_distance(*masks, include_background=True, percentile=95, spacing=sizes).item(),
        "surface_dice": compute_surface_dice(*masks, [2.0], include_background=True, spacing=sizes).item(),
    }
    assert 0 < expected["surface_dice"] < 1
    assert surface_measures(truth, predicted, np.diag([*sizes, 1]), 2.0) == pytest.approx(expected, rel=1e-5)


def test_a_missed_structure_has_no_distance_and_no_overlap():
    found = surface_measures(np.ones((2, 2, 2), bool), np.zeros((2, 2, 2), bool), np.eye(4), 1)
    assert np.isnan(found["hd95"]) and found["surface_dice"] == 0

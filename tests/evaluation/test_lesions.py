import math

import nibabel as nib
import numpy as np
import pytest
import torch
from monai.metrics import compute_dice
from scipy.spatial.distance import pdist

from neurocl.evaluation.metrics.lesions import (
    dice_by_label,
    largest_distance,
    lesion_measures,
    mean_of_defined,
    pet_measures,
)
from neurocl.evaluation.segmentation.overlay import BOTH, PREDICTION, TRUTH, overlay

# 2 x 3 x 5 mm, so a voxel is 0.03 ml. The first axis is flipped.
AFFINE = np.diag([-2.0, 3.0, 5.0, 1.0])


def mask(*places):
    array = np.zeros((12, 12, 12), bool)
    for place in places:
        array[place] = True
    return array


def test_lesion_measures_of_a_phantom():
    truth = mask(np.s_[0:2, 0:2, 0:2], np.s_[5:8, 0:3, 0:1], np.s_[0:2, 8, 8])
    # One voxel of the first, none of the second, the third with a long tail, and 4 + 1 voxels of nothing.
    predicted = mask((1, 1, 1), np.s_[1:9, 8, 8], np.s_[10:12, 0:2, 11], (11, 11, 0))
    assert lesion_measures(truth, predicted, AFFINE) == pytest.approx(
        {
            "false_positive_ml": 0.15,
            "false_negative_ml": 0.27,
            "lesions_true": 3,
            "lesions_predicted": 4,
            "lesions_detected": 2,
            "lesions_false": 2,
        }
    )
    assert dice_by_label(truth, predicted, [1]) == {1: 2 * 2 / (19 + 14)}


@pytest.mark.parametrize(("neighbour", "lesions"), [((1, 0, 0), 1), ((1, 1, 0), 1), ((1, 1, 1), 2)])
def test_faces_and_edges_connect_and_corners_do_not(neighbour, lesions):
    assert lesion_measures(mask((0, 0, 0), neighbour), mask(), AFFINE)["lesions_true"] == lesions


def test_one_prediction_may_detect_two_lesions():
    found = lesion_measures(mask((0, 0, 0), (5, 0, 0)), mask(np.s_[0:6, 0, 0]), AFFINE)
    assert (found["lesions_detected"], found["lesions_predicted"], found["lesions_false"]) == (2, 1, 0)


def test_pet_measures_of_a_phantom():
    suv = np.full((12, 12, 12), 50.0)
    suv[0, 0, 0], suv[1, 0, 0], suv[6, 3, 4] = 2, 4, 9
    found = pet_measures(mask(np.s_[0:2, 0, 0], (6, 3, 4)), suv, AFFINE)
    # The ends are 12, 9 and 20 mm apart along the axes.
    assert found == pytest.approx({"suv_mean": 5, "suv_max": 9, "tmtv_ml": 0.09, "tlg": 0.45, "dmax_mm": 25})
    nothing = {"suv_mean": math.nan, "suv_max": math.nan, "tmtv_ml": 0, "tlg": 0, "dmax_mm": math.nan}
    assert pet_measures(mask(), suv, AFFINE) == pytest.approx(nothing, nan_ok=True)


@pytest.mark.parametrize("shape", [(12, 12, 12), (40, 40, 1), (600, 1, 1)])
def test_the_largest_distance_is_that_of_all_pairs(shape):
    rng = np.random.default_rng(0)
    lesion, affine = rng.random(shape) < 0.5, nib.affines.from_matvec(rng.normal(size=(3, 3)), [4, 5, 6])
    expected = pdist(nib.affines.apply_affine(affine, np.argwhere(lesion))).max()
    assert largest_distance(lesion, affine) == pytest.approx(expected)
    assert largest_distance(mask((3, 3, 3)), affine) == 0


def test_dice_is_that_of_monai():
    values = np.array([0, 17, 53, 300])
    truth, predicted = np.random.default_rng(0).choice(4, (2, 9, 8, 7), p=[0.5, 0.3, 0.15, 0.05])
    one_hot = [torch.nn.functional.one_hot(torch.tensor(part)).movedim(-1, 0)[None] for part in (predicted, truth)]
    expected = compute_dice(*one_hot, include_background=False)[0].tolist()
    assert list(dice_by_label(values[truth], values[predicted], values).values()) == pytest.approx(expected)


def test_a_label_absent_from_one_side_scores_0_and_from_both_is_left_out():
    scores = dice_by_label(np.array([0, 1, 2, 0]), np.array([0, 1, 0, 3]), range(5))
    assert scores == pytest.approx({1: 1, 2: 0, 3: 0, 4: math.nan}, nan_ok=True)
    assert mean_of_defined(scores.values()) == pytest.approx(1 / 3)


def test_the_overlay_shows_a_false_lesion_that_lies_off_its_planes():
    truth = mask(np.s_[1:4, 1:4, 1:4])
    predicted = truth | mask(np.s_[9:11, 9:11, 9:11])
    picture = np.array(overlay(np.zeros((1, 12, 12, 12)), ["pet"], truth, predicted))[:256]
    assert (picture == BOTH).all(2).any() and not (picture == TRUTH).all(2).any()
    rows, columns = np.nonzero((picture == PREDICTION).all(2))
    # Superior and right: the upper right quarter of the last of the four views.
    assert rows.max() < 128 and columns.min() > picture.shape[1] * 7 / 8

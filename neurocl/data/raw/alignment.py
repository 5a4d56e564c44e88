"""Rigid alignment by mutual information: of a head to the MNI template, and of one contrast to another."""

from contextlib import suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import nibabel as nib
import numpy as np
import SimpleITK
from scipy import ndimage

from neurocl.data.images.framing import head_points
from neurocl.data.images.reader import Volume
from neurocl.data.images.resampling import Grid, resample
from neurocl.data.images.volumes import read_volume
from neurocl.data.raw.coarse import as_image, coarse

_TEMPLATE = "datasets/data/mni_icbm152_t1_tal_nlin_sym_09a_converted.nii.gz"
_COARSE_MM, _FINE_MM = 8, 4
# In degrees. Heads nod more than they turn, and most lie with the chin raised.
_PITCHES = (10, -20, 40)
_BINS = 24
_RADIUS_MM = 70


class Alignment(NamedTuple):
    matrix: np.ndarray  # from the scan's world to the target's
    match: float  # the share of the target's variance that the scan's intensities explain


class _Target(NamedTuple):
    """At each spacing, a volume and where it counts."""

    levels: dict[int, tuple[Volume, Volume]]
    centre: np.ndarray


def _centre(tissue: Volume) -> np.ndarray:
    points, weights = head_points(tissue)
    return np.average(points, axis=0, weights=weights)


def _target(volume: Volume, tissue: np.ndarray) -> _Target:
    levels = {}
    for spacing in (_COARSE_MM, _FINE_MM):
        share = coarse(Volume(tissue, volume.affine), spacing)
        levels[spacing] = coarse(volume, spacing), Volume(ndimage.binary_dilation(share.array > 0.5), share.affine)
    return _Target(levels, _centre(Volume(tissue, volume.affine)))


@cache
def _template() -> _Target:
    """ICBM 2009a, the brain alone. Importing nilearn for it would take seconds."""
    spec: Any = find_spec("nilearn")
    volume = read_volume(Path(spec.origin).parent / _TEMPLATE)
    return _target(volume, ndimage.binary_fill_holes(volume.array > 0))


def _optimise(level: tuple[Volume, Volume], moving: Any, transform: Any, step: float, steps: int) -> float:
    """Moves the `transform`, and returns its cost."""
    method = SimpleITK.ImageRegistrationMethod()
    method.SetMetricAsMattesMutualInformation(_BINS)
    method.SetMetricFixedMask(as_image(level[1], np.uint8))
    method.MetricUseFixedImageGradientFilterOff()
    method.SetInterpolator(SimpleITK.sitkLinear)
    method.SetOptimizerAsRegularStepGradientDescent(step, step / 40, steps, 0.7, 1e-8)
    # A zoom counts by how far it moves the cortex. A turn needs longer steps than that, as a head is nearly round.
    reaches = [*[_RADIUS_MM * 0.7] * 3, 1, 1, 1, _RADIUS_MM][: transform.GetNumberOfParameters()]
    method.SetOptimizerScales([float(reach**2) for reach in reaches])
    method.SetInitialTransform(transform, inPlace=True)
    # A long step may throw it out of the right valley, so the best place on the way counts, and not the last.
    visited = [(np.inf, transform.GetParameters())]

    def note() -> None:
        visited[-1] = method.GetMetricValue(), visited[-1][1]
        visited.append((np.inf, method.GetOptimizerPosition()))

    method.AddCommand(SimpleITK.sitkIterationEvent, note)
    # It raises once it has left the scan.
    with suppress(RuntimeError):
        method.Execute(as_image(level[0]), moving)
    method.RemoveAllCommands()
    cost, best = min(visited, key=lambda place: place[0])
    transform.SetParameters(best)
    return cost


def _explained(target: np.ndarray, scan: np.ndarray) -> float:
    """The correlation ratio, which asks for no particular contrast."""
    bins = np.searchsorted(np.quantile(scan, np.linspace(0, 1, _BINS + 1)[1:-1]), scan)
    means = np.bincount(bins, target) / np.maximum(np.bincount(bins), 1)
    return float(means[bins].var() / (target.var() or 1))


def _align(target: _Target, scan: Volume, starts: list[Any]) -> Alignment:
    fine = coarse(scan, _FINE_MM / 1.5)
    # Air all round, so that no part of the target can escape being compared.
    fine = Volume(np.pad(fine.array, 12), fine.affine @ nib.affines.from_matvec(np.eye(3), [-12] * 3))
    rough = as_image(coarse(fine, _COARSE_MM / 1.5))
    best = min(starts, key=lambda start: _optimise(target.levels[_COARSE_MM], rough, start, 6, 40))
    # The steps shrink before a flat valley ends, so the search starts twice.
    for step in (2, 0.5):
        _optimise(target.levels[_FINE_MM], as_image(fine), best, step, 120)
    linear, centre, shift = np.reshape(best.GetMatrix(), (3, 3)), np.array(best.GetCenter()), best.GetTranslation()

    def to_scan(linear: np.ndarray) -> np.ndarray:
        return nib.affines.from_matvec(linear, centre + shift - linear @ centre)

    volume, counts = target.levels[_FINE_MM]
    moved = resample(fine, Grid(volume.array.shape, to_scan(linear) @ volume.affine), smooth=False)
    match = _explained(volume.array[counts.array], moved[counts.array])
    return Alignment(np.linalg.inv(to_scan(linear / np.cbrt(np.linalg.det(linear)))), match)


def to_template(head: Volume, tissue: np.ndarray) -> Alignment:
    """The search also scales, since heads are smaller than the template. The result does not: size is information."""
    target, starts = _template(), []
    shift = _centre(Volume(tissue, head.affine)) - target.centre
    for pitch in _PITCHES:
        turn = SimpleITK.VersorTransform((1.0, 0.0, 0.0), float(np.radians(pitch))).GetVersor()
        starts.append(SimpleITK.Similarity3DTransform(0.88, turn, shift.tolist(), target.centre.tolist()))
    return _align(target, head, starts)


def to_contrast(scan: Volume, tissue: np.ndarray, anchor: Volume, anchor_tissue: np.ndarray) -> Alignment:
    """From where the headers put the two, and from their centres, in case the headers are not of one sitting."""
    target, starts = _target(anchor, anchor_tissue), []
    for shift in (np.zeros(3), _centre(Volume(tissue, scan.affine)) - target.centre):
        starts.append(SimpleITK.VersorRigid3DTransform((0.0, 0.0, 0.0, 1.0), shift.tolist(), target.centre.tolist()))
    return _align(target, scan, starts)

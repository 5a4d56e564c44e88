"""Training patches, centred on a lesion or on the background."""

from collections.abc import Callable, Sequence

import numpy as np

from neurocl.data.store import Store

_KEPT_VOXELS = 8192
_BACKGROUND_TRIES = 32


def cut(array: np.ndarray, centre: Sequence[int] | np.ndarray, shape: Sequence[int], margin: int = 0) -> np.ndarray:
    """The patch of `array [..., X, Y, Z]` nearest to `centre`, with a `margin` of its surroundings on every side.

    Outside the array are zeros, and a short axis gets them evenly, as in the sliding window.
    """
    window, padding = [], [(0, 0)] * (array.ndim - 3)
    for middle, side, size in zip(centre, shape, array.shape[-3:], strict=True):
        first = min(max(middle - side // 2, 0), size - side) if side <= size else -((side - size) // 2)
        start, stop = first - margin, first + side + margin
        window.append(slice(max(start, 0), stop))
        padding.append((max(-start, 0), max(stop - size, 0)))
    return np.pad(array[..., window[0], window[1], window[2]], padding)


class Patches:
    """A patch depends on its row and its generator alone, so on nothing that was drawn before."""

    def __init__(self, store: Store, lesion_probability: float, relabel: Callable[[np.ndarray], np.ndarray]) -> None:
        self._store, self._lesion_probability, self._relabel = store, lesion_probability, relabel
        self._candidates: dict[int, list[np.ndarray]] = {}

    def _lesion_voxels(self, row: int) -> list[np.ndarray]:
        """For each label in the scan, some of its flat indices: a whole body is too large to search at each step."""
        if row not in self._candidates:
            labels = self._relabel(self._store.segmentation(row).ravel())
            where = np.flatnonzero(labels)
            found = labels[where]
            values, rng = np.unique(found), np.random.default_rng(0)
            kept = max(_KEPT_VOXELS // max(len(values), 1), 64)
            self._candidates[row] = [rng.permutation(where[found == value])[:kept].copy() for value in values]
        return self._candidates[row]

    def centre(self, row: int, rng: np.random.Generator) -> tuple[int, ...]:
        """Each label is as likely as any other, whatever its size. A scan without lesions gives background."""
        labels = self._store.segmentation(row)
        if rng.random() < self._lesion_probability and (candidates := self._lesion_voxels(row)):
            index = rng.choice(candidates[rng.integers(len(candidates))])
        else:
            tries = rng.integers(labels.size, size=_BACKGROUND_TRIES)
            index = tries[self._relabel(labels.ravel()[tries]).argmin()]
        return tuple(map(int, np.unravel_index(index, labels.shape)))

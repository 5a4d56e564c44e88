"""Finding the labels that differ only by their side, which a flip would confuse."""

from collections import Counter
from collections.abc import Iterable
from itertools import permutations

import numpy as np
import pandas as pd


def sided_pairs(segmentations: Iterable[np.ndarray]) -> list[tuple[int, int]]:
    """(left, right) labels of like size that lie side by side, the same way round, in most RAS scans with both."""
    together: Counter[tuple[int, int]] = Counter()
    sided: Counter[tuple[int, int]] = Counter()
    for labels in segmentations:
        voxels = pd.DataFrame(np.argwhere(labels)).groupby(labels[labels != 0])
        values, sizes = voxels.size().index.tolist(), voxels.size().to_numpy()
        centres, widths = voxels.mean().to_numpy(), voxels[0].std(ddof=0).to_numpy()
        for left, right in permutations(range(len(values)), 2):
            across, *along = centres[right] - centres[left]
            beside = across > max(widths[left] + widths[right], np.hypot(*along))
            together[values[left], values[right]] += 1
            sided[values[left], values[right]] += bool(beside and 1 / 2 < sizes[left] / sizes[right] < 2)
    return sorted(pair for pair, count in together.items() if sided[pair] > 0.75 * count)

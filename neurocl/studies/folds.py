"""Who is scored in each fold, and whose labels each run gets. Nothing here depends on the arm."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd

from neurocl.data.splits import Splits, assign_splits
from neurocl.errors import NeuroclError
from neurocl.studies.plan import Labelled

Validation = Literal["none", "useful", "needed"]

# A fifth of fewer would choose a checkpoint by luck, and the labels serve better in training.
_FEWEST_FOR_VALIDATION = 25


@dataclass(frozen=True)
class Cohort:
    """For each scan its subject, and its stratum: a class, 0 where there are none, and NaN without a label."""

    subject: pd.Series
    strata: np.ndarray

    def rows(self, subjects: list[str]) -> np.ndarray:
        """Their labelled scans."""
        return np.flatnonzero(self.subject.isin(subjects) & ~np.isnan(self.strata))

    def folds(self, scorable: np.ndarray, count: int) -> list[list[str]]:
        """The subjects of the `scorable` scans in `count` parts, with each class in proportion."""
        usable = scorable & ~np.isnan(self.strata)
        strata = dict(zip(self.subject[usable], map(str, self.strata[usable]), strict=True))
        if len(strata) < max(count, 2):
            raise NeuroclError(f"Only {len(strata)} labelled subjects can be scored, too few for --folds {count}.")
        part = assign_splits(strata, {str(fold): 1 / count for fold in range(count)}, strata=strata)
        return [sorted(subject for subject in part if part[subject] == str(fold)) for fold in range(count)]

    def splits(self, held_out: list[str], labelled: Labelled, seed: int, validation: Validation) -> Splits:
        """`labelled` of the other subjects, nested for one seed. Those that validate count among them."""
        test = self.rows(held_out)
        others = np.setdiff1d(np.flatnonzero(~np.isnan(self.strata)), test)
        pool, available = Splits(self.subject, others, others[:0], test), self.subject.iloc[others].nunique()
        count = available if labelled == "all" else labelled
        if not 0 < count <= available:
            raise NeuroclError(f"--labelled {labelled}: a fold leaves {available} labelled subjects for training.")
        validates = validation == "needed" or (validation == "useful" and count >= _FEWEST_FOR_VALIDATION)
        training = count - max(count // 5, 1) if validates else count
        if not training:
            raise NeuroclError(
                "--labelled 1 leaves nobody to validate, which --rates, eval.metric, eval.patience and "
                "the plateau schedule need. Unset them, or use more labels."
            )
        chosen, train = (pool.subjects(size, seed, self.strata).train for size in (count, training))
        return Splits(self.subject, train, np.setdiff1d(chosen, train), test)

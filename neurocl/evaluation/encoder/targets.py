"""A label column as something to probe."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from neurocl.data.store import Store
from neurocl.data.tables.columns import holds_classes, words_in
from neurocl.errors import NeuroclError, some
from neurocl.evaluation.encoder.probes import FOLDS
from neurocl.evaluation.subjects import MIN_SUBJECTS

MAX_CLASSES = 20


@dataclass(frozen=True)
class Target:
    """`y` has a value for each true entry of `usable`: a number, or an index into `classes`."""

    name: str
    usable: np.ndarray
    y: np.ndarray
    classes: list[str]
    notes: list[str]


def _require_subjects(name: str, subjects: np.ndarray) -> None:
    if (found := len(set(subjects))) < MIN_SUBJECTS:
        raise NeuroclError(f"{name} is usable for {found} of the subjects at hand, and a probe needs {MIN_SUBJECTS}.")


def read_target(store: Store, column: str, rows: np.ndarray, subjects: np.ndarray) -> Target:
    """The label of the given `rows`, whose `subjects` they are. Raises an error if it cannot be probed."""
    whole = store.label(column)
    name, values = str(whole.name), whole.iloc[rows].replace([np.inf, -np.inf], np.nan)
    usable, classes, notes = values.notna().to_numpy(), [], []
    if missing := int((~usable).sum()):
        notes.append(f"Scans without {name} are left out of its probe: {missing}.")
    _require_subjects(name, subjects[usable])
    # The site is probed to see whether features give the scanner away, so its numbers are names.
    if name == "site" or holds_classes(whole):
        sizes = pd.Series(subjects).groupby(values.to_numpy()).nunique()
        kept = sizes[sizes >= FOLDS].nlargest(MAX_CLASSES).index.sort_values()
        if len(kept) < 2:
            raise NeuroclError(f"A probe of {name} needs two classes with {FOLDS} subjects or more in each.")
        if rare := len(sizes) - len(kept):
            notes.append(f"The rarest classes of {name} are left out of its probe: {rare} of {len(sizes)}.")
        codes = kept.get_indexer(values)
        usable, y = codes >= 0, codes[codes >= 0]
        classes = [f"{value:.12g}" if isinstance(value, float) else value for value in kept]
    elif words := words_in(whole):
        raise NeuroclError(f"{name} holds numbers, but also {some(words)}. Replace or empty those cells.")
    else:
        y = values.to_numpy(float)[usable]
        if y.min() == y.max():
            raise NeuroclError(f"{name} is the same for all the subjects at hand, so there is nothing to predict.")
    _require_subjects(name, subjects[usable])
    return Target(name, usable, y, classes, notes)

"""Dividing subjects among training, validation and test, into folds, and into labelled subsets."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from neurocl.config.text import read_json
from neurocl.data.sampling.sampler import Stream, random_for
from neurocl.data.store import Store
from neurocl.data.tables.columns import SPLITS
from neurocl.errors import NeuroclError, some

DEFAULT_FRACTIONS = (0.7, 0.15, 0.15)
FOLDS = 5


@dataclass(frozen=True, eq=False)
class Splits:
    """The rows of a store that train, validate and test, each in ascending order. No subject is on two sides.

    Each method returns new splits, as in `Splits.of(store).where(labelled).fold(2).subjects(8, seed)`.
    """

    subject: pd.Series  # of every row of the store
    train: np.ndarray
    val: np.ndarray
    test: np.ndarray

    @classmethod
    def of(cls, store: Store) -> Self:
        """The splits that `prepare` drew."""
        return cls(store.scans["subject"], *map(store.rows, SPLITS))

    def where(self, usable: np.ndarray | Sequence[bool]) -> Self:
        """Only the rows for which `usable [len(store)]` is true, such as those with a label."""
        keep = np.asarray(usable, bool)
        return type(self)(self.subject, *(rows[keep[rows]] for rows in (self.train, self.val, self.test)))

    def fold(self, index: int | None, count: int = FOLDS) -> Self:
        """Training and validation subjects divided anew, with one of `count` parts to validate. None changes nothing.

        The parts depend on the subjects' IDs alone, so every run has the same ones. `test` is never touched.
        """
        if index is None:
            return self
        pool = np.union1d(self.train, self.val)
        parts = assign_splits(self.subject.iloc[pool], {str(part): 1 / count for part in range(count)})
        if len(parts) < count:
            raise NeuroclError(f"task.fold needs {count} subjects outside the test split; there are {len(parts)}.")
        held_out = (self.subject.iloc[pool].map(parts) == str(index)).to_numpy()
        return replace(self, train=pool[~held_out], val=pool[held_out])

    def training_share(self, share: float | None) -> Self:
        """This share of all subjects trains, and training subjects beyond it validate. None changes nothing."""
        if share is None:
            return self
        # Training subjects come first and test subjects last, so that few change sides.
        sides = pd.concat(pd.Series(side, rows) for side, rows in enumerate((self.train, self.val, self.test)))
        scans = pd.DataFrame({"side": sides.sort_index()}).assign(subject=self.subject)
        order = scans.drop_duplicates("subject").sample(frac=1, random_state=0).sort_values("side", kind="stable")
        train = scans.index[scans["subject"].isin(order["subject"].head(round(share * len(order))))].to_numpy()
        val = np.setdiff1d(np.union1d(self.train, self.val), train)
        return replace(self, train=train, val=val, test=np.setdiff1d(self.test, train))

    def subjects(self, count: int | None, seed: int, strata: np.ndarray | None = None) -> Self:
        """Only `count` training subjects, with all their scans; None keeps all. `val` and `test` stay whole.

        With one seed, smaller counts are subsets of larger ones. `strata [len(store)]`, such as each row's class,
        are kept in proportion, and each gets one subject before any gets two.
        """
        if count is None:
            return self
        own = self.subject.iloc[self.train]
        people = pd.DataFrame({"subject": own, "stratum": 0 if strata is None else strata[self.train]})
        people = people.drop_duplicates("subject")
        if count > len(people):
            raise NeuroclError(f"task.labelled_subjects={count}, but only {len(people)} training subjects have labels.")
        people = people.iloc[random_for(seed, Stream.TASK).permutation(len(people))]
        groups = people.groupby("stratum", dropna=False)["subject"]
        turns = np.argsort((groups.cumcount() / groups.transform("size")).to_numpy(), kind="stable")
        return replace(self, train=self.train[own.isin(people["subject"].iloc[turns[:count]]).to_numpy()])

    def fraction(self, fraction: float, seed: int, strata: np.ndarray | None = None) -> Self:
        """As `subjects`, for a fraction of the training subjects and at least one."""
        available = self.subject.iloc[self.train].nunique()
        return self.subjects(min(max(round(fraction * available), 1), available), seed, strata)


def split_as_in(file: Path | None, store: Store) -> Store:
    """The store with the splits of `data.splits`, a JSON file of subjects."""
    if file is None:
        return store
    try:
        listed = TypeAdapter(dict[Literal["train", "val", "test"], list[str]]).validate_python(read_json(file))
    except ValueError as error:
        shape = '{"train": ["a", "b"], "val": ["c"], "test": ["d"]}'
        problem = error.errors()[0]["msg"] if isinstance(error, ValidationError) else f"Invalid JSON: {error}"
        raise NeuroclError(f"data.splits={file}: {problem}. Write it as {shape}.") from None
    split_of = {subject: split for split, subjects in listed.items() for subject in subjects}
    if unknown := split_of.keys() - set(store.scans["subject"]):
        raise NeuroclError(f"data.splits={file} names subjects that {store.path} lacks: {some(sorted(unknown))}.")
    if twice := [subject for split, subjects in listed.items() for subject in subjects if split_of[subject] != split]:
        raise NeuroclError(f"data.splits={file} has subjects in two splits: {some(twice)}.")
    return store.with_splits(split_of)


def link_subjects(subjects: pd.Series, digests: pd.Series) -> np.ndarray:
    """A number for each scan's person: IDs that share a scan, directly or through others, are one."""
    ids, scans = pd.factorize(subjects)[0], pd.factorize(digests)[0] + len(subjects)
    if digests.is_unique:
        return ids
    from scipy.sparse import coo_array, csgraph  # slow to load, and seldom needed

    links = coo_array((np.ones(len(ids)), (ids, scans)), shape=(2 * len(ids),) * 2)
    return csgraph.connected_components(links, directed=False)[1][ids]


def split_shares(fractions: Sequence[float] | Mapping[str, float]) -> dict[str, float]:
    shares = dict(fractions) if isinstance(fractions, Mapping) else dict(zip(SPLITS, fractions, strict=False))
    if len(shares) != len(fractions) or min(shares.values()) < 0 or not abs(sum(shares.values()) - 1) < 0.011:
        raise NeuroclError(f"The fractions of train, val and test must add up to 1, as in 0.7 0.15 0.15: {fractions}.")
    return {split: share for split, share in shares.items() if share > 0}


def assign_splits(
    subjects: Iterable[str],
    fractions: Sequence[float] | Mapping[str, float] = DEFAULT_FRACTIONS,
    seed: int = 0,
    *,
    fixed: Mapping[str, str] | None = None,
    strata: Mapping[str, str] | None = None,
) -> dict[str, str]:
    """Each subject's split, whatever their order. Those in `fixed` keep theirs, so a cohort can grow.

    The others are dealt in a shuffled order, each to the split that is furthest below its share, overall and in the
    subject's stratum. Unlike a threshold on a hash, this meets the fractions to within a subject in small cohorts too.
    """
    shares, fixed, strata = split_shares(fractions), fixed or {}, strata or {}
    overall: Counter[str] = Counter()
    within: dict[str, Counter[str]] = defaultdict(Counter)

    def turn(subject: str) -> tuple[bool, str, bytes]:
        shuffled = hashlib.sha256(f"{seed}/{subject}".encode(errors="replace")).digest()
        return subject not in fixed, strata.get(subject, ""), shuffled

    assigned = {}
    for subject in sorted(set(subjects), key=turn):
        counts = overall, within[strata.get(subject, "")]
        want = {split: sum(share * (c.total() + 1) - c[split] for c in counts) for split, share in shares.items()}
        assigned[subject] = fixed.get(subject) or max(want, key=want.__getitem__)
        for count in counts:
            count[assigned[subject]] += 1
    return assigned

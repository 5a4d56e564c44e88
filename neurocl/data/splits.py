"""Dividing subjects among training, validation and test."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

from neurocl.errors import NeuroclError

SPLITS = ("train", "val", "test")
DEFAULT_FRACTIONS = (0.7, 0.15, 0.15)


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

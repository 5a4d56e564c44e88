"""How a model has met each scan's subject, and what follows for scoring it."""

from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd

from neurocl.data.splits import link_subjects
from neurocl.data.store import Store, is_store
from neurocl.errors import NeuroclError
from neurocl.models.saved.card import Exposure, ModelCard

# From the closest to the most distant.
WAYS = get_args(Exposure)
HELD_OUT = ("without labels", "not at all")
_WHO = {
    "with labels": "subjects that the model was trained on",
    "in validation": "subjects that chose the model's checkpoint",
    "unknown": "subjects that the model saw, by its card or their ID, perhaps with labels",
}


def exposures(store: Store, card: ModelCard) -> pd.Series:
    """For each scan, the closest way in which the card says that the model met its subject."""
    seen, subjects = card.seen, store.scans["subject"]
    digests = pd.Series([store.digest(row) for row in range(len(store))])
    ways, person = pd.Series(seen.exposures(digests)), link_subjects(subjects, digests)
    if card.result == "best" and (ways == "unknown").any():
        # A version 1 card lists no validation scans, but this store holds its training scans.
        ways[(store.scans["split"] == "val") & (ways != "with labels")] = "in validation"
    by_id_only = subjects.isin(seen.subjects or ()) & ~np.isin(person, person[ways != "not at all"])
    ways_seen = set(seen.exposures(seen.scans))
    ways[by_id_only] = ways_seen.pop() if len(ways_seen) == 1 else "unknown"
    return ways.map(WAYS.index).groupby(person).transform("min").map(WAYS.__getitem__)


def held_out(store: Store, card: ModelCard, labelled: np.ndarray, include_seen: bool) -> tuple[pd.Series, list[str]]:
    """The exposures of the `labelled` scans that may be scored, by row, and notes on who is in and who is out."""
    ways = exposures(store, card)[labelled]
    scored = ways if include_seen else ways[ways.isin(HELD_OUT)]
    if scored.empty:
        raise NeuroclError(
            f"The model was trained or validated on every labelled subject of {store.path}. "
            "Use a store with other subjects, or add --include-seen and expect flattering figures."
        )
    fate = "included, which flatters it" if include_seen else "left out"
    counts = {f"Cases of {who} are {fate}": (ways == way).sum() for way, who in _WHO.items()}
    counts["Cases of subjects that the model saw without labels are included"] = (ways == "without labels").sum()
    counts["Scans without a label are left out"] = (~labelled).sum()
    notes = [f"{text}: {count}." for text, count in counts.items() if count]
    return scored, notes + ["The weights come from elsewhere, and may have seen any scan."] * (not card.seen.complete)


def provenance(store: Store, card: ModelCard, source: Path) -> pd.DataFrame:
    """Each prediction's `split`, and how its subject was `seen`. A raw scan has the split that it had in training."""
    ways, splits = exposures(store, card), store.scans["split"]
    if not is_store(source):
        splits = splits.mask(ways == "with labels", "train").mask(ways == "in validation", "val")
    return pd.DataFrame(
        {"split": splits, "seen": ways if card.seen.complete else ways.replace("not at all", "unknown")}
    )

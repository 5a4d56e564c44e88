"""Which scans an encoder is judged on: none that it saw, nobody under two names, and a bounded number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from neurocl.data.splits import link_subjects
from neurocl.data.store import Store
from neurocl.errors import NeuroclError
from neurocl.models.saved.card import Seen

MIN_SUBJECTS = 10
MAX_SCANS = 1500
MAX_SCANS_PER_SUBJECT = 4


@dataclass(frozen=True)
class Sample:
    """Rows of a store with a subject number for each. IDs that share a scan have one number."""

    rows: np.ndarray
    subjects: np.ndarray
    counts: dict[str, int]
    notes: list[str]


def audit_subjects(store: Store, seen: Seen) -> pd.DataFrame:
    """For each scan: its `person`, whether it is a `copy`, and whether the person was seen `by_scan` or `by_id`."""
    digests = pd.Series([store.digest(row) for row in range(len(store))])
    ids, person = pd.factorize(store.scans["subject"])[0], link_subjects(store.scans["subject"], digests)
    matches = {
        "by_scan": digests.isin([*seen.scans, *seen.validation]),
        "by_id": store.scans["subject"].isin(seen.subjects or ()),
    }
    found = {name: np.isin(person, person[match]) for name, match in matches.items()}
    return pd.DataFrame({"id": ids, "person": person, "copy": digests.duplicated(), **found})


def _bounded(scans: pd.DataFrame, store: Store, columns: Sequence[str]) -> pd.DataFrame:
    """Whole subjects at random, the best labelled first; of each, different visits first."""
    scans = scans.assign(
        gaps=sum(store.label(column).isna().astype(int) for column in columns),
        session=store.scans["session"],
        luck=np.random.default_rng(0).permutation(2 * len(store))[scans["person"]],
    )
    scans["repeat"] = scans.groupby(["person", "session"]).cumcount()
    scans = scans.sort_values(["gaps", "repeat"], kind="stable").groupby("person").head(MAX_SCANS_PER_SUBJECT)
    people = scans.groupby("person").agg(gaps=("gaps", "min"), luck=("luck", "min"), scans=("luck", "size"))
    fits = people.sort_values(["gaps", "luck"])["scans"].cumsum() <= MAX_SCANS
    return scans[scans["person"].isin(fits.index[fits])].sort_index()


def _notes(counts: Mapping[str, int], include_seen: bool, eligible_scans: int) -> list[str]:
    if include_seen:
        seen = (
            "Subjects that the model was trained on are included ({seen_included} of {subjects}), which may flatter it."
        )
    else:
        seen = "Subjects that the model was trained on are left out: {seen}."
    notes = {
        seen: counts["seen_included" if include_seen else "seen"],
        "Subjects that count as seen only because their ID matches, not their voxels: {seen_by_id_only}. "
        "If this is another cohort with the same IDs, evaluate an export, which holds none.": counts["seen_by_id_only"],
        "Leakage: subjects that look held out, by ID or by split, but have a scan that the model was trained on: "
        "{leaked}. They count as seen.": counts["leaked"],
        "Leakage: IDs that share a scan with another ID: {joined_ids}. They are joined into one subject, "
        "so that no scan is on both sides of a fold.": counts["joined_ids"],
        "Exact copies of other scans are left out: {copies}.": counts["copies"],
        f"A sample of {{scans:,}} of {eligible_scans:,} scans is used, at most {MAX_SCANS_PER_SUBJECT} of a subject.": (
            counts["scans"] < eligible_scans
        ),
        "With {subjects} subjects, small differences cannot show.": counts["subjects"] < 100,
    }
    return [note.format(**counts) for note, applies in notes.items() if applies]


def choose_sample(store: Store, seen: Seen, include_seen: bool = False, columns: Sequence[str] = ()) -> Sample:
    """Of a large store, subjects that have the label `columns` are preferred."""
    scans = audit_subjects(store, seen)
    scans["seen"] = scans["by_scan"] | scans["by_id"]

    def people(among: pd.Series) -> int:
        return int(scans.loc[among, "person"].nunique())

    wanted = ~scans["copy"] & (include_seen | ~scans["seen"])
    if (found := people(wanted)) < MIN_SUBJECTS:
        everyone, problem = scans["person"].nunique(), f"and judging an encoder takes at least {MIN_SUBJECTS}."
        if found == everyone:
            raise NeuroclError(f"{store.path} has {found} subjects, {problem}")
        raise NeuroclError(
            f"{store.path} has {found} of {everyone} subjects that the model was not trained on, {problem} "
            "Use a store with other subjects, or add --include-seen and expect flattering figures."
        )
    chosen = _bounded(scans[wanted], store, columns)
    # An export holds no IDs, so there only the split can tell a leak from the model's own training subjects.
    unexpected = (
        ~store.scans["subject"].isin(seen.subjects) if seen.subjects is not None else store.scans["split"] != "train"
    ) & ~audit_subjects(store, Seen(scans=seen.validation))["by_scan"]
    counts = {
        "scans": len(chosen),
        "subjects": int(chosen["person"].nunique()),
        "seen": people(scans["seen"]),
        "seen_included": int(chosen.loc[chosen["seen"], "person"].nunique()),
        "seen_by_id_only": people(scans["by_id"] & ~scans["by_scan"]),
        "leaked": people(scans["by_scan"] & unexpected),
        "joined_ids": int(scans["id"].nunique() - scans["person"].nunique()),
        "copies": int(scans["copy"].sum()),
    }
    notes = _notes(counts, include_seen, int(wanted.sum()))
    return Sample(chosen.index.to_numpy(), pd.factorize(chosen["person"])[0], counts, notes)

"""`report.html`: what a store holds and what looks wrong in it, on one self-contained page of bounded size."""

import base64
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
import pandas as pd

from neurocl.data.prepare import audit
from neurocl.data.store import Store
from neurocl.data.tables.columns import SPLITS, holds_classes
from neurocl.reporting.pages import write_page
from neurocl.reporting.slices import thumbnail

MAX_THUMBNAILS = 96
MAX_LISTED = 200
MAX_LABELS = 30
OUTLIER_SCORE = 4.0
MAX_WORST = 6
# By a record's entry: the heading, and whether more is worse.
_WORST = {"match": ("The worst alignments", False), "raggedness": ("The worst brain masks", True)}


def outlier_scores(sketches: np.ndarray) -> np.ndarray:
    """How far each sketch [N, D] is from the median one, in robust standard deviations of that distance."""
    median = np.median(sketches, axis=0).astype(np.float32)
    blocks = np.array_split(sketches, 1 + len(sketches) // 1024)
    distances = np.concatenate([np.abs(block - median).mean(1) for block in blocks])
    typical = np.median(distances)
    return (distances - typical) / max(1.4826 * np.median(np.abs(distances - typical)), 0.1 * typical, 0.5)


def _thumbnail(store: Store, row: int) -> str:
    labels = store.segmentation(row) if store.has_segmentation(row) else None
    return thumbnail(store.voxels(row), labels, store.label_values)


def _worst(store: Store, name: str, values: dict[int, float]) -> list[dict[str, Any]]:
    rows = sorted(values, key=values.__getitem__, reverse=_WORST[name][1])[:MAX_WORST]
    return [
        {"scan": store.scans.iloc[row], "text": f"{name} {values[row]:.2f}", "image": _thumbnail(store, row)}
        for row in rows
    ]


def _cohort_rows(store: Store) -> list[tuple[str, list[str]]]:
    """A name, then a cell for each split and one for all."""
    groups = [store.rows(split) for split in SPLITS] + [store.rows()]
    subjects = store.scans["subject"]
    rows = [
        ("Subjects", [f"{subjects.iloc[g].nunique():,}" for g in groups]),
        ("Scans", [f"{len(g):,}" for g in groups]),
    ]
    for column in ["site", *store.label_columns[:MAX_LABELS]]:
        values, cells = store.label(column), store.scans[column]
        if values.isna().all():
            continue
        if values.dtype == float and not holds_classes(values) and column != "site":
            rows.append((f"{column}, mean (SD)", [_mean_and_spread(values.iloc[g].dropna()) for g in groups]))
        elif values.nunique() <= 12 or column == "site":
            for value in sorted(cells[cells != ""].value_counts().index[:20]):
                rows.append((f"{column}: {value}", [f"{(cells.iloc[g] == value).sum():,}" for g in groups]))
        else:
            rows.append((f"{column}, distinct values", [f"{values.iloc[g].nunique():,}" for g in groups]))
        if values.isna().any():
            rows.append((f"{column} missing", [f"{values.iloc[g].isna().sum():,}" for g in groups]))
    return rows


def _mean_and_spread(values: pd.Series) -> str:
    return "" if values.empty else f"{values.mean():.4g}" + (f" ({values.std():.3g})" if len(values) > 1 else "")


def _tally(counts: Counter[Any], limit: int = 8) -> list[tuple[object, int]]:
    common = counts.most_common(limit)
    rest = counts.total() - sum(count for _, count in common)
    return common + [(f"{len(counts) - limit:,} others", rest)] * bool(rest)


def write_report(store: Store, excluded: Sequence[tuple[str, str]]) -> None:
    scans, sketches, digests = store.scans, bytearray(), []
    doubts: dict[int, list[str]] = {}
    geometry: dict[str, Counter[str]] = {name: Counter() for name in ("Spacing, mm", "Shape", "Orientation")}
    orientations: dict[bytes, str] = {}
    profiles, quality = [], {name: dict[int, float]() for name in _WORST}
    for row in range(len(store)):
        record = store.record(row)
        profiles.append(record.get("profile"))
        for name in _WORST.keys() & record.keys():
            quality[name][row] = record[name]
        sketches += base64.b64decode(record["sketch"])
        digests.append(record["digest"])
        if found := audit.doubts_of(record):
            doubts[row] = found
        affine = np.array([*record["source_affine"], [0, 0, 0, 1]])
        if (key := affine[:3, :3].tobytes()) not in orientations:
            orientations[key] = "".join(nib.aff2axcodes(affine))
        geometry["Spacing, mm"][" \xd7 ".join(f"{size:.3g}" for size in nib.affines.voxel_sizes(affine))] += 1
        geometry["Shape"][" \xd7 ".join(map(str, record["source_shape"]))] += 1
        geometry["Orientation"][orientations[key]] += 1

    for row, how in audit.unlike_the_rest(profiles, scans, bool(store.preprocessing.shape)).items():
        doubts.setdefault(row, []).append(how)
    scores = outlier_scores(np.frombuffer(sketches, np.uint8).reshape(len(store), -1))
    ranked = np.argsort(-scores, kind="stable").tolist()
    # The most unusual scans, then flagged ones, then an even sample down to the most typical for comparison.
    chosen = dict.fromkeys(
        ranked[: MAX_THUMBNAILS // 2] + [row for row in ranked if row in doubts][: MAX_THUMBNAILS // 4]
    )
    rest = [row for row in ranked if row not in chosen]
    chosen |= dict.fromkeys(
        rest[i] for i in np.linspace(0, len(rest) - 1, min(len(rest), MAX_THUMBNAILS - len(chosen)), dtype=int)
    )
    cards = [
        {"scan": scans.iloc[row], "score": scores[row], "doubts": doubts.get(row, []), "image": _thumbnail(store, row)}
        for row in chosen
    ]
    twins = audit.identical_scans(digests)
    numbered = ((number, row) for number, rows in enumerate(twins, 1) for row in rows)
    write_page(
        store.path / "report.html",
        Path(__file__).with_name("report.html.jinja"),
        name=store.path.absolute().name,
        preprocessing=audit.describe(store.preprocessing),
        scans=len(store),
        subjects=scans["subject"].nunique(),
        cohort=_cohort_rows(store),
        tallies={"Scans per subject": _tally(Counter(scans["subject"].value_counts()))}
        | {name: _tally(counts) for name, counts in geometry.items()},
        excluded=excluded[:MAX_LISTED],
        excluded_count=len(excluded),
        flagged=[(scans["path"].iloc[row], "; ".join(doubts[row])) for row in list(doubts)[:MAX_LISTED]],
        flagged_count=len(doubts),
        twins=[(number, scans.iloc[row]) for number, row in islice(numbered, MAX_LISTED)],
        twin_rows=sum(map(len, twins)),
        twin_count=len(twins),
        outlier_count=int((scores > OUTLIER_SCORE).sum()),
        outlier_score=OUTLIER_SCORE,
        cards=cards,
        worst={_WORST[name][0]: _worst(store, name, values) for name, values in quality.items() if values},
    )

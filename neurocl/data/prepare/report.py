"""`report.html`: what a store holds and what looks wrong in it, on one self-contained page of bounded size."""

import base64
import io
from collections import Counter
from collections.abc import Iterable
from importlib.resources import files
from itertools import islice
from typing import Any

import jinja2
import nibabel as nib
import numpy as np
import pandas as pd
from PIL import Image

from neurocl.data.prepare import audit
from neurocl.data.prepare.partition import identical_scans
from neurocl.data.store import Store
from neurocl.data.tables.columns import SPLITS
from neurocl.storage.atomic import write_bytes

MAX_THUMBNAILS = 96
MAX_LISTED = 200
MAX_LABELS = 30
OUTLIER_SCORE = 4.0
_PLANE_PIXELS = 112
_OVERLAY = np.array([[230, 60, 50], [60, 170, 240], [250, 200, 40], [80, 200, 110], [200, 110, 230]])


def outlier_scores(sketches: np.ndarray) -> np.ndarray:
    """How far each sketch [N, D] is from the median one, in robust standard deviations of that distance."""
    median = np.median(sketches, axis=0).astype(np.float32)
    blocks = np.array_split(sketches, 1 + len(sketches) // 1024)
    distances = np.concatenate([np.abs(block - median).mean(1) for block in blocks])
    typical = np.median(distances)
    return (distances - typical) / max(1.4826 * np.median(np.abs(distances - typical)), 0.1 * typical, 0.5)


def _planes(volume: np.ndarray, centre: Iterable[int]) -> np.ndarray:
    """Sagittal, coronal and axial slices side by side, on squares of one scale; right is on the right."""
    side, (x, y, z) = max(volume.shape), centre
    squares = []
    for plane in (volume[x], volume[:, y], volume[:, :, z]):
        margins = [((side - size) // 2, (side - size + 1) // 2) for size in plane.shape]
        squares.append(np.rot90(np.pad(plane, margins, constant_values=plane.min())))
    return np.hstack(squares)


def thumbnail(store: Store, row: int) -> str:
    """A JPEG in base64 with a strip for each of the first channels, through the segmentation if there is one."""
    voxels = store.voxels(row)
    labels = store.segmentation(row) if store.has_segmentation(row) else np.zeros((1, 1, 1), np.uint8)
    centre = [size // 2 for size in voxels.shape[1:]]
    if segmented := labels.any():
        centre = [int(np.count_nonzero(labels, axis=others).argmax()) for others in ((1, 2), (0, 2), (0, 1))]
    strips = []
    for channel in voxels[:3]:
        planes = _planes(channel, centre).astype(np.float32)
        low, high = planes.min(), np.percentile(planes, 99.8)
        colour = np.repeat(np.clip((planes - low) / (high - low or 1), 0, 1)[..., None] * 255, 3, axis=2)
        if segmented:
            drawn = _planes(labels, centre)
            tint = _OVERLAY[(np.searchsorted(store.label_values, drawn) - 1) % len(_OVERLAY)]
            colour = np.where(drawn[..., None] > 0, 0.6 * colour + 0.4 * tint, colour)
        strips.append(colour.astype(np.uint8))
    size, encoded = (3 * _PLANE_PIXELS, len(strips) * _PLANE_PIXELS), io.BytesIO()
    Image.fromarray(np.vstack(strips)).resize(size, Image.Resampling.BILINEAR).save(encoded, "JPEG", quality=80)
    return base64.b64encode(encoded.getvalue()).decode()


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
        if values.dtype == float and values.nunique() > 4 and column != "site":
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


def write_report(store: Store, excluded: list[tuple[str, str]]) -> None:
    scans, sketches, digests = store.scans, bytearray(), []
    doubts: dict[int, list[str]] = {}
    geometry: dict[str, Counter[str]] = {name: Counter() for name in ("Spacing, mm", "Shape", "Orientation")}
    orientations: dict[bytes, str] = {}
    for row in range(len(store)):
        record = store.record(row)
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
        {"scan": scans.iloc[row], "score": scores[row], "doubts": doubts.get(row, []), "image": thumbnail(store, row)}
        for row in chosen
    ]
    twins = identical_scans(digests)
    numbered = ((number, row) for number, rows in enumerate(twins, 1) for row in rows)
    template = files("neurocl.data.prepare").joinpath("report.html.jinja").read_text("utf-8")
    page = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(template)
    html = page.render(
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
    )
    write_bytes(store.path / "report.html", html.encode(errors="backslashreplace"))

"""`neurocl evaluate` for segmenters: a row and a picture for each case, measured on the scan's own grid."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from neurocl.data.images.reader import UnusableScan, Volume
from neurocl.data.images.resampling import Grid, resample, resample_labels
from neurocl.data.images.volumes import read_header, read_volume, read_voxels
from neurocl.data.preprocessing import modality_of
from neurocl.data.store import Store, is_store
from neurocl.data.store.native import case_names, native_labels
from neurocl.errors import NeuroclError
from neurocl.evaluation.metrics.lesions import dice_by_label, lesion_measures, mean_of_defined, pet_measures
from neurocl.evaluation.segmentation.overlay import overlay
from neurocl.evaluation.subjects import audit_subjects
from neurocl.models.inference import best_device
from neurocl.models.saved.loading import SavedModel
from neurocl.models.segmentation.inference import Ensemble, SegmenterCard
from neurocl.reporting.pages import write_page
from neurocl.storage.atomic import write_json, write_text
from neurocl.system.progress import track

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def pet_channel(store: Store) -> str | None:
    """The first channel that is named as PET and kept in its own units."""
    pairs = zip(store.preprocessing.channels, store.preprocessing.normalisation, strict=True)
    return next((name for name, method in pairs if method == "none" and modality_of(name) == "PET"), None)


def _read_sources(store: Store, row: int, pet: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """The true labels and the SUV from their files, on the first channel's grid. Raises `UnusableScan`."""
    grid, paths = Grid(*store.source_grid(row)), store.source_paths(row)
    array, affine = read_volume(paths["segmentation"])
    truth = array.round().astype(np.int32)
    if truth.shape != grid.shape or not np.allclose(affine, grid.affine, atol=1e-3):
        truth = resample_labels(Volume(truth, affine), grid, np.unique(truth).tolist())
    if pet is None:
        return truth, None
    in_same_file = [name for name in store.preprocessing.channels if paths[name] == paths[pet]]
    header = read_header(paths[pet], len(in_same_file))
    suv = Volume(read_voxels(paths[pet], header)[in_same_file.index(pet)], header.affine)
    return truth, resample(suv, grid, smooth=False)


def measure_case(store: Store, row: int, probabilities: np.ndarray, card: SegmenterCard) -> dict[str, Any]:
    """The figures of `probabilities [K, X, Y, Z]` on the store's grid."""
    pet, values = pet_channel(store), card.values
    try:
        truth, suv = _read_sources(store, row, pet)
        grid, affine, predicted = "source", store.source_grid(row)[1], native_labels(store, row, probabilities, values)
    except UnusableScan as error:
        log.warning("%s. This case is measured on the store's grid instead.", error)
        truth, grid, affine = store.segmentation(row), "store", store.affine(row)
        suv = store.voxels(row)[store.preprocessing.channels.index(pet)] if pet else None
        predicted = np.take(values, probabilities.argmax(0))
    truth = card.relabelled(truth)
    dice = dice_by_label(truth, predicted, sorted({*values, *store.label_values} - card.relabelling.keys()))
    figures: dict[str, Any] = {"grid": grid, "dice": mean_of_defined(dice.values())}
    figures |= {f"dice_{value}": score for value, score in dice.items()}
    figures |= lesion_measures(truth > 0, predicted > 0, affine)
    if suv is not None:
        true, given = (pet_measures(labels > 0, suv, affine) for labels in (truth, predicted))
        for name in true:
            figures |= {f"{name}_true": true[name], f"{name}_predicted": given[name]}
    return figures


def _choose_cases(saved: SavedModel, store: Store, include_seen: bool) -> tuple[pd.DataFrame, list[str]]:
    audit = audit_subjects(store, saved.card.seen)
    seen, labelled = audit["by_scan"] | audit["by_id"], np.array([*map(store.has_segmentation, range(len(store)))])
    if not labelled.any():
        raise NeuroclError(f"{store.path} has no segmentations to compare with. `neurocl predict` needs none.")
    cases = store.scans[["subject", "split"]].assign(seen=seen)
    cases.insert(0, "case", case_names(store))
    cases = cases[labelled & (include_seen | ~seen)]
    if cases.empty:
        raise NeuroclError(
            f"The model was trained on every labelled subject of {store.path}. "
            "Use a store with other subjects, or add --include-seen and expect flattering figures."
        )
    fate = "included, which flatters it" if include_seen else "left out"
    counts = {
        f"Cases of subjects that the model was trained on are {fate}": (seen & labelled).sum(),
        "Of those, cases that match only by subject ID (an export holds no IDs)": (
            seen & labelled & ~audit["by_scan"]
        ).sum(),
        "Scans without a segmentation are left out": (~labelled).sum(),
    }
    return cases, [f"{text}: {count}." for text, count in counts.items() if count]


def _summarise(cases: pd.DataFrame) -> dict[str, dict[str, float | None]]:
    """Each measure over the cases in which it is defined."""
    summary = cases.select_dtypes("number").agg(["count", "mean", "sem", "median"])
    return summary.astype(object).where(summary.notna(), None).to_dict()


def _headline(name: str, cases: pd.DataFrame) -> str:
    dice, totals = cases["dice"].dropna(), cases.select_dtypes("number").sum()
    error = f" (standard error {dice.sem():.3f})" if len(dice) > 1 else ""
    scores = f"mean Dice {dice.mean():.3f}{error}, median {dice.median():.3f}" if len(dice) else "no Dice"
    empty = f" ({len(cases) - len(dice)} rightly empty, without Dice)" * (len(dice) < len(cases))
    return (
        f"{name}: {len(cases)} cases{empty}, {scores}; {totals['lesions_detected']:.0f} of "
        f"{totals['lesions_true']:.0f} lesions detected, {totals['lesions_false']:.0f} false."
    )


def report_segmentation(saved: SavedModel, store: Store, out: Path, include_seen: bool = False) -> list[str]:
    """Write cases.csv, results.json, report.html and overlays/ into `out`, and return the summary's lines."""
    if is_store(out):
        raise NeuroclError(f"--out {out} is a store, which has a report.html of its own. Choose another folder.")
    cases, notes = _choose_cases(saved, store, include_seen)
    model, measured = Ensemble([saved], best_device()), []
    if unknown := set(store.label_values) - {*model.card.values, *model.card.relabelling}:
        notes.append(f"The model does not know the labels {sorted(unknown)}; they score 0 wherever they occur.")
    log.info("Segmenting %d cases.", len(cases))
    for row, name in track(cases["case"].items(), "case", len(cases)):
        probabilities = model.probabilities(store.voxels(row), name)
        measured.append(measure_case(store, row, probabilities, model.card))
        predicted, path = np.take(model.card.values, probabilities.argmax(0)), out / "overlays" / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        overlay(
            store.voxels(row), store.preprocessing.channels, model.card.relabelled(store.segmentation(row)), predicted
        ).save(path)
    cases = cases.join(pd.DataFrame(measured, cases.index))
    splits = dict(list(cases.groupby("split")))
    groups = {"all": cases} | splits
    lines = [_headline(name, group) for name, group in (groups if len(splits) > 1 else splits).items()] + notes
    results = {
        "format_version": FORMAT_VERSION,
        "model": {"path": str(saved.path), "task": saved.card.task, "step": saved.card.step},
        "label_names": model.card.names,
        "notes": notes,
        "summary": {name: _summarise(group) for name, group in groups.items()},
    }
    write_text(out / "cases.csv", cases.to_csv(index=False, float_format="%.6g"))
    write_json(out / "results.json", results)
    table = cases.to_html(index=False, border=0, na_rep="", float_format="{:.3f}".format)
    template, worst_first = Path(__file__).with_name("report.html.jinja"), cases.sort_values("dice")["case"]
    write_page(out / "report.html", template, model=saved.path, lines=lines, table=table, names=worst_first)
    return lines

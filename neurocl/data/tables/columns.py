"""The columns of a table of scans. Every kind of source is read into one, and the store keeps it."""

from collections.abc import Iterable

import pandas as pd

from neurocl.data.tables.cells import NUMBER
from neurocl.data.tables.files import column_named
from neurocl.errors import NeuroclError, nearest_choice

IDENTITY = ("path", "subject", "session", "site", "split")
SUBJECT_NAMES = ("subject", "participant_id", "subject_id", "participant", "patient_id", "patient", "sub", "subj")
SESSION_NAMES = ("session", "session_id", "ses", "visit", "visit_id", "viscode", "timepoint")


def is_file_column(name: str) -> bool:
    return name in ("path", "mask", "segmentation") or name.startswith("path_")


def label_columns(names: Iterable[str]) -> list[str]:
    return [name for name in names if name not in IDENTITY and not is_file_column(name)]


def find_column(table: pd.DataFrame, name: str, where: object) -> str:
    if found := name if name in table else column_named(table, name):
        return found
    choices = [column for column in table.columns if not is_file_column(column)]
    raise NeuroclError(f"{where} has no column {name}. {nearest_choice(name, choices)}")


def typed(values: pd.Series) -> pd.Series:
    """Floats if every value is a number, else text; NaN where missing."""
    present = values.where(values != "")
    return present.astype(float) if all(map(NUMBER.fullmatch, present.dropna().unique())) else present

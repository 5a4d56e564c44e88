"""What discovery finds in a source, before any voxel is read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import pandas as pd

from neurocl.data.tables.columns import IDENTITY


@dataclass
class Cohort:
    scans: pd.DataFrame  # all text; paths are absolute
    inference: str  # how the subjects were told apart, in words
    channels: tuple[str, ...] = ("image",)
    excluded: list[tuple[str, str]] = field(default_factory=list)  # path, reason
    label_names: dict[int, str] = field(default_factory=dict)

    def leave_out(self, reasons: Iterable[str]) -> None:
        """Exclude the scans whose reason is not empty."""
        reasons = list(reasons)
        self.excluded += [(path, reason) for path, reason in zip(self.scans["path"], reasons, strict=True) if reason]
        self.scans = self.scans.loc[[not reason for reason in reasons]].reset_index(drop=True)


def scan_table(rows: Iterable[Mapping[str, str]] | pd.DataFrame) -> pd.DataFrame:
    """A table of text that begins with the identity columns."""
    table = rows if isinstance(rows, pd.DataFrame) else pd.DataFrame(list(rows), dtype=object)
    order = [*IDENTITY, *(name for name in table.columns if name not in IDENTITY)]
    table = table.reindex(columns=order).astype(object)
    return table.where(table.notna(), "").reset_index(drop=True)

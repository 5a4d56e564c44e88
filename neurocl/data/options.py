"""The options of `prepare`. docs/data.md explains each."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from neurocl.data.splits import DEFAULT_FRACTIONS


@dataclass(frozen=True, kw_only=True)
class Options:
    pattern: str | None = None
    suffix: str = "T1w"
    space: str | None = None
    desc: str | None = None

    labels: Path | str | Sequence[Path | str] | None = None
    id_column: str | None = None
    session_column: str | None = None
    aliases: Path | None = None

    spacing: float = 2.0
    shape: Sequence[int] | None = None
    masks: Path | None = None
    brain_mask: bool = False
    normalise: Sequence[str] = ()
    crop_to: str | None = None

    fractions: Sequence[float] = DEFAULT_FRACTIONS
    seed: int = 0
    stratify: Sequence[str] = ()
    hold_out_site: Sequence[str] = ()
    resplit: bool = False

    strict: bool = False
    workers: int | None = None

    @property
    def label_tables(self) -> list[Path]:
        return [Path(self.labels)] if isinstance(self.labels, Path | str) else list(map(Path, self.labels or ()))

"""Spans of time as people and Slurm write them."""

import re
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

_UNITS = {"d": 86400, "h": 3600, "m": 60, "min": 60, "s": 1}
_AMOUNT = r"(\d+(?:\.\d+)?)\s*(min|[dhms])\s*"


def parse_duration(given: object) -> float:
    """Seconds in `90s`, `1h30m`, `MM:SS`, `HH:MM:SS` or `D-HH[:MM[:SS]]`."""
    if isinstance(given, int | float) and 0 <= given < 1e15:
        return float(given)
    text = str(given).strip().lower()
    if len(text) > 40:
        raise ValueError("A time has at most 40 characters")
    if text == "0" or re.fullmatch(f"(?:{_AMOUNT})+", text):
        return float(sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_AMOUNT, text)))
    if match := re.fullmatch(r"(\d+)-(\d+)(?::(\d+))?(?::(\d+))?|()(?:(\d+):)?(\d+):(\d+)", text):
        fields = match.groups()[:4] if match[1] else match.groups()[4:]
        return float(sum(int(field or 0) * unit for field, unit in zip(fields, (86400, 3600, 60, 1), strict=True)))
    raise ValueError("Write a time with its unit, such as 90s, 20m or 23:30:00")


def clock(seconds: float) -> str:
    """`H:MM:SS`."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02d}:{rest:02d}"


Duration = Annotated[float, BeforeValidator(parse_duration), PlainSerializer(lambda seconds: f"{seconds:.10g}s")]

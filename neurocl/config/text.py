"""Text as editors and spreadsheets save it."""

import json
import logging
from pathlib import Path
from typing import Any

from charset_normalizer import CharsetMatch, from_bytes

from neurocl.errors import NeuroclError

log = logging.getLogger(__name__)

MAX_JSON_BYTES = 32 << 20

_UNICODE = ["ascii", "utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32"]
_ENCODINGS = [*_UNICODE, "cp1252", "cp1250", "cp1251", "cp1253", "cp932", "euc_kr", "gb18030"]


def _preference(reading: CharsetMatch) -> tuple[bool, ...]:
    """Of the readings that make sense, those in the commonest encodings come first."""
    names, has_zeros = reading.could_be_from_charset, "\0" in str(reading).rstrip("\0")
    return not reading.bom, has_zeros, "utf_8" not in names, "cp1252" not in names or reading.chaos > 0.5


def decode_text(raw: bytes, source: Path) -> str:
    """The text of a file in UTF-8, UTF-16, UTF-32 or a Windows code page, with `\\n` for every line end."""
    # Tables are not prose: with these thresholds, odd symbols rule nothing out and no language is guessed.
    readings = from_bytes(raw, cp_isolation=_ENCODINGS, threshold=10, language_threshold=2, preemptive_behaviour=False)
    reading = min(readings, key=_preference, default=None)
    if reading is None or "\0" in (text := str(reading).rstrip("\0\x1a")):
        raise NeuroclError(f"{source} is not text in a known encoding. Save it as UTF-8.")
    if reading.encoding not in _UNICODE:
        log.warning("%s was read as %s. If letters look wrong, save it as UTF-8.", source, reading.encoding)
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    """Raises ValueError for text that is not JSON."""
    if path.stat().st_size > MAX_JSON_BYTES:
        raise NeuroclError(f"{path} is over the limit for JSON, {MAX_JSON_BYTES >> 20} MiB.")
    try:
        return json.loads(decode_text(path.read_bytes(), path))
    except RecursionError:
        raise ValueError("it is nested too deeply") from None

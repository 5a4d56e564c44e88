"""Values in a column of labels that do not mean what they say."""

import logging
import re
import unicodedata
from collections import defaultdict

import pandas as pd

from neurocl.data.images.volumes import EXTENSION
from neurocl.data.tables.cells import NUMBER
from neurocl.data.tables.columns import label_columns
from neurocl.errors import some

log = logging.getLogger(__name__)

_CODE = re.compile(r"(-?(9{2,}8?|8{2,}|7{2,})|-[1-9])(\.[09]+)?")
_MOST_CLASSES = 12


def _missing_codes(numbers: set[str]) -> list[str]:
    """Such as -9999 or 999, where the other values are far from them or never negative."""
    codes = {value for value in numbers if _CODE.fullmatch(value)}
    if not (rest := sorted({float(value) for value in numbers - codes})):
        return []
    low, high, span = rest[0], rest[-1], max(rest[-1] - rest[0], 3)
    has_one_sign = low >= 0 and len(rest) > 3 and sum(value[0] == "-" for value in codes) <= 2
    return sorted(c for c in codes if not low - span <= float(c) <= high + span or (has_one_sign and c[0] == "-"))


def _same_classes(values: set[str]) -> list[str]:
    """Spellings of one word, and an initial beside the one word that it may stand for."""
    spellings = defaultdict(list)
    for value in sorted(values):
        spellings[unicodedata.normalize("NFKC", value).casefold().rstrip(".")].append(value)
    for letter in [key for key in spellings if len(key) == 1 and key.isalpha() and len(values) <= _MOST_CLASSES]:
        if len(words := [key for key in spellings if len(key) > 1 and key.isalpha() and key[0] == letter]) == 1:
            is_word = not all(value.isupper() and len(value) < 4 for value in spellings[words[0]])
            spellings[letter] += spellings.pop(words[0]) if is_word else []
    return [" and ".join(group) for group in spellings.values() if len(group) > 1]


def warn_of_stray_values(scans: pd.DataFrame) -> None:
    """One word among numbers makes a label categorical, a slip of spelling makes a new class, and a code an outlier."""
    for column in ["site", *label_columns(scans.columns)]:
        values = set(scans[column]) - {""}
        numbers = set(filter(NUMBER.fullmatch, values))
        if (
            values
            and all(map(EXTENSION.search, values))
            and re.search("mask|seg|label|gt|truth|roi", f"{column} {min(values)}".lower())
        ):
            message = "The column %s names image files, but counts as a label of text. To use them, list the scans "
            log.warning(message + "in a manifest, and call it `segmentation` or, for brain masks, `mask`.", column)
        elif alike := _same_classes(values):
            message = "The label %s has classes that differ only in spelling: %s. Spell them alike in the tables."
            log.warning(message, column, some(alike, 3, "; "))
        if 0 < len(words := sorted(values - numbers)) < len(values) / 2:
            log.warning("The label %s counts as text, as not all its values are numbers: %s.", column, some(words))
        if column != "site" and (codes := _missing_codes(numbers)):
            message = "The label %s has %s, which looks like a code for a missing value. If it is, empty those cells."
            log.warning(message, column, some(codes))

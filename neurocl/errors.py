"""The error that a user's mistake raises, and the phrases that messages share."""

from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice


class NeuroclError(Exception):
    """Names the file or key at fault and the remedy. The command line prints it without a traceback."""


def nearest_choice(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice closest to a mistyped word, or all of them if none is close."""
    by_lower_case = {choice.lower(): choice for choice in choices}
    close = get_close_matches(word.lower(), by_lower_case, n=1)
    return f"Did you mean {by_lower_case[close[0]]}?" if close else f"Choose from: {', '.join(by_lower_case.values())}."


def some(items: Iterable[object], limit: int = 4, separator: str = ", ") -> str:
    """The first few items, for a message."""
    first = list(islice(map(str, items), limit + 1))
    return separator.join(first[:limit] + ["..."] * (len(first) > limit))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

"""Matching the IDs of a table to those of the scans, which are seldom spelled alike."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable


def _plain(name: str) -> str:
    """Without letter case, a BIDS prefix, or the `.0` of a column that was once numbers."""
    return re.sub(r"^(sub|ses)[-_]|(?<=\d)\.0$", "", name.casefold())


def _unpadded(name: str) -> str:
    """Also without punctuation and leading zeros, which spreadsheets drop."""
    return " ".join(word.lstrip("0") or "0" for word in re.findall(r"\d+|[^\W\d_]+", _plain(name)))


def _unpunctuated(name: str) -> str:
    """BIDS allows no punctuation in an ID. Among digits alone, it may be all that tells two apart."""
    return "" if (rest := re.sub(r"[\W_]", "", _plain(name))).isdecimal() else rest


def _first_word(name: str) -> str:
    return re.split(r"[-_. ]", _plain(name))[0]


def _number(name: str) -> str:
    return str(int(match[0])) if (match := re.search(r"\d{1,18}", _plain(name))) else ""


def _compact(name: str) -> str:
    """Without punctuation and without the letters in front: converters make `sub-ADNI900S0001` of `900_S_0001`."""
    rest = re.sub(r"^\D+", "", re.sub(r"[\W_]", "", _plain(name)))
    return rest if len(rest) > 4 and not rest.isdecimal() else ""


def _as_day(name: str, order: str) -> str:
    """A date whose parts come in the `order` ymd, mdy or dmy."""
    parts = re.match(
        r"(\d{4})\D?(\d\d)\D?(\d\d)" if order == "ymd" else r"(\d\d?)\D(\d\d?)\D(\d{4}|\d\d)(?!\d)", _plain(name)
    )
    return str([int(parts[1 + order.index(part)]) % 100 for part in "ymd"]) if parts else ""


def same_days(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """For their dates the same day in our spelling, unless month and day could be either way round."""
    days, theirs = {_as_day(name, "ymd"): name for name in sorted(set(ours))}, set(theirs)
    days.pop("", None)
    readings = [
        {name: days[day] for name in theirs if (day := _as_day(name, order)) in days} for order in ("ymd", "mdy", "dmy")
    ]
    best, second = sorted(readings, key=len, reverse=True)[:2]
    return best if len(best) > len(second) or best == second else {}


def _grouped(names: Iterable[str], key: Callable[[str], str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[key(name)].append(name)
    return groups


def match_ids(ours: Iterable[str], theirs: Iterable[str], loosely: bool = True) -> dict[str, str]:
    """For each of their IDs that means exactly one of ours, which one. Stricter spellings are tried first."""
    ours, theirs = set(ours) - {""}, set(theirs) - {""}
    matched = {name: name for name in theirs & ours}
    rules: list[tuple[Callable[[str], str], Callable[[str], str]]] = [(_plain, _plain), (_unpadded, _unpadded)]
    rules.append((_unpunctuated, _unpunctuated))
    if loosely:
        # `IXI012` means `IXI012-HH-1211`.
        rules.append((_first_word, lambda name: _plain(name) if re.search(r"\d", name) else ""))
        rules.append((_compact, lambda name: _compact(name) if name[0].isdigit() else ""))
        # `1` means `patient01`, unless there is a `control02` to show that the letters matter.
        if len({re.split(r"\d", _plain(name))[0] for name in ours}) == 1:
            rules.append((_number, lambda name: _number(name) if _plain(name).isdecimal() else ""))
    for our_key, their_key in rules:
        if not (left := theirs - matched.keys()):
            break
        taken, groups = set(matched.values()), _grouped(ours, our_key)
        for key, names in _grouped(left, their_key).items():
            # `01` and `1` in one table may be two people, while `P1` and `p1` are one.
            alone = our_key is _plain or (len(names) == 1 and not taken.intersection(groups.get(key, ())))
            if key and len(groups.get(key, ())) == 1 and alone:
                matched |= dict.fromkeys(names, groups[key][0])
    return matched

"""Joining a table of labels to the scans, by subject and visit or by file name."""

import logging
import re
from collections import Counter, defaultdict
from pathlib import Path

import pandas as pd

from neurocl.data.images.volumes import stem
from neurocl.data.tables.cells import NUMBER
from neurocl.data.tables.columns import SESSION_NAMES, SUBJECT_NAMES, find_column, is_file_column
from neurocl.data.tables.files import column_named
from neurocl.data.tables.identifiers import match_ids, same_days
from neurocl.errors import NeuroclError, some

log = logging.getLogger(__name__)

_ID_NAME = re.compile(
    r".*I[Dd]|(?i:(.*[\W_]|\w{0,2})id|sub|subj|.*(subject|participant|patient|case|subj).?(id|no|nr|number|code|name)?)"
)
_FILE_NAME = re.compile(r"path|file.?(name|path)?|image|scan", re.IGNORECASE)
_WORD = re.compile(r"[^\W_]+")

Links = list[tuple[int, ...]]  # for each scan, the table's rows about it


def _links_by_subject(scans: pd.DataFrame, table: pd.DataFrame, column: str, loosely: bool, scoped: bool) -> Links:
    cohorts = defaultdict(set)
    for subject in scans["subject"].unique():
        cohort, _, own = subject.partition("/") if scoped else ("", "", subject)
        cohorts[cohort].add(own)
    scope = column_named(table, "cohort", "dataset", "source") if scoped else None
    scopes = (
        table[scope].str.lower() if scope and set(table[scope].str.lower()) & set(map(str.lower, cohorts)) else None
    )
    rows, owners = defaultdict(list), dict[int, str]()
    for cohort, subjects in cohorts.items():
        ids = table[column] if scopes is None else table[column][scopes == cohort.lower()]
        ids = ids.map(lambda name, prefix=f"{cohort}/": name.removeprefix(prefix))
        matched = match_ids(subjects, ids, loosely)
        for row, name in ids.items():
            if name in matched:
                subject = f"{cohort}/{matched[name]}" if scoped else matched[name]
                if owners.setdefault(row, subject) != subject:
                    raise NeuroclError(
                        f"{name} in the label column {column} could be {owners[row]} or {subject}. "
                        "Add a `cohort` column to the table, or write the IDs in that form."
                    )
                rows[subject].append(row)
    return [tuple(rows.get(subject, ())) for subject in scans["subject"]]


def _links_by_file(scans: pd.DataFrame, cells: pd.Series) -> Links:
    """A cell may give any tail of the path, with or without the extension, that fits only one scan."""
    rows = defaultdict(list)
    for row, cell in enumerate(cells):
        rows[re.sub(r"^(\.*/)+", "", stem(cell.replace("\\", "/")))].append(row)
    fits = []
    for path in scans["path"]:
        parts = stem(path).split("/")
        fits.append([tail for start in range(len(parts)) if (tail := "/".join(parts[start:])) in rows])
    users = Counter(tail for tails in fits for tail in tails)
    return [tuple(row for tail in tails if users[tail] == 1 for row in rows[tail]) for tails in fits]


def _links_by_part(scans: pd.DataFrame, cells: pd.Series) -> Links:
    """A cell may be a folder of the path, or words of a name in it, if only one subject's scans have that."""
    rows = defaultdict(list)
    for row, cell in enumerate(cells):
        # A short number is in some path by chance.
        if len(cell) > 3 and re.search(r"\d", cell):
            rows[tuple(_WORD.findall(cell.casefold()))].append(row)
    lengths, fits, owners = {len(words) for words in rows} - {0}, [], defaultdict(set)
    for path, subject in zip(scans["path"], scans["subject"], strict=True):
        names = [tuple(_WORD.findall(part)) for part in stem(path).casefold().split("/")[-6:]] if rows else []
        fits.append({run for own in names for n in lengths for i in range(len(own)) if (run := own[i : i + n]) in rows})
        for run in fits[-1]:
            owners[run].add(subject)
    return [tuple(sorted(row for run in runs if len(owners[run]) == 1 for row in rows[run])) for runs in fits]


def _reach(links: Links) -> int:
    return sum(map(bool, links))


def _choose_id(
    scans: pd.DataFrame, table: pd.DataFrame, path: Path, chosen: str | None, scoped: bool
) -> tuple[str, Links]:
    def linked(column: str, loosely: bool = True) -> Links:
        by_subject = _links_by_subject(scans, table, column, loosely, scoped)
        if all(by_subject):
            return by_subject
        found = max(_links_by_file(scans, table[column]), by_subject, key=_reach)
        return found if all(found) or not loosely else max(found, _links_by_part(scans, table[column]), key=_reach)

    visit_or_site = {column_named(table, name) for name in (*SESSION_NAMES, "site", "site_id")}
    if chosen:
        names = [find_column(table, chosen, path)]
    else:
        names = [n for n in table if (_ID_NAME.fullmatch(n) or _FILE_NAME.fullmatch(n)) and n not in visit_or_site]
    found = {name: links for name in names if _reach(links := linked(name))}
    if not found and not chosen:
        if match_ids(scans["subject"], table.columns[:1], loosely=False):
            raise NeuroclError(f"{path} has no header row: it begins with {table.columns[0]}. Add one.")
        # Under any other name, a column of numbers could match by chance, unless it leads the table.
        leading = [] if names else list(table.columns[:1])
        others = [
            n for n in table.columns[:50] if n in leading or not all(map(NUMBER.fullmatch, filter(None, table[n])))
        ]
        found = {
            name: links
            for name in others
            if name not in visit_or_site and _reach(links := linked(name, name in leading))
        }
    if not found:
        shown = (names or list(table.columns))[0]
        ids = some(filter(None, table[shown]), 3) or "no values"
        works = [name for name in table.columns[:50] if _reach(linked(name)) > len(scans) / 2]
        remedy = (
            f"--id-column '{works[0]}' would match" if works else "Name the column with --id-column, or use --pattern"
        )
        raise NeuroclError(
            f"No ID in {path} matches a scan. Its column {shown} has {ids}; the "
            f"subjects are {some(scans['subject'].unique(), 3)}. {remedy}."
        )
    # A column of file names is the most exact, and the subject column beside it only repeats it.
    best = max(found, key=lambda name: (_reach(found[name]), -sum(map(len, found[name]))))
    for rival, links in found.items():
        disagree = any(a and b and not set(a) & set(b) for a, b in zip(links, found[best], strict=True))
        if disagree and _reach(links) > _reach(found[best]) / 2:
            raise NeuroclError(f"{path}: both {best} and {rival} could be the subject's ID. Choose with --id-column.")
    return best, found[best]


def _by_visit(scans: pd.DataFrame, links: Links, visits: pd.Series) -> tuple[Links, Links]:
    """Each scan's rows for its own visit, and its rows that name no visit."""
    names, cells = same_days(scans["session"], visits) | match_ids(scans["session"], visits), list(visits)
    own, general = [], []
    for session, rows in zip(scans["session"], links, strict=True):
        own.append(tuple(row for row in rows if session and session in (cells[row], names.get(cells[row]))))
        general.append(tuple(row for row in rows if not cells[row] or not session))
    return own, general


def _names_scans(scans: pd.DataFrame, links: Links) -> bool:
    """Whether the ID tells one subject's scans apart, so that no visit is needed."""
    pairs = {(subject, rows) for subject, rows in zip(scans["subject"], links, strict=True) if rows}
    return len(pairs) > len({subject for subject, _ in pairs})


def _agreed(cells: list[str], rows: tuple[int, ...]) -> list[str]:
    """The distinct values in the rows; `63` and `63.0` are one."""
    if len(rows) == 1:
        return [cells[rows[0]]] if cells[rows[0]] else []
    values = filter(None, (cells[row] for row in rows))
    return list({float(value) if NUMBER.fullmatch(value) else value: value for value in values}.values())


def join_labels(
    scans: pd.DataFrame,
    table: pd.DataFrame,
    path: Path,
    id_column: str | None = None,
    session_column: str | None = None,
    scoped: bool = False,
) -> pd.DataFrame:
    """The scans with the table's columns. A visit's value wins over its subject's; conflicting rows give none."""
    key, links = _choose_id(scans, table, path, id_column, scoped)
    visit = find_column(table, session_column, path) if session_column else column_named(table, *SESSION_NAMES)
    own, general = _by_visit(scans, links, table[visit]) if visit else (Links([()] * len(scans)), links)
    if visit and not session_column and _names_scans(scans, links):
        own, general = links, Links([()] * len(scans))
    if visit and not _reach(own) + _reach(general):
        works = [name for name in table.columns[:50] if _reach(_by_visit(scans, links, table[name])[0])]
        remedy = (
            f"--session-column '{works[0]}' would match"
            if works
            else "Spell them alike, or name the column with --session-column"
        )
        raise NeuroclError(
            f"No visit in {path} matches a scan. Its column {visit} has {some(table[visit].unique())}; the sessions "
            f"are {some(scans['session'].unique())}. {remedy}."
        )
    if (person := column_named(table, *SUBJECT_NAMES)) and person != key:
        people = list(table[person])
        pairs = {(people[rows[0]], subject) for rows, subject in zip(links, scans["subject"], strict=True) if rows}
        if len({pair for pair in pairs if pair[0]}) > len({name for name, _ in pairs if name}):
            message = "%s: the column %s joins scans that count as different subjects. Give the table as the SOURCE."
            log.warning(message, path, person)
    identity = {key, visit, *(column_named(table, name) for name in (*SUBJECT_NAMES[:3], "session"))}
    joined, conflicts, replaced = {}, dict[str, None](), Counter[str]()
    subjects = list(scans["subject"])
    for column in table.columns:
        if column in identity or is_file_column(column.lower()):
            continue
        name = "site" if column == column_named(table, "site", "site_id") else column_named(scans, column) or column
        cells, values = list(table[column]), list(scans[name]) if name in scans else [""] * len(scans)
        # Earlier values that differ between one subject's scans belong to visits.
        per_visit = len(set(zip(subjects, values, strict=True))) > len(set(subjects))
        for index, subject in enumerate(subjects):
            found = _agreed(cells, own[index])
            if not found and not (values[index] and per_visit):
                found = _agreed(cells, general[index])
            if len(found) > 1 and name == "split":
                raise NeuroclError(f"Leakage: {path} puts {subject} in {' and '.join(found)}. Give it one split.")
            if len(found) > 1:
                conflicts[f"{subject} has {column} {some(found, 3, ' and ')}"] = None
            elif found:
                replaced[name] += values[index] not in ("", found[0])
                values[index] = found[0]
        joined[name] = values

    used = {row for rows in (*own, *general) for row in rows}
    missing = [subject for subject, a, b in zip(subjects, own, general, strict=True) if not a and not b]
    log.info(
        "%s: labels for %d of %d scans, joined by %s; %d of %d rows match no scan.",
        *(path.name, len(scans) - len(missing), len(scans), f"{key} and {visit}" if visit else key),
        *(len(table) - len(used), len(table)),
    )
    if missing:
        log.info("  No row for %s", some(dict.fromkeys(missing)))
    if conflicts:
        hint = "" if visit else " If the rows are visits, name their column with --session-column."
        log.warning("%s has %d conflicts, left empty: %s.%s", path, len(conflicts), some(conflicts, 5, "; "), hint)
    if +replaced:
        log.info("  It replaces earlier values of %s", some(f"{name} ({count})" for name, count in (+replaced).items()))
    return pd.DataFrame({name: scans[name] for name in scans} | joined, dtype=object)

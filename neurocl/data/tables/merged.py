"""A sheet's merged cells, read as they look."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter

from neurocl.data.tables.cells import NUMBER

Row = tuple[int, list[str]]  # the line's number, and its cells

_RANGE = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]{1,3}\d{1,7}:[A-Z]{1,3}\d{1,7})"')


def _under_groups(upper: list[str], lower: list[str], spans: list[range]) -> list[str] | None:
    """The one header that two rows make, if the upper one only groups or titles the columns of the lower."""
    grouped = {column for span in spans for column in span}
    stands_alone = [
        name for column, name in enumerate(upper) if name and column not in grouped and lower[column] not in ("", name)
    ]
    if stands_alone or any(map(NUMBER.fullmatch, lower)):
        return None
    uses = Counter(name.lower() for name in lower)
    return [
        f"{group} {name}".strip() if name and uses[name.lower()] > 1 else name or group * (column not in grouped)
        for column, (group, name) in enumerate(zip(upper, lower, strict=True))
    ]


def fill_merged(rows: list[Row], xml: bytes) -> list[Row]:
    """A merged cell's value stands in all the cells that it covers. openpyxl's quick reader does not list them."""
    from openpyxl.utils import range_boundaries

    if not rows or not (ranges := [range_boundaries(found.decode()) for found in _RANGE.findall(xml)]):
        return rows
    lines, width = [line for line, _ in rows], max(len(cells) for _, cells in rows)
    table, spans = [cells + [""] * (width - len(cells)) for _, cells in rows], [list[range]() for _ in rows]
    is_title = [sum(map(bool, cells)) == 1 for cells in table]
    for left, top, right, bottom in ranges:
        covered, columns = (
            range(bisect_left(lines, top), bisect_right(lines, bottom)),
            range(left - 1, min(right, width)),
        )
        if covered and columns and lines[covered[0]] == top and (value := table[covered[0]][left - 1]):
            for index in covered:
                table[index][columns.start : columns.stop] = [value] * len(columns)
                spans[index] += [columns] * (len(columns) > 1)
    start = 0
    while start + 1 < len(table) and (is_title[start] or spans[start]):
        if header := _under_groups(table[start], table[start + 1], spans[start]):
            table[start + 1] = header
        elif not is_title[start]:
            break
        start += 1
    if start < len(table):
        # One name over two columns names the first.
        for span in spans[start]:
            table[start][span.start + 1 : span.stop] = [""] * (len(span) - 1)
    # A note across the sheet is no row of the table.
    return [(lines[i], table[i]) for i in range(start, len(table)) if not (is_title[i] and spans[i]) or i == start]

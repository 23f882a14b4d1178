"""Ids of records or people, from a list or a table. Ids stay text, so zeros are kept."""

import re
from pathlib import Path

from fedforget import altered_ids
from fedforget.errors import FedforgetError
from fedforget.id_limits import check_size
from fedforget.id_tables import Cell, Row, read_rows
from fedforget.protocol.spec import listed

PERSON = "(patient|(data)?subject|person|participant|user|customer)"
ID_HEADING = re.compile(
    rf"({PERSON}|record|sample|case|row)?(ids?|identifiers?)"
    rf"|({PERSON}|(medical)?record)(numbers?|no|nr)|mrns?"
)
# Alone, such a word may also be a title, or stand over people's names.
PERSON_HEADING = re.compile(rf"{PERSON}s?|people")
# These are never chosen unasked, but beside them another heading is in doubt.
OTHER_KEY = re.compile(
    r".*([\W_](?i:ids?)|[a-z]I[dD]s?)|(?i:(record|visit|encounter|sample|case)[\W_]*(number|no|nr)?)"
)
ROWS_SEARCHED = 20
LONGEST_QUOTATION = 60


def read_ids(path: Path, column: str | None = None) -> list[str]:
    """`column` is a heading, or a number from 1. It is needed only where the file is ambiguous."""
    check_size(path)
    rows = read_rows(path)
    heading_line, index = _find_column(path, rows, column)
    body = {line: row for line, row in rows.items() if line > heading_line}
    if not body:
        raise FedforgetError(f"{path} holds no ids: it is empty, or has only headings.")
    if heading_line:
        _check_above(path, rows, heading_line, index)
    _check_widths(path, body, rows.get(heading_line), index)
    cells = []
    for line, row in body.items():
        if index >= len(row) or not row[index].text:
            raise FedforgetError(f"{path}, line {line}: the id is empty. Fill it in or remove it.")
        is_repeat = heading_line and row[index].text == rows[heading_line][index].text
        if not row[index].is_guarded and (is_repeat or _matching([row[index]], ID_HEADING)):
            raise refusal(path, row[index], "is a second heading. Keep only one table.")
        cells.append(row[index])
    if faults := list(altered_ids.faults(cells)):
        (cell, fault), others = faults[0], [other.place for other, _ in faults[1:]]
        raise refusal(path, cell, f"{fault} Also check {listed(others)}." if others else fault)
    return list(dict.fromkeys(cell.text for cell in cells))


def refusal(path: Path, cell: Cell, fault: str) -> FedforgetError:
    quoted = f'"{shortened(cell.text)}"'
    fault = fault.replace(f'"{cell.text}"', quoted)
    return FedforgetError(f"{path}, {cell.place}: {quoted} {fault}")


def shortened(text: str) -> str:
    """A cell may be a whole line of a binary file, with codes that a terminal would obey."""
    start = "".join(c if c.isprintable() else repr(c)[1:-1] for c in text[: LONGEST_QUOTATION + 1])
    return start if len(start) <= LONGEST_QUOTATION else f"{start[:LONGEST_QUOTATION]}…"


def _check_above(path: Path, rows: dict[int, Row], heading_line: int, index: int) -> None:
    is_list = len(rows[heading_line]) == 1
    for cell in (row[index] for n, row in rows.items() if n < heading_line and index < len(row)):
        if re.fullmatch(r"[^\s:#=]+", cell.text) and (is_list or re.search(r"\d", cell.text)):
            raise refusal(
                path, cell, "stands above the heading. Is it an id? Move it below, or remove it."
            )


def _check_widths(path: Path, body: dict[int, Row], headings: Row | None, index: int) -> None:
    """A separator that is not in quotes cuts 12,348 down to 12, or moves the id's column."""
    narrowest = min(map(len, body.values()))
    width = len(headings) if headings else narrowest
    for line, row in body.items():
        may_be_shifted = index > 0 and len(row) > max(width, narrowest)
        if may_be_shifted or any(cell.text for cell in row[width:]):
            raise FedforgetError(
                f"{path}, line {line} has {len(row)} cells, not {width}, so its id may be cut or "
                "in another column. Put quotes around a value that holds a separator."
            )


def _find_column(path: Path, rows: dict[int, Row], column: str | None) -> tuple[int, int]:
    """The line of the headings (0 if there are none), and the index of the ids."""
    number = int(column) if column and column.isdecimal() else None
    top = dict(list(rows.items())[:ROWS_SEARCHED])
    if column and not number:
        given = re.compile(re.escape(simplified(column)))
        for line, row in top.items():
            if found := _matching(row, given):
                return line, _only(path, row, found)
        raise FedforgetError(f'{path} has no column headed "{column}".')
    if line := _heading_line(path, top):
        # None is preferred: "id" beside "patient" may number the rows, the visits or the people.
        keys = {*_matching(top[line], ID_HEADING), *_matching(top[line], PERSON_HEADING)}
        keys |= {i for i, cell in enumerate(top[line]) if OTHER_KEY.fullmatch(cell.text)}
        return line, number - 1 if number else _only(path, top[line], sorted(keys))
    used = {index for row in rows.values() for index, cell in enumerate(row) if cell.text}
    if number is None and len(used) > 1:
        raise FedforgetError(
            f'{path} has several columns, and none is headed "id". '
            "Choose one with --id-column, or put one id on each line."
        )
    return 0, number - 1 if number else min(used, default=0)


def _heading_line(path: Path, top: dict[int, Row]) -> int:
    # A row with a number in it is data, even if its state or country is "ID".
    worded = {n: row for n, row in top.items() if not any(cell.text.isdecimal() for cell in row)}
    for pattern in (ID_HEADING, PERSON_HEADING):
        if lines := [line for line, row in worded.items() if _matching(row, pattern)]:
            if pattern is ID_HEADING and len(lines) > 1:
                raise FedforgetError(
                    f"{path}: lines {lines[0]} and {lines[1]} both look like headings. "
                    "Keep only one table, or name its heading with --id-column."
                )
            return max(lines, key=lambda line: sum(bool(cell.text) for cell in top[line]))
    return 0


def _only(path: Path, headings: Row, found: list[int]) -> int:
    if len(found) > 1:
        names = listed([shortened(headings[i].text) for i in found])
        raise FedforgetError(f"{path}: the ids could be in {names}. Choose with --id-column.")
    return found[0]


def _matching(row: Row, heading: re.Pattern[str]) -> list[int]:
    return [i for i, cell in enumerate(row) if heading.fullmatch(simplified(cell.text))]


def simplified(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold() or heading

"""Record ids from a list or a table, as people save them. Ids stay text, so zeros are kept."""

import csv
import io
import re
import zipfile
from pathlib import Path
from typing import Any

import charset_normalizer

from fedforget.errors import FedforgetError
from fedforget.protocol.spec import listed

SEPARATORS = "\t;,|"
PLAIN_HEADING = re.compile(r"(record)?(ids?|identifier)")
LIKELY_HEADING = re.compile(
    r"(patient|subject|user|sample|case|customer|person|row)(ids?|identifier)"
)
ROWS_SEARCHED = 20

Row = list[str]


def read_ids(path: Path, column: str | None = None) -> list[str]:
    """`column` is a heading, or a number from 1. It is needed only where the file is ambiguous."""
    cells = _spreadsheet(path) if path.suffix.lower() == ".xlsx" else _text(path)
    rows = {line: row for line, row in enumerate(cells, 1) if any(row)}
    heading_line, index = _find_column(path, rows, column)
    ids = []
    for line, row in rows.items():
        value = row[index] if index < len(row) else ""
        if line < heading_line and _might_be_an_id(value, rows[heading_line]):
            raise FedforgetError(
                f'{path}, line {line}: "{value}" stands above the heading. Is it an id? '
                "Move it below, or remove it."
            )
        if line > heading_line:
            if not value:
                raise FedforgetError(
                    f"{path}, line {line}: the id is empty. Fill it in or remove it."
                )
            ids.append(value)
    if not ids:
        raise FedforgetError(f"{path} holds no ids.")
    return list(dict.fromkeys(ids))


def _might_be_an_id(value: str, headings: Row) -> bool:
    is_one_word = bool(re.fullmatch(r"[^\s:#=]+", value))
    return is_one_word and (len(headings) == 1 or any(map(str.isdigit, value)))


def _text(path: Path) -> list[Row]:
    text = str(charset_normalizer.from_path(path).best() or "").removeprefix("\ufeff")
    lines = text.splitlines()
    # The separator is the one on the most lines, so a comma in a title or a name does not count.
    counts = {
        mark: sum(mark in re.sub(r'"[^"]*"', "", line) for line in lines) for mark in SEPARATORS
    }
    separator = max(counts, key=counts.__getitem__)
    try:
        reader = csv.reader(
            io.StringIO(text, newline=None), delimiter=separator, skipinitialspace=True
        )
        return [list(map(_unguarded, row)) for row in reader]
    except csv.Error as error:
        raise FedforgetError(f"{path} is not text, CSV or .xlsx: {error}.") from error


def _unguarded(cell: str) -> str:
    """Spreadsheets are made to keep zeros with ="007" or '007."""
    cell = cell.strip()
    guarded = re.fullmatch(r'="(.*)"|\'(\d+)', cell)
    return guarded[1] or guarded[2] or "" if guarded else cell


def _spreadsheet(path: Path) -> list[Row]:
    import openpyxl

    try:
        book = openpyxl.load_workbook(path, data_only=True)
    except (zipfile.BadZipFile, KeyError) as error:
        raise FedforgetError(f"{path} is not an .xlsx workbook.") from error
    sheets = {
        sheet.title: [list(map(_as_shown, row)) for row in sheet.rows] for sheet in book.worksheets
    }
    filled = {title: rows for title, rows in sheets.items() if any(map(any, rows))}
    if len(filled) > 1:
        raise FedforgetError(f"{path} has data on sheets {listed(list(filled))}. Keep only one.")
    return next(iter(filled.values()), [])


def _as_shown(cell: Any) -> str:
    if isinstance(cell.value, int) and re.fullmatch("0+", cell.number_format):
        return str(cell.value).zfill(len(cell.number_format))
    return "" if cell.value is None else str(cell.value).strip()


def _find_column(path: Path, rows: dict[int, Row], column: str | None) -> tuple[int, int]:
    """The line of the headings (0 if there are none), and the index of the ids."""
    number = int(column) if column and column.isdecimal() else None
    given = [re.compile(re.escape(_simplified(column)))] if column and not number else None
    top = list(rows.items())[:ROWS_SEARCHED]
    for pattern in given or (PLAIN_HEADING, LIKELY_HEADING):
        for line, row in top:
            found = [i for i, cell in enumerate(row) if pattern.fullmatch(_simplified(cell))]
            if found and number:
                return line, number - 1
            if len(found) > 1:
                raise FedforgetError(
                    f"{path}: the ids could be in {listed([row[i] for i in found])}. "
                    "Choose with --id-column."
                )
            if found:
                return line, found[0]
    if given:
        raise FedforgetError(f'{path} has no column headed "{column}".')
    used = {index for row in rows.values() for index, cell in enumerate(row) if cell}
    if number is None and len(used) > 1:
        raise FedforgetError(
            f'{path} has several columns, and none is headed "id". '
            "Choose one with --id-column, or put one id on each line."
        )
    return 0, number - 1 if number else min(used, default=0)


def _simplified(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading).casefold()

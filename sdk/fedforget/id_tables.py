"""The cells of a text file or a workbook, each with its place and what is known against it."""

import csv
import re
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

lazy import openpyxl

from fedforget.errors import FedforgetError
from fedforget.protocol.spec import listed
from fedforget.text_files import read_text

SEPARATORS = "\t;,|"
WORKBOOKS = (".xlsx", ".xlsm")
OTHER_WORKBOOKS = (".xls", ".xlsb", ".ods", ".numbers")
DIGITS_KEPT = 15  # by a spreadsheet's numbers
PADDING = re.compile(r"\A[\s\ufeff\u200b-\u200f\u202a-\u202e]+|[\s\u200b-\u200f\u202a-\u202e]+\Z")
# Formats that show a whole number's digits, and no others.
PLAIN_FORMAT = re.compile(r"general|@|#|[#,]*0(\.0+)?(_.)?", re.IGNORECASE)
DATE = re.compile(r"\b(\d{4}-\d\d-\d\d|\d\d?[./]\d\d?[./]\d{4})\b")
RETYPE = "Format the column as Text, and enter the ids again from their source."


@dataclass(frozen=True)
class Cell:
    text: str
    place: str
    fault: str | None = None  # why it cannot serve as an id
    is_guarded: bool = False  # written ="007" or '007, which says that it is meant exactly so
    keeps_digits: bool = False  # a workbook holds it as text


Row = list[Cell]


def read_rows(path: Path) -> dict[int, Row]:
    """The rows that are not empty, by their line."""
    if path.suffix.lower() in OTHER_WORKBOOKS:
        raise FedforgetError(f"{path} is a kind of workbook that is not read. Save it as .xlsx.")
    return _workbook(path) if path.suffix.lower() in WORKBOOKS else _text(path)


def _filled(rows: dict[int, Row]) -> dict[int, Row]:
    return {line: row for line, row in rows.items() if any(cell.text for cell in row)}


def _text(path: Path) -> dict[int, Row]:
    lines = [line.rstrip(" ") for line in re.split(r"\r\n?|\n", read_text(path))]
    # Neither Excel's hint nor the fence around text that was copied from a chat is a row.
    lines = ["" if re.fullmatch(r"sep=.|```\w*", line) else line for line in lines]
    # The separator is the one on the most lines, so a comma in a title or a name does not count.
    counts = {
        mark: sum(mark in re.sub(r'"[^"]*"', "", line) for line in lines) for mark in SEPARATORS
    }
    reader = csv.reader(
        (f"{line}\n" for line in lines),
        delimiter=max(counts, key=counts.__getitem__),
        skipinitialspace=True,
        strict=True,  # or a quote that is never closed would swallow the rows after it
    )
    rows, line = {}, 1
    try:
        for row in reader:
            rows[line] = [
                _text_cell(text, f"line {line}" + (f", column {n}" if len(row) > 1 else ""))
                for n, text in enumerate(row, 1)
            ]
            line = reader.line_num + 1
    except csv.Error as error:
        raise FedforgetError(
            f"{path}, line {line}: this is not CSV ({error}). Check its quotation marks."
        ) from error
    return _filled(rows)


def _text_cell(text: str, place: str, *, keeps_digits: bool = False) -> Cell:
    text = PADDING.sub("", text)
    if guarded := re.fullmatch(r'="(.*)"|\'(\d[^\']*)', text):
        return Cell(guarded[1] or guarded[2] or "", place, is_guarded=True)
    return Cell(text, place, keeps_digits=keeps_digits)


def _workbook(path: Path) -> dict[int, Row]:

    try:
        values, formulas = (openpyxl.load_workbook(path, data_only=only) for only in (True, False))
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError) as error:
        raise FedforgetError(
            f"{path} is not an .xlsx workbook: it is empty, damaged or locked with a password."
        ) from error
    sheets = {}
    for sheet in values.worksheets:
        rows = {
            line: [_sheet_cell(cell, formulas[sheet.title][cell.coordinate].value) for cell in row]
            for line, row in enumerate(sheet.rows, 1)
        }
        if rows := _filled(rows):
            sheets[sheet.title] = rows
    tables = [title for title, rows in sheets.items() if not _is_prose(rows)] or list(sheets)
    if len(tables) > 1:
        raise FedforgetError(f"{path} has data on sheets {listed(tables)}. Keep only one.")
    if tables and values[tables[0]].sheet_state != "visible":
        raise FedforgetError(f'{path} has its data on "{tables[0]}", a hidden sheet. Show it.')
    return sheets[tables[0]] if tables else {}


def _is_prose(rows: dict[int, Row]) -> bool:
    """A sheet of notes: sentences, perhaps under a title, with no number other than a date."""
    texts = [cell.text for row in rows.values() for cell in row if cell.text]
    return (
        len(texts) == len(rows)
        and all(len(text.split()) >= 3 for text in texts[1:] or texts)
        and not any(re.search(r"\d", DATE.sub("", text)) for text in texts)
    )


def _sheet_cell(cell: Any, formula: object) -> Cell:
    value, place = cell.value, f"cell {cell.coordinate}"
    if value is None:
        if formula is not None and cell.data_type == "n":
            fault = "is a formula with no saved result. Open the workbook, and save it again."
            return Cell(str(formula), place, fault)
        return Cell("", place)
    if cell.parent.row_dimensions[cell.row].hidden or (cell.font and cell.font.strike):
        fault = "is hidden, filtered out or struck through. Delete its row, or show it plainly."
        return Cell(str(value), place, fault)
    if isinstance(value, str):
        return _text_cell(value, place, keeps_digits=True)
    if isinstance(value, int | float) and not isinstance(value, bool):
        return _number_cell(value, cell.number_format, place)
    return Cell(str(value), place, f"is stored as a date, a time or a truth value. {RETYPE}")


def _number_cell(value: float, number_format: str, place: str) -> Cell:
    if abs(value) >= 10**DIGITS_KEPT:
        fault = f"is stored as a number, of which a spreadsheet keeps only {DIGITS_KEPT} digits."
    elif value < 0 or value % 1:
        fault = "is stored as a fraction or a negative number."
    elif re.fullmatch("0+", number_format):
        return Cell(str(int(value)).zfill(len(number_format)), place)
    elif PLAIN_FORMAT.fullmatch(number_format):
        return Cell(str(int(value)), place)
    else:
        fault = f"is stored, but the format {number_format} shows it as something else."
    return Cell(str(value), place, f"{fault} {RETYPE}")

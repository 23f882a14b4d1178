"""Refusing a file of ids that is too large, before the minutes that reading it would take."""

import re
import zipfile
import zlib
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path
from xml.parsers import expat

from fedforget.errors import FedforgetError
from fedforget.id_tables import OTHER_WORKBOOKS, SEPARATORS, WORKBOOKS
from fedforget.protocol.api.requests import MOST_IDS

MOST_ROWS = MOST_IDS + 50_000  # with room for headings, empty rows and repeats
MOST_CELLS = 20 * MOST_IDS
MOST_BYTES = 256 * 2**20  # of a workbook, once it is unpacked


def check_size(path: Path) -> None:
    _check(path, path.stat().st_size, MOST_BYTES, "bytes")
    if path.suffix.lower() in WORKBOOKS:
        # The reader says what is wrong with a damaged one.
        with suppress(zipfile.BadZipFile, zlib.error, expat.ExpatError, ValueError):
            _check_workbook(path)
    elif path.suffix.lower() not in OTHER_WORKBOOKS and path.is_file():  # a pipe is read only once
        _check_text(path)


def _check(path: Path, count: int, most: int, unit: str) -> None:
    if count > most:
        raise FedforgetError(
            f"{path} has more than {most:,} {unit}, the most that is read. A request takes "
            f"{MOST_IDS:,} ids at most. Copy only the ids into a new file, or split them."
        )


def _check_text(path: Path) -> None:
    counts = Counter[str]()
    with path.open("rb") as file:
        for chunk in iter(partial(file.read, 2**20), b""):
            counts.update({mark: chunk.count(mark.encode()) for mark in f"\r\n{SEPARATORS}"})
            lines = max(counts["\r"], counts["\n"])
            _check(path, lines, MOST_ROWS, "lines")
            _check(path, lines + max(counts[mark] for mark in SEPARATORS), MOST_CELLS, "cells")


def _check_workbook(path: Path) -> None:
    with zipfile.ZipFile(path) as workbook:
        unpacked = sum(part.file_size for part in workbook.infolist())
        _check(path, unpacked, MOST_BYTES, "bytes when unpacked")
        for name in workbook.namelist():
            if re.search(r"worksheets/[^/]+\.xml$", name):
                parser = expat.ParserCreate()
                parser.StartElementHandler = _Extent(path).note
                with workbook.open(name) as sheet:
                    parser.ParseFile(sheet)


class _Extent:
    """The reader visits every cell up to a sheet's last row and column, the empty ones too."""

    def __init__(self, path: Path) -> None:
        self.path, self.row, self.column, self.width = path, 0, 0, 0

    def note(self, element: str, attributes: dict[str, str]) -> None:
        match element.rpartition(":")[2]:
            case "row":
                self.row, self.column = int(attributes.get("r", self.row + 1)), 0
            case "c":
                letters = attributes.get("r", "").rstrip("0123456789")
                self.column = _column_number(letters) or self.column + 1
                self.width = max(self.width, self.column)
                _check(self.path, self.row, MOST_ROWS, "rows, counting empty ones")
                _check(self.path, self.row * self.width, MOST_CELLS, "cells, counting empty ones")


def _column_number(letters: str) -> int:
    number = 0
    for letter in letters:
        number = 26 * number + ord(letter) - ord("A") + 1
    return number

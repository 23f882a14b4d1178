"""A column of dates. A deadline follows from each, so none is guessed."""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from pathlib import Path

from fedforget.id_files import refusal
from fedforget.id_tables import Cell

FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y"),
    *("%b %d, %Y", "%B %d, %Y"),
)
DAY_FIRST, MONTH_FIRST = ("%d/%m/%Y", "%d-%m-%Y"), ("%m/%d/%Y", "%m-%d-%Y")
TIME = re.compile(r"[ T]\d\d?:\d\d(:\d\d(\.\d+)?)?( ?[AP]M|Z|[+-]\d\d:?\d\d)?\Z")
EARLIEST = date(2000, 1, 1)


def _parsed(text: str, formats: Sequence[str]) -> date | None:
    for form in formats:
        with suppress(ValueError):
            return datetime.strptime(TIME.sub("", text), form).replace(tzinfo=UTC).date()
    return None


def read(path: Path, cells: Sequence[Cell]) -> dict[str, date]:
    """By their text. 01/02/2027 is read only if another date shows which of the two is the day."""
    by_text = {cell.text: cell for cell in cells}
    day_first, month_first = (
        {text: _parsed(text, (*FORMATS, *order)) for text in by_text}
        for order in (DAY_FIRST, MONTH_FIRST)
    )
    fitting = [days for days in (day_first, month_first) if all(days.values())]
    for text, cell in by_text.items():
        if not (day := day_first[text] or month_first[text]) or day < EARLIEST:
            raise refusal(path, cell, "is not a date since 2000. Write it as 2027-01-31.")
    for text, cell in by_text.items():
        if len(fitting) != 1 and day_first[text] != month_first[text]:
            raise refusal(
                path,
                cell,
                "leaves it open whether days or months come first. Write it as 2027-01-31.",
            )
    return {text: day for text, day in fitting[0].items() if day}

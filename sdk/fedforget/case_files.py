"""Many cases from one table: a row for each, under headings that say what each column holds."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from fedforget import altered_ids, case_dates
from fedforget.errors import FedforgetError
from fedforget.id_files import PERSON, ROWS_SEARCHED, refusal, shortened, simplified
from fedforget.id_limits import check_size
from fedforget.id_tables import Cell, Row, read_rows
from fedforget.protocol.api.requests import Ground
from fedforget.protocol.spec import listed

NUMBER = "(ids?|identifiers?|numbers?|no|nr)"
HEADINGS = {
    "reference": rf"((our|your|case|request)?ref(erence)?|case|request|ticket|dsa?r){NUMBER}?",
    "received_on": r"(date)?received(on|at|date)?|(request)?date",
    "subject": rf"{PERSON}{NUMBER}?|mrn|medicalrecord{NUMBER}",
    "record": r"(record|sample)(ids?)?",
    "client": r"(client|site|hospital)(name|id)?",
    "class": r"class",
    "ground": r"(legal)?ground",
    "reason": r"reason",
    "urgent": r"urgent",
}
# Any other column is refused: unread, it might have narrowed a case to one site, or dated it.
NOT_READ = (
    rf"({PERSON}|first|last|full|sur)?name|email|phone|(note|comment|remark)s?|status|due(on|date)?"
)
YES, NO = {"yes", "y", "true", "1", "x", "urgent"}, {"", "no", "n", "false", "0"}
LONGEST = {
    "reference": 128,
    "client": 128,
    "class": 128,
    "subject": 256,
    "record": 256,
    "reason": 4000,
}

Fields = dict[str, Cell]  # a row's cells that are not empty, by their column's name


@dataclass(frozen=True)
class Case:
    line: int  # its first
    request: dict[str, Any]  # keywords for `Model.forget`


def read_cases(path: Path) -> list[Case]:
    """Rows of records or people that share a reference, and agree in all else, are one case."""
    check_size(path)
    rows = read_rows(path)
    heading_line, columns = _headings(path, rows)
    body = {
        line: _fields(path, line, row, rows[heading_line], columns)
        for line, row in rows.items()
        if line > heading_line
    }
    if not body:
        raise FedforgetError(f"{path} holds no cases: it has only headings.")
    _check_cells(path, list(body.values()))
    dates = [fields["received_on"] for fields in body.values() if "received_on" in fields]
    days = case_dates.read(path, dates)
    cases: dict[object, Case] = {}
    for line, fields in body.items():
        if "received_on" in columns and "received_on" not in fields:
            raise FedforgetError(f"{path}, line {line}: the date is empty. Fill it in.")
        request = _scope(path, line, fields, columns) | _about(path, fields)
        if "received_on" in fields:
            request["received_on"] = days[fields["received_on"].text]
        listing = next((name for name in ("ids", "subjects") if name in request), None)
        same = str(request | {listing: None}) if listing and "reference" in request else line
        if (first := cases.setdefault(same, Case(line, request))).line != line and listing:
            first.request[listing] += request[listing]
    return list(cases.values())


def _name_of(cell: Cell) -> str | None:
    return next(
        (n for n, words in HEADINGS.items() if re.fullmatch(words, simplified(cell.text))), None
    )


def _headings(path: Path, rows: dict[int, Row]) -> tuple[int, dict[str, int]]:
    """Their line, and the index of each column that is read."""
    known = {
        n: sum(bool(_name_of(c)) for c in row) for n, row in list(rows.items())[:ROWS_SEARCHED]
    }
    line, columns = max(known, key=known.__getitem__, default=0), dict[str, int]()
    if not known.get(line):
        raise FedforgetError(
            f'{path} has no headings. Begin it with, say, "reference, received on, subject".'
        )
    for above in (n for n in rows if n < line):
        if (
            sum(bool(cell.text) for cell in rows[above])
            == sum(bool(c.text) for c in rows[line])
            > 2
        ):
            raise FedforgetError(
                f"{path}, line {above} stands above the headings. Move or remove it."
            )
    for index, cell in enumerate(rows[line]):
        if name := _name_of(cell):
            if columns.setdefault(name, index) != index:
                other = shortened(rows[line][columns[name]].text)
                raise refusal(path, cell, f'means the same as "{other}". Keep only one.')
        elif cell.text and not re.fullmatch(NOT_READ, simplified(cell.text)):
            names = listed([name.replace("_", " ") for name in HEADINGS], len(HEADINGS))
            raise refusal(
                path,
                cell,
                f'is no known heading. Use one of {names}; or "notes", which is not read.',
            )
    if columns.keys().isdisjoint({"subject", "record", "client", "class"}):
        raise FedforgetError(
            f'{path} needs a column headed "subject", "record", "client" or "class".'
        )
    return line, columns


def _fields(path: Path, line: int, row: Row, headings: Row, columns: dict[str, int]) -> Fields:
    for index, cell in enumerate(row):
        if cell.text and not (index < len(headings) and headings[index].text):
            raise refusal(
                path,
                cell,
                "is under no heading. Add one; or, if a value holds a separator, put it in quotes.",
            )
    if sum(
        cell.text == above.text != "" for cell, above in zip(row, headings, strict=False)
    ) >= len(columns):
        raise FedforgetError(f"{path}, line {line} repeats the headings. Keep only one table.")
    return {name: row[n] for name, n in columns.items() if n < len(row) and row[n].text}


def _check_cells(path: Path, body: list[Fields]) -> None:
    for name, longest in LONGEST.items():
        cells = [fields[name] for fields in body if name in fields]
        for cell, fault in altered_ids.faults(cells) if name in {"subject", "record"} else ():
            raise refusal(path, cell, fault)
        for cell in cells:
            if cell.fault:
                raise refusal(path, cell, cell.fault)
            if len(cell.text) > longest:
                raise refusal(path, cell, f"has more than {longest:,} characters.")
            if "\ufffd" in cell.text:
                raise refusal(path, cell, 'is not UTF-8. Save the file as "CSV UTF-8" or .xlsx.')
            if name != "reason" and not cell.text.isprintable():
                raise refusal(path, cell, "holds a line break or an invisible character.")


def _scope(path: Path, line: int, fields: Fields, columns: dict[str, int]) -> dict[str, Any]:
    given = {n: fields[n].text for n in ("subject", "record", "client", "class") if n in fields}
    match sorted(given):
        case ["subject"] | ["client", "subject"]:
            return {"client": given.get("client"), "subjects": [given["subject"]]}
        case ["client", "record"]:
            return {"client": given["client"], "ids": [given["record"]]}
        case ["class"]:
            return {"classes": [given["class"]]}
        # In a table of people, one empty cell must not erase a whole hospital.
        case ["client"] if columns.keys().isdisjoint({"subject", "record", "class"}):
            return {"clients": [given["client"]]}
    raise FedforgetError(
        f"{path}, line {line} gives {' and '.join(given) or 'nothing to forget'}. Give a subject, "
        "a client and a record, or a class. Whole clients need a file with no subject, record or "
        "class column."
    )


def _about(path: Path, fields: Fields) -> dict[str, Any]:
    about: dict[str, Any] = {n: fields[n].text for n in ("reference", "reason") if n in fields}
    if cell := fields.get("ground"):
        grounds = {simplified(ground): ground for ground in get_args(Ground)}
        if simplified(cell.text) not in grounds:
            raise refusal(path, cell, f"is no ground. Use one of {listed(get_args(Ground), 10)}.")
        about["ground"] = grounds[simplified(cell.text)]
    if cell := fields.get("urgent"):
        if cell.text.lower() not in YES | NO:
            raise refusal(path, cell, 'is neither "yes" nor "no".')
        about |= {"urgent": True} if cell.text.lower() in YES else {}
    return about

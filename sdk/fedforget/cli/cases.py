"""`fedforget forget --cases`."""

from contextlib import suppress
from pathlib import Path
from typing import Any

lazy from pydantic_core import to_jsonable_python

from fedforget import connect
from fedforget.cli.output import show_all
from fedforget.errors import FedforgetError, JobError
lazy from fedforget.case_files import read_cases

NAMES = ("reference", "received_on", "client", "subjects", "ids", "clients", "classes")


def file_cases(
    model: str, path: Path, shared: dict[str, Any], *, dry_run: bool, wait: bool, as_json: bool
) -> None:

    cases = read_cases(path)
    if dry_run:
        given = [to_jsonable_python(shared | case.request) for case in cases]
        names = [
            name
            for name in (*NAMES, "ground", "reason", "urgent")
            if any(g.get(name) for g in given)
        ]
        read = [
            {"line": case.line} | {name: each.get(name) for name in names}
            for case, each in zip(cases, given, strict=True)
        ]
        show_all(read, as_json, " ".join(["line", *names]))
        return
    filings = connect().model(model).forget_all((case.request for case in cases), **shared)
    rows = []
    for case, filing in zip(cases, filings, strict=True):
        if wait and filing.request:
            with suppress(JobError):  # its row says so
                filing.request.wait()
        info = filing.request.info.model_dump(mode="json") if filing.request else {}
        rows.append(
            {"line": case.line, "reference": case.request.get("reference", shared["reference"])}
            | {"filed": "now" if filing.is_new else "before" if info else "no"}
            | {name: info.get(name) for name in ("id", "due_on", "state", "verdict")}
            | {"error": filing.error or info.get("error")}
        )
    show_all(rows, as_json, "line reference filed id due_on state verdict error")
    if faulty := sum(bool(row["error"]) for row in rows):
        raise FedforgetError(
            f"{faulty} of the {len(rows)} cases have an error. Mend their rows and give the file "
            "again: a case with a reference is not filed twice."
        )

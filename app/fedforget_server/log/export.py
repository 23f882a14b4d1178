"""The whole log as a stream, in flat memory."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import select

from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.log import keys
from fedforget_server.log.tables import Event

BATCH = 2000


def _batches(backend: Backend, last_seq: int) -> Iterator[list[dict[str, Any]]]:
    for after in range(0, last_seq, BATCH):
        span = Event.seq.between(after + 1, min(after + BATCH, last_seq))
        with backend.read() as db:
            rows = db.execute(select(Event.__table__).where(span).order_by(Event.seq)).all()
        yield [row._asdict() for row in rows]


def json_lines(backend: Backend) -> Iterator[str]:
    """One event a line, then the signed head."""
    with backend.read() as db:
        last_seq, signed_head = log.head(db)[0], keys.signed_head(db, backend.settings)
    for events in _batches(backend, last_seq):
        yield "".join(f"{json.dumps(event)}\n" for event in events)
    yield f"{json.dumps(signed_head)}\n"


def csv_rows(backend: Backend) -> Iterator[str]:
    """No cell can be taken for a formula: events hold no free text."""
    with backend.read() as db:
        last_seq = log.head(db)[0]
    yield _as_csv([Event.__table__.columns.keys()])
    for events in _batches(backend, last_seq):
        for event in events:
            event.update(clients=" ".join(event["clients"]), details=json.dumps(event["details"]))
        yield _as_csv([list(event.values()) for event in events])


def _as_csv(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()

"""The log as a stream, in flat memory."""

import csv
import io
import json
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Select, select
from sqlalchemy.orm import InstrumentedAttribute

from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.log import keys
from fedforget_server.log.tables import Event

BATCH = 2000


def _batches(
    backend: Backend, query: Select[Any], seq: InstrumentedAttribute[int], last_seq: int
) -> Iterator[list[dict[str, Any]]]:
    columns, after = query.with_only_columns(*Event.__table__.columns), 0
    while True:
        with backend.read() as db:
            rows = db.execute(
                columns.where(seq > after, seq <= last_seq).order_by(seq).limit(BATCH)
            ).all()
        if not rows:
            return
        yield [row._asdict() for row in rows]
        after = rows[-1].seq


def json_lines(backend: Backend) -> Iterator[str]:
    """One event a line, then the signed head."""
    with backend.read() as db:
        last_seq, signed_head = log.head(db)[0], keys.signed_head(db, backend.settings)
    for events in _batches(backend, select(Event), Event.seq, last_seq):
        yield "".join(f"{json.dumps(event)}\n" for event in events)
    yield f"{json.dumps(signed_head)}\n"


def csv_rows(
    backend: Backend, query: Select[Any], seq: InstrumentedAttribute[int]
) -> Iterator[str]:
    """The events of `query`, in the order of `seq`.

    No cell can be taken for a formula: events hold no free text.
    """
    with backend.read() as db:
        last_seq = log.head(db)[0]
    yield _as_csv([Event.__table__.columns.keys()])
    for events in _batches(backend, query, seq, last_seq):
        for event in events:
            event.update(clients=" ".join(event["clients"]), details=json.dumps(event["details"]))
        yield _as_csv([list(event.values()) for event in events])


def _as_csv(rows: Sequence[Sequence[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(rows)
    return text.getvalue()

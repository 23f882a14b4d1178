"""Wakes whoever waits on a topic, in any process, when a transaction that names it commits.

A signal only says "look now". The database stays the truth, so a lost one costs a second at most.
"""

import contextlib
import errno
import logging
import os
import secrets
import threading
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from sqlalchemy import Engine
from sqlalchemy.orm import Session

logger = logging.getLogger(__name__)

CHANNEL = "fedforget"
LOOK_ANYWAY_AFTER = 1.0


def _code(topic: str) -> str:
    """Short, and free of clients' names. Two topics that share one only wake each other."""
    return f"{zlib.crc32(topic.encode()):x}"


def announce(db: Session, topic: str) -> None:
    db.info.setdefault(CHANNEL, set()).add(_code(topic))


class Signals:
    """Postgres carries them itself. With SQLite, each listening process has a named pipe."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._lock = engine, threading.Lock()
        self._waiting: dict[Callable[[], object], str] = {}
        self._listener: threading.Thread | None = None
        is_sqlite = engine.dialect.name == "sqlite"
        self._pipes = Path(f"{engine.url.database}-signals") if is_sqlite else None

    def before_commit(self, db: Session) -> None:
        if not self._pipes and (codes := db.info.get(CHANNEL)):
            db.connection().exec_driver_sql(
                f"SELECT pg_notify('{CHANNEL}', code) FROM unnest(%s::text[]) code", (list(codes),)
            )

    def after_commit(self, db: Session) -> None:
        if self._pipes and (codes := db.info.get(CHANNEL)):
            for pipe in self._pipes.glob("*.pipe"):
                _write_to(pipe, codes)

    @contextlib.contextmanager
    def listening(self, topic: str, wake: Callable[[], object]) -> Iterator[None]:
        with self._lock:
            self._waiting[wake] = _code(topic)
            if self._listener is None:
                self._listener = threading.Thread(target=self._listen, name="signals", daemon=True)
                self._listener.start()
        try:
            yield
        finally:
            with self._lock:
                del self._waiting[wake]

    def _listen(self) -> None:
        while True:
            try:
                for heard in _from_pipe(self._pipes) if self._pipes else self._from_postgres():
                    with self._lock:
                        for wake, code in self._waiting.items():
                            if heard in {code, None}:
                                wake()
            except Exception as error:
                logger.warning("Signals are not arriving (%s)", type(error).__name__)
            time.sleep(LOOK_ANYWAY_AFTER)

    def _from_postgres(self) -> Iterator[str | None]:
        """None comes first: anything may have happened before this began to listen."""
        pooled = self._engine.raw_connection()
        connection: Any = pooled.driver_connection
        pooled.detach()
        with contextlib.closing(connection):
            connection.autocommit = True
            connection.execute(f"LISTEN {CHANNEL}")
            yield None
            yield from (notice.payload for notice in connection.notifies())


def _from_pipe(folder: Path) -> Iterator[str | None]:
    folder.mkdir(exist_ok=True)
    path = folder / secrets.token_hex(8)
    os.mkfifo(path)
    # Open for writing too, so that it never ends; and named only once it has its reader.
    with os.fdopen(os.open(path, os.O_RDWR)) as lines:
        path.rename(path.with_suffix(".pipe"))
        yield None
        yield from map(str.strip, lines)


def _write_to(pipe: Path, codes: Collection[str]) -> None:
    try:
        with os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as file:
            file.write("".join(f"{code}\n" for code in codes).encode())
    except OSError as error:  # the commit stands, and a waiter looks again within a second
        if error.errno == errno.ENXIO:  # nobody reads it any more
            pipe.unlink(missing_ok=True)

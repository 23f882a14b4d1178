"""Record ids and free text, which a purge has to be able to destroy.

They are kept in the object store, and never in the database. A deleted row lives on in Postgres's
dead tuples, statistics, dumps and write-ahead log, and no statement reliably removes it.
"""

import contextlib
import json
import secrets
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from fedforget.evidence.digests import commitment
from fedforget_server.core.backend import Backend
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.core.storage.hashed import write_hashed

READ_AT_ONCE = 8  # within the ten connections that the store's client keeps


@dataclass(frozen=True)
class Note:
    """A staged object that holds a salt and a value. The transaction that uses it keeps it."""

    blob: Blob
    commitment: str


def stage(space: Workspace, value: Any) -> Note:
    salt = secrets.token_hex(16)
    content = json.dumps({"salt": salt, "value": value}).encode()
    return Note(space.stage(write_hashed(space.new_file(), [content])), commitment(value, salt))


@contextlib.contextmanager
def staged(backend: Backend, model_name: str, text: str) -> Iterator[Note]:
    with backend.blobs.workspace(model_name) as space:
        yield stage(space, text)


def opening(backend: Backend, blob: Blob) -> dict[str, Any]:
    """The salt and the value."""
    return dict(json.loads(b"".join(backend.store.read(blob.key, 0, blob.size))))


def read(backend: Backend, blob: Blob | None) -> Any:
    return blob and opening(backend, blob)["value"]


def read_all(backend: Backend, blobs: Iterable[Blob | None]) -> dict[str | None, Any]:
    """By key. A page of a list would otherwise wait for the store once a row."""
    distinct = {blob.key: blob for blob in blobs if blob}
    if len(distinct) <= 2:  # a poll of one request, which is not worth a thread
        return {key: read(backend, blob) for key, blob in distinct.items()}
    with ThreadPoolExecutor(READ_AT_ONCE) as pool:
        return dict(zip(distinct, pool.map(partial(read, backend), distinct.values()), strict=True))

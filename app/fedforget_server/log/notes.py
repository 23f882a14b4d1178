"""Record ids and free text, which a purge has to be able to destroy.

They are kept in the object store, and never in the database. A deleted row lives on in Postgres's
dead tuples, statistics, dumps and write-ahead log, and no statement reliably removes it.
"""

import contextlib
import json
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedforget.evidence.digests import commitment
from fedforget_server.core.backend import Backend
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.core.storage.hashed import write_hashed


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

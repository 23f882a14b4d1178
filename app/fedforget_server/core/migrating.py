"""Bringing the store and the database up to date."""

from functools import partial

from fedforget_server.core.backend import Backend


def put_object(backend: Backend, key: str, content: bytes) -> None:
    """For a migration, which writes the object's row itself."""
    with backend.blobs.workspace("") as space:
        path = space.new_file()
        path.write_bytes(content)
        backend.store.put(key, path)


def migrate(backend: Backend) -> None:
    backend.store.prepare()
    backend.database.migrate(partial(put_object, backend))

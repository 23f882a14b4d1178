"""Runs migrations on the server's own connection, or on the one that the settings name."""

from functools import partial

from alembic import context
from sqlalchemy import Connection

import fedforget_server.app  # noqa: F401 - defines every table
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import Table, UtcDateTime
from fedforget_server.core.migrating import put_object
from fedforget_server.core.settings import Settings


def render_item(kind: str, item: object, _: object) -> str | bool:
    """Migrations must not import the application, which changes."""
    return "sa.DateTime()" if kind == "type" and isinstance(item, UtcDateTime) else False


def run(connection: Connection) -> None:
    context.configure(connection, target_metadata=Table.metadata, render_item=render_item)
    context.run_migrations()


if given := context.config.attributes.get("connection"):
    run(given)
else:
    backend = Backend(Settings())
    backend.store.prepare()
    context.config.attributes["put_object"] = partial(put_object, backend)
    with backend.write() as db:
        run(db.connection())

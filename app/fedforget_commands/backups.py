"""Backup and restore. A backup is a home folder: `fedforget serve --home` can serve a copy."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

from minio.error import S3Error
from pydantic import SecretStr
from sqlalchemy import Connection, func, insert, select

from fedforget.errors import FedforgetError
from fedforget.evidence.digests import file_sha256
from fedforget_server.core.backend import DATABASE_FILE, Backend
from fedforget_server.core.database import Table
from fedforget_server.core.migrating import migrate
from fedforget_server.core.settings import Settings
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.log.tables import Event

PASSES = 10
ROWS_AT_ONCE = 1000


def _home(folder: Path, database: Path) -> Backend:
    url = SecretStr(f"sqlite:///{database}")
    return Backend(Settings(home=folder, database_url=url, broker_url=None, store_url=None))


def back_up(source: Backend, folder: Path) -> None:
    """Safe while the service runs."""
    if folder.exists() and any(folder.iterdir()):
        raise FedforgetError(f"{folder} is not empty. Back up into a new folder.")
    partial = folder.resolve() / "partial.db"  # it gets its real name only when all is there
    backup = _home(folder, partial)
    _copy(source, backup)
    backup.database.engine.dispose()
    partial.rename(folder / DATABASE_FILE)


def restore(folder: Path, target: Backend) -> None:
    if not (folder / DATABASE_FILE).exists():
        raise FedforgetError(f"{folder} is not a finished backup.")
    with tempfile.TemporaryDirectory(dir=target.settings.folder) as scratch:
        # An older backup is migrated as a copy, which links to its objects and may add some.
        backup = _home(Path(scratch), Path(shutil.copy(folder / DATABASE_FILE, scratch)))
        shutil.copytree(
            folder.resolve() / "objects", Path(scratch, "objects"), copy_function=os.symlink
        )
        Path(scratch, "objects").chmod(0o700)
        migrate(backup)
        _copy(backup, target)
        backup.database.engine.dispose()


def _copy(source: Backend, target: Backend) -> None:
    migrate(target)
    with target.read() as db:
        if db.scalar(select(Event.seq).limit(1)):
            raise FedforgetError("Restore into a new database, before any server has used it.")
    copied: set[str] = set()
    for _ in range(PASSES):  # a round that is committed meanwhile replaces some objects
        with source.read() as snapshot:
            in_use = {b.key: b for b in snapshot.scalars(select(Blob).filter_by(expires_at=None))}
            copied |= {
                key for key in in_use.keys() - copied if _copy_object(source, target, in_use[key])
            }
            if lacking := sorted(in_use.keys() - copied):
                continue
            for key in copied - in_use.keys():
                target.store.delete(key)
            with target.write() as db:
                _copy_rows(snapshot.connection(), db.connection())
            return
    raise FedforgetError(f"Object {lacking[0]} is missing, or training replaces objects too fast.")


def _copy_object(source: Backend, target: Backend, blob: Blob) -> bool:
    with target.blobs.workspace(blob.model_name) as space:
        path = space.new_file()
        with contextlib.suppress(FileNotFoundError, S3Error), path.open("wb") as file:
            file.writelines(source.store.read(blob.key, 0, blob.size))
        if path.stat().st_size == 0:
            return False
        if file_sha256(path) != blob.sha256:
            raise FedforgetError(f"Stored object {blob.key} does not match its hash.")
        target.store.put(blob.key, path)
        return True


def _copy_rows(source: Connection, target: Connection) -> None:
    for table in Table.metadata.sorted_tables:
        rows = select(table).order_by(*table.primary_key).execution_options(yield_per=ROWS_AT_ONCE)
        for batch in source.execute(rows).mappings().partitions():
            target.execute(insert(table), [dict(row) for row in batch])
        counted = table.autoincrement_column
        if counted is not None and target.dialect.name == "postgresql":
            sequence = func.pg_get_serial_sequence(table.name, counted.name)
            target.execute(select(func.setval(sequence, func.max(counted))))

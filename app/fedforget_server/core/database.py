"""Transactions on SQLite or Postgres."""

import contextlib
import secrets
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, ClassVar

from alembic import command
from alembic.config import Config
from sqlalchemy import (
    JSON,
    Connection,
    DateTime,
    Dialect,
    MetaData,
    TypeDecorator,
    create_engine,
    event,
    make_url,
)
from sqlalchemy.orm import DeclarativeBase, Session

from fedforget_server.core.signals import Signals

WRITER_LOCK = 0x66656466


def now() -> datetime:
    return datetime.now(UTC)


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


class UtcDateTime(TypeDecorator[datetime]):
    """SQLite keeps no time zone, so both databases hold UTC without one."""

    impl = DateTime
    cache_ok = True

    def process_bind_param(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.astimezone(UTC).replace(tzinfo=None)

    def process_result_value(self, value: datetime | None, dialect: Dialect) -> datetime | None:
        return value and value.replace(tzinfo=UTC)


class Table(DeclarativeBase):
    metadata = MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_name)s",
            "pk": "pk_%(table_name)s",
        }
    )
    type_annotation_map: ClassVar[Any] = {
        datetime: UtcDateTime,
        dict[str, Any]: JSON(none_as_null=True),
        list[str]: JSON(none_as_null=True),
        dict[str, list[str] | None]: JSON(none_as_null=True),
        list[dict[str, Any]]: JSON(none_as_null=True),
        list[int]: JSON(none_as_null=True),
        list[list[float]]: JSON(none_as_null=True),
    }


class Database:
    """Writers take turns, on both databases.

    Nearly every write appends to the hash chain, which is serial anyway. So one lock for the whole
    transaction costs little, and no rule in the services has to think about races. Keep slow work,
    such as moving tensors, outside `write`.
    """

    def __init__(self, url: str) -> None:
        parsed = make_url(url)
        if parsed.drivername in {"postgres", "postgresql"}:
            parsed = parsed.set(drivername="postgresql+psycopg")
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        self.engine = create_engine(
            parsed,
            pool_size=10,
            max_overflow=40,
            pool_pre_ping=not self.is_sqlite,
            hide_parameters=True,
        )
        if self.is_sqlite:
            event.listen(self.engine, "connect", _configure_sqlite)
        self.signals = Signals(self.engine)

    @contextlib.contextmanager
    def read(self) -> Iterator[Session]:
        """One consistent view. Rows stay readable after it ends."""
        with self.engine.connect() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ")
            with Session(connection) as db:
                yield db

    @contextlib.contextmanager
    def write(self) -> Iterator[Session]:
        with self._locked() as connection, Session(connection, expire_on_commit=False) as db:
            yield db
            db.flush()
            self.signals.before_commit(db)
        self.signals.after_commit(db)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                # A frozen process must not keep the lock.
                connection.exec_driver_sql(
                    "SELECT set_config('idle_in_transaction_session_timeout', '20s', true), "
                    f"pg_advisory_xact_lock({WRITER_LOCK})"
                )
            yield connection

    def migrate(self, put_object: Callable[[str, bytes], None]) -> None:
        """`put_object` stores what a migration moves out of the database."""
        package = Path(__file__).parents[1]
        in_wheel, in_checkout = package / "migrations", package.parents[1] / "migrations"
        config = Config()
        scripts = in_wheel if in_wheel.is_dir() else in_checkout
        config.set_main_option("script_location", str(scripts).replace("%", "%%"))
        with self._locked() as connection:
            config.attributes.update(connection=connection, put_object=put_object)
            command.upgrade(config, "head")
        if self.is_sqlite:  # its write-ahead log may still hold what was moved
            with self.engine.connect() as connection:
                connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)")


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # we say BEGIN ourselves
    for pragma in ("busy_timeout=60000", "journal_mode=WAL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")

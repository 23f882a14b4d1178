"""Transactions on SQLite or Postgres."""

import contextlib
import secrets
import zlib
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

# Postgres's advisory locks, in the order that they are taken. A model's is a pair of keys, and
# Postgres keeps pairs apart from single keys.
WRITER_LOCK, MODEL_LOCK, LOG_LOCK = 0x66656466, 0x66656467, 0x66656468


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


class _Writer(Session):
    pass


@event.listens_for(_Writer, "before_flush")
def _keep_to_its_model(db: Session, *_: object) -> None:
    if (own := db.info["model"]) is not None:
        for row in (*db.new, *db.dirty, *db.deleted):
            if (other := getattr(row, "model_name", None)) not in {own, None}:
                raise RuntimeError(f'A writer of "{own}" changed a row of "{other}".')


def lock_the_log(db: Session) -> None:
    """Until the commit, so that events commit in the order of their numbers."""
    if db.info.pop("shares_the_log", False):
        db.flush()  # others need not wait while the rows so far are written
        db.connection().exec_driver_sql(f"SELECT pg_advisory_xact_lock({LOG_LOCK})")


class Database:
    """Writers of one model take turns, so no rule about a model has to think about races.

    A writer that names no model waits for all the others, and they for it. On SQLite, every writer
    does. Keep slow work, such as moving tensors, outside `write`.
    """

    def __init__(self, url: str) -> None:
        parsed = make_url(url)
        if parsed.drivername in {"postgres", "postgresql"}:
            parsed = parsed.set(drivername="postgresql+psycopg")
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        self.engine = create_engine(
            parsed,
            pool_size=25,  # any beyond these is opened for one use, which is dear for Postgres
            max_overflow=25,
            pool_use_lifo=True,  # so that a few stay warm
            pool_pre_ping=not self.is_sqlite,
            hide_parameters=True,
            # A writer has to see what was committed while it waited for a lock.
            isolation_level=None if self.is_sqlite else "READ COMMITTED",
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
    def write(self, model_name: str | None = None) -> Iterator[Session]:
        """With `model_name`, it may change only that model's rows, and append to the log."""
        info = {"model": model_name, "shares_the_log": not (model_name is None or self.is_sqlite)}
        with (
            self._locked(model_name) as connection,
            _Writer(connection, expire_on_commit=False, info=info) as db,
        ):
            yield db
            db.flush()
            self.signals.before_commit(db)
        self.signals.after_commit(db)

    @contextlib.contextmanager
    def _locked(self, model_name: str | None = None) -> Iterator[Connection]:
        with self.engine.begin() as connection:
            connection.exec_driver_sql("BEGIN IMMEDIATE" if self.is_sqlite else _lock(model_name))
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


def _lock(model_name: str | None) -> str:
    # A frozen process must not keep its locks.
    limit = "set_config('idle_in_transaction_session_timeout', '20s', true)"
    if model_name is None:
        return f"SELECT {limit}, pg_advisory_xact_lock({WRITER_LOCK})"
    key = zlib.crc32(model_name.encode()) >> 1  # two models that share one only take turns
    return (
        f"SELECT {limit}, pg_advisory_xact_lock({MODEL_LOCK}, {key}) "
        f"FROM pg_advisory_xact_lock_shared({WRITER_LOCK})"
    )


def _configure_sqlite(connection: Any, _: object) -> None:
    connection.isolation_level = None  # we say BEGIN ourselves
    for pragma in ("busy_timeout=60000", "journal_mode=WAL", "foreign_keys=ON", "secure_delete=ON"):
        connection.execute(f"PRAGMA {pragma}")

"""The parts that hold state, as the settings choose them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Annotated

from celery import Celery
from fastapi import Depends, Request
from sqlalchemy.orm import Session

from fedforget_server.core import broker
from fedforget_server.core.database import Database
from fedforget_server.core.rate import RateLimit
from fedforget_server.core.settings import Settings
from fedforget_server.core.shares import Shares
from fedforget_server.core.storage.blobs import Blobs
from fedforget_server.core.storage.reserve import Reserve
from fedforget_server.core.storage.stores import FolderStore, S3Store, Store

DATABASE_FILE = "fedforget.db"
TRANSFERS_AT_ONCE = 192  # each upload holds a thread for as long as it lasts


class Backend:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        folder = settings.folder
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.database = Database(
            settings.database_url.get_secret_value()
            if settings.database_url
            else f"sqlite:///{folder / DATABASE_FILE}"
        )
        self.store: Store = (
            S3Store(settings.store_url.get_secret_value(), settings.store_credentials)
            if settings.store_url
            else FolderStore(folder / "objects")
        )
        self.blobs = Blobs(self.database, self.store, folder / "scratch")
        self.reserve = Reserve(folder, settings.reserve_bytes)
        self.rate_limit = RateLimit(settings.max_requests_per_second)
        self.transfers = Shares("transfers", settings.max_transfers_per_token, TRANSFERS_AT_ONCE)
        self.read, self.signals = self.database.read, self.database.signals
        self._celery_settings = broker.celery_settings(
            settings.broker_url.get_secret_value() if settings.broker_url else None
        )
        # Threads beyond those that wait on a network only fight over the interpreter.
        self._lookups = ThreadPoolExecutor(1 if self.database.is_sqlite else 4, "lookup")

    def write(self, model_name: str | None = None) -> AbstractContextManager[Session]:
        self.reserve.release_if_full()
        return self.database.write(model_name)

    async def look_up[Value](self, read: Callable[[], Value]) -> Value:
        """For the brief reads that every call and every poll makes."""
        return await asyncio.get_running_loop().run_in_executor(self._lookups, read)

    @cached_property
    def celery(self) -> Celery:
        app = Celery("fedforget")
        app.conf.update(self._celery_settings)
        return app


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


BackendDep = Annotated[Backend, Depends(_backend)]

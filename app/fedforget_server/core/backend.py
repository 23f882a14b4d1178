"""The parts that hold state, as the settings choose them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Annotated, TypeVar

from celery import Celery
from fastapi import Depends, Request

from fedforget_server.core.database import Database
from fedforget_server.core.rate import RateLimit
from fedforget_server.core.settings import Settings
from fedforget_server.core.storage.blobs import Blobs
from fedforget_server.core.storage.stores import FolderStore, S3Store, Store

DATABASE_FILE = "fedforget.db"

Value = TypeVar("Value")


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
            S3Store(settings.store_url.get_secret_value())
            if settings.store_url
            else FolderStore(folder / "objects")
        )
        self.blobs = Blobs(self.database, self.store, folder / "scratch")
        self.rate_limit = RateLimit(settings.max_requests_per_second)
        self.read, self.write = self.database.read, self.database.write
        self.signals = self.database.signals
        # Threads beyond those that wait on a network only fight over the interpreter.
        self._lookups = ThreadPoolExecutor(1 if self.database.is_sqlite else 4, "lookup")

    async def look_up(self, read: Callable[[], Value]) -> Value:
        """For the brief reads that every call and every poll makes."""
        return await asyncio.get_running_loop().run_in_executor(self._lookups, read)

    @cached_property
    def celery(self) -> Celery:
        broker = self.settings.broker_url
        app = Celery(
            "fedforget", broker=broker.get_secret_value() if broker else "memory://localhost"
        )
        app.conf.update(
            accept_content=["json"],
            task_ignore_result=True,
            task_publish_retry=False,  # the reconciler sends it again
            worker_prefetch_multiplier=1,
            worker_enable_remote_control=False,
            broker_connection_max_retries=None,
            broker_transport=None if broker else "fedforget_server.core.memory_broker:Transport",
            broker_transport_options={"socket_connect_timeout": 2, "max_retries": 0},
        )
        return app


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


BackendDep = Annotated[Backend, Depends(_backend)]

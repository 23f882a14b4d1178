"""Running the coordinator, or a worker, until it is told to stop."""

import contextlib
import fcntl
import signal
import socket
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import uvicorn
from minio.error import MinioException
from pydantic import ValidationError
from sqlalchemy.exc import ArgumentError, DBAPIError
from urllib3.exceptions import HTTPError

from fedforget.errors import FedforgetError
from fedforget_server.access.tokens import first_admin_token
from fedforget_server.app import create_app, prepare
from fedforget_server.core.backend import Backend
from fedforget_server.core.settings import Settings
from fedforget_server.erasures import reconciler
from fedforget_worker import logs, tasks

GRACE_SECONDS = 5


@contextlib.contextmanager
def opened(home: Path | None = None) -> Iterator[Backend]:
    """The backend that the settings name. A part of it that cannot be used gets a clear error."""
    logs.configure()
    try:
        yield Backend(Settings(home=home) if home else Settings())
    except ValidationError as error:
        fault = error.errors()[0]
        raise FedforgetError(
            f"FEDFORGET_{str(fault['loc'][0]).upper()}: {fault['msg']}."
        ) from error
    except ArgumentError as error:
        raise FedforgetError("FEDFORGET_DATABASE_URL is not a database URL.") from error
    except DBAPIError as error:
        raise FedforgetError(f"The database cannot be used: {error.orig}") from error
    except (HTTPError, MinioException) as error:
        raise FedforgetError(f"The object store cannot be used: {error}") from error


def serve(backend: Backend, host: str, port: int) -> None:
    """Without a broker, the one worker runs in this process."""
    prepare(backend)
    _exit_cleanly_on_sigterm()
    with contextlib.ExitStack() as parts:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = parts.enter_context(socket.create_server((host, port), family=family))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The kernel then drops a caller that stops reading a download, which frees its turn.
        stall = round(1000 * backend.settings.stall_seconds)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall)
        if backend.settings.broker_url is None:
            parts.enter_context(_sole_owner(backend))
            if backend.database.is_sqlite:
                reconciler.reclaim(backend, every_lease=True)
            parts.enter_context(tasks.running(backend))
        if backend.settings.admin_token is None:
            with backend.write() as db:
                token = first_admin_token(db)
            if token:
                print(f"The admin token, shown only now:\n  export FEDFORGET_TOKEN={token}")
        shown = f"[{host}]" if ":" in host else host
        print(f"Listening on http://{shown}:{listener.getsockname()[1]}", flush=True)
        config = uvicorn.Config(
            create_app(backend),
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=GRACE_SECONDS,
        )
        uvicorn.Server(config).run([listener])


def work(backend: Backend, queues: Sequence[str]) -> None:
    if backend.settings.broker_url is None:
        raise FedforgetError(
            "A worker of its own needs FEDFORGET_BROKER_URL. "
            "Without it, `fedforget serve` runs one itself."
        )
    _exit_cleanly_on_sigterm()
    prepare(backend)
    with tasks.running(backend, queues) as consumer:
        print("Waiting for jobs", flush=True)
        consumer.join()
    raise FedforgetError("The worker stopped taking jobs. Its log has the cause.")


def _exit_cleanly_on_sigterm() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))


@contextlib.contextmanager
def _sole_owner(backend: Backend) -> Iterator[None]:
    with (backend.settings.folder / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError as error:
            raise FedforgetError(
                f"Another server is using {backend.settings.folder}. Give this one its own --home."
            ) from error
        yield

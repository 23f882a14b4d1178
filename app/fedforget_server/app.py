"""The FastAPI application."""

import contextlib
import logging
from collections.abc import AsyncIterator
from functools import partial
from typing import Any

from anyio import to_thread
from fastapi import FastAPI

from fedforget import __version__
from fedforget.protocol.api.common import Problem
from fedforget_server import log
from fedforget_server.access.callers import admit_before_body
from fedforget_server.api import (
    actions,
    audit_log,
    checkpoints,
    clients,
    datasets,
    drills,
    evidence,
    health,
    jobs,
    models,
    requests,
    rounds,
    runs,
    site,
    tokens,
)
from fedforget_server.console import routes as console
from fedforget_server.core import background, problems
from fedforget_server.core.backend import TRANSFERS_AT_ONCE, Backend
from fedforget_server.core.bodies import BodyGuard
from fedforget_server.core.migrating import migrate
from fedforget_server.core.request_log import RequestLog
from fedforget_server.erasures import reconciler
from fedforget_server.log import keys
from fedforget_server.webhooks import delivery
from fedforget_server.webhooks import routes as webhooks

logger = logging.getLogger(__name__)

THREADS = TRANSFERS_AT_ONCE + 64  # so that uploads never leave other calls without one
FEATURES = (
    *(models, clients, checkpoints, rounds, datasets, drills),
    *(requests, runs, actions, evidence, jobs, site, audit_log, tokens, webhooks, health, console),
)
PROBLEM: dict[str, Any] = {
    "description": "RFC 9457 problem details.",
    "content": {problems.PROBLEM_JSON: {"schema": Problem.model_json_schema()}},
}


def prepare(backend: Backend) -> None:
    """Bring the database and the store up to date. Safe beside other replicas."""
    migrate(backend)
    try:
        backend.store.check_erasable()
    except problems.ConflictError as error:  # what is stored there must still be served
        logger.warning("%s", error)
    with backend.write() as db:
        if not keys.public_pem(db):
            keys.rotate(db, backend.settings, log.SERVICE)
        keys.current(db, backend.settings)


def create_app(backend: Backend) -> FastAPI:
    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        to_thread.current_default_thread_limiter().total_tokens = THREADS
        backend.reserve.hold()
        with (
            background.repeating("disk reserve", backend.reserve.hold),
            background.repeating("reconciler", reconciler.Reconciler(backend)),
            background.repeating("webhook sender", partial(delivery.deliver_due, backend)),
        ):
            yield

    app = FastAPI(
        title="fedforget",
        summary="Federated unlearning, with evidence that a stranger can check.",
        version=__version__,
        lifespan=lifespan,
        responses={"4XX": PROBLEM, "5XX": PROBLEM},
        generate_unique_id_function=lambda route: route.name,
        docs_url=None,  # those pages load scripts from a CDN
        redoc_url=None,
    )
    app.state.backend = backend
    app.add_middleware(BodyGuard, backend=backend, admit=admit_before_body)
    app.add_middleware(RequestLog)
    problems.install(app)
    for feature in FEATURES:
        app.include_router(feature.router)
    return app

"""Liveness, readiness and metrics."""

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from kombu.exceptions import OperationalError
from prometheus_client import CollectorRegistry, Gauge, generate_latest
from sqlalchemy import func, select

from fedforget_server import log
from fedforget_server.access.callers import Reader
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.database import now
from fedforget_server.core.problems import UnavailableError
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry.tables.models import Model

router = APIRouter(tags=["operations"], default_response_class=PlainTextResponse)


@router.get("/healthz")
async def is_alive() -> str:
    return "ok"


@router.get("/readyz")
def is_ready(backend: BackendDep) -> str:
    """Whether the database, the store and the broker all answer, and the disk has room."""
    with backend.read() as db:
        log.head(db)
    backend.store.prepare()
    try:
        with backend.celery.connection_for_write() as connection:
            connection.ensure_connection(max_retries=0)
    except OperationalError as error:
        raise UnavailableError("unavailable", "The broker is not available.") from error
    if not backend.reserve.has_room():
        raise UnavailableError(
            "disk-full", "The server's disk is full. Uploads are refused until space is freed."
        )
    return "ok"


@router.get("/metrics")
def get_metrics(caller: Reader, backend: BackendDep) -> str:
    """In Prometheus's format. Read from the database, so every replica gives the same."""
    overdue = select(UnlearnRequest.model_name, func.count()).filter_by(
        cancelled=False, purged_at=None
    )
    gauges = {
        "jobs": ("Jobs, by state.", select(Job.model_name, Job.state, func.count())),
        "verdicts": (
            "Finished jobs, by verdict.",
            select(Job.model_name, Job.verdict, func.count()).filter_by(state="succeeded"),
        ),
        "overdue_requests": (
            "Requests past their due date, and not purged.",
            overdue.where(UnlearnRequest.due_on < now().date()),
        ),
        "storage_bytes": ("Stored objects.", select(Blob.model_name, func.sum(Blob.size))),
    }
    registry = CollectorRegistry()
    with backend.read() as db:
        visible = set(caller.models or db.scalars(select(Model.name)))
        for name, (meaning, query) in gauges.items():
            *labels, _ = query.selected_columns
            names = [label.name.removesuffix("_name") for label in labels]
            gauge = Gauge(f"fedforget_{name}", meaning, names, registry=registry)
            for *values, amount in db.execute(query.group_by(*labels)):
                if values[0] in visible:
                    gauge.labels(*values).set(float(str(amount)))
    return generate_latest(registry).decode()

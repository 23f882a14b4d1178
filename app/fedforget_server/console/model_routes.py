"""Models: whether each is ready for an erasure, its clients and its lineage."""

from typing import Annotated

from fastapi import Query, Response

from fedforget.errors import FedforgetError
from fedforget.protocol.api.common import ModelName
from fedforget.protocol.api.models import ScheduleIn
from fedforget.protocol.intervals import seconds_in
from fedforget_server.api import checkpoints, clients, models
from fedforget_server.api.drills import begin_check
from fedforget_server.console import lineage, pages, readiness
from fedforget_server.console.visitors import Operating, Reading, Visitor
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.database import now
from fedforget_server.core.paging import Paging, PagingDep
from fedforget_server.core.storage.transfers import TransferDep
from fedforget_server.erasures import drills
from fedforget_server.registry.models import get_model, head_id, visible_to
from fedforget_server.registry.tables.models import ONLINE_WITHIN, Model

router = pages.page_router()

NODES_SHOWN = 50


@router.get("/models")
def models_page(visitor: Reading, backend: BackendDep, paging: PagingDep) -> Response:
    with backend.read() as db:
        query = visible_to(visitor.caller)
        shown = paging.page(db, query, Model.position, lambda model: models.present(db, model))
    if not shown.items:
        return visitor.page("welcome", models=[])
    return visitor.page("models", models=shown)


@router.get("/models/{model}")
def model_page(
    model: ModelName,
    visitor: Reading,
    backend: BackendDep,
    paging: PagingDep,
    skip: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    return _model_page(model, visitor, backend, paging, skip)


def _model_page(
    model: str, visitor: Visitor, backend: Backend, paging: Paging, skip: int = 0, error: str = ""
) -> Response:
    with backend.read() as db:
        shown = models.present(db, get_model(db, model, visitor.caller))
        drill = drills.latest(db, model)
        needs, nodes = readiness.needs_of(db, shown, drill), lineage.nodes_of(db, shown)
    return visitor.page(
        "model",
        422 if error else 200,
        error=error,
        model=shown,
        needs=needs,
        drill=drill,
        nodes=nodes[skip : skip + NODES_SHOWN],
        older=skip + NODES_SHOWN if len(nodes) > skip + NODES_SHOWN else None,
        clients=clients.list_clients(model, visitor.caller, backend, paging),
        online_since=now() - ONLINE_WITHIN,
    )


@router.post("/models/{model}/schedule")
def set_schedule(
    model: ModelName, visitor: Operating, backend: BackendDep, paging: PagingDep
) -> Response:
    every = visitor.given("every").get("every")
    try:
        body = ScheduleIn(every_seconds=seconds_in(every) if every else None)
    except FedforgetError as refusal:
        return _model_page(model, visitor, backend, paging, error=str(refusal))
    models.set_schedule(model, body, visitor.caller, backend)
    return visitor.go_to(f"models/{model}")


@router.post("/models/{model}/check")
def run_drill(model: ModelName, visitor: Operating, backend: BackendDep) -> Response:
    begin_check(model, visitor.caller, backend)
    return visitor.go_to(f"models/{model}")


@router.get("/models/{model}/head")
def head(
    model: ModelName, visitor: Operating, backend: BackendDep, transfer: TransferDep
) -> Response:
    with backend.read() as db:
        checkpoint_id = head_id(get_model(db, model, visitor.caller))
    return checkpoints.download_checkpoint(checkpoint_id, visitor.caller, backend, transfer)

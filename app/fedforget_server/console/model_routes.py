"""Models, their clients and their lineage."""

from datetime import timedelta

from fastapi import Response
from sqlalchemy import func, select

from fedforget.protocol.api.common import ModelName
from fedforget_server.api import clients, models
from fedforget_server.console import lineage, pages
from fedforget_server.console.pages import Reading
from fedforget_server.core.backend import BackendDep
from fedforget_server.core.database import now
from fedforget_server.core.paging import PagingDep
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.registry.models import get_model, visible_to
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.models import Client

router = pages.page_router()

ONLINE_WITHIN = timedelta(seconds=30)


@router.get("/console/models")
def models_page(visitor: Reading, backend: BackendDep) -> Response:
    with backend.read() as db:
        shown = [models.present(db, model) for model in db.scalars(visible_to(visitor.caller))]
    return visitor.page("models", models=shown)


@router.get("/console/models/{model}")
def model_page(
    model: ModelName, visitor: Reading, backend: BackendDep, paging: PagingDep
) -> Response:
    with backend.read() as db:
        shown = models.present(db, get_model(db, model, visitor.caller))
        checkpoints = select(Checkpoint).filter_by(model_name=model).order_by(Checkpoint.position)
        results = {
            job.checkpoint_id: job for job in db.scalars(select(Job).filter_by(model_name=model))
        }
        nodes = lineage.lay_out(db.scalars(checkpoints).all(), shown.head_checkpoint_id)
        examples = db.scalar(select(func.sum(Client.examples)).filter_by(model_name=model))
    return visitor.page(
        "model",
        model=shown,
        nodes=nodes,
        results=results,
        clients=clients.list_clients(model, visitor.caller, backend, paging),
        all_examples=examples,
        online_since=now() - ONLINE_WITHIN,
    )

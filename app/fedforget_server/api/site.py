"""What an agent calls. Its token says which model and which client it is."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Depends, Header, Response
from pydantic import Json
from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.common import Id
from fedforget.protocol.api.sites import AcknowledgementIn, Enrolment, ReplyIn, SiteDataIn, Work
from fedforget.protocol.orders import Summary
from fedforget_server.access.callers import Agent
from fedforget_server.core.backend import Backend, BackendDep
from fedforget_server.core.polling import Wait, poll
from fedforget_server.core.problems import NotFoundError
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.core.storage.tensor_files import TensorFile
from fedforget_server.core.storage.transfers import GIVES_TENSORS, TAKES_TENSORS, TransferDep
from fedforget_server.core.storage.weights import largest_upload
from fedforget_server.erasures import lifecycle
from fedforget_server.registry import clients, exclusions, frozen
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.models import Model
from fedforget_server.sites import enrolment, orders
from fedforget_server.sites.tables import SiteWork

router = APIRouter(prefix="/site", tags=["sites"])


@dataclass(frozen=True)
class ThisSite:
    actor: str
    model: str
    client: str

    def work(self, db: Session, work_id: str) -> SiteWork:
        return orders.get_work(db, work_id, self.model, self.client)


async def _this_site(caller: Agent, backend: BackendDep) -> ThisSite:
    assert caller.models
    assert caller.client
    if orders.is_contact_due(caller.models[0], caller.client):
        await to_thread.run_sync(orders.note_contact, backend, caller.models[0], caller.client)
    return ThisSite(caller.id, caller.models[0], caller.client)


SiteDep = Annotated[ThisSite, Depends(_this_site)]


@router.get("")
def get_enrolment(site: SiteDep, backend: BackendDep) -> Enrolment:
    """The model, and this site's standing exclusions."""
    with backend.read() as db:
        model, has_open_job = get_model(db, site.model), lifecycle.has_open_job(db, site.model)
        in_force = exclusions.in_force(db, site.model, site.client)
    excluded = exclusions.combined(in_force).at(site.client)
    return Enrolment(
        model=site.model,
        client=site.client,
        spec=model.spec,
        id_key=model.id_key,
        exclusions=excluded,
        exclusions_digest=exclusions.digest(excluded),
        has_open_job=has_open_job,
    )


@router.get("/frozen", **GIVES_TENSORS)
def download_frozen_for_a_site(
    site: SiteDep, backend: BackendDep, transfer: TransferDep
) -> Response:
    """For a site whose factory does not load the frozen tensors itself."""
    with backend.read() as db:
        return transfer.send(frozen.file_of(get_model(db, site.model)), "frozen")


@router.put("/heartbeat", status_code=204)
def heartbeat(_: SiteDep) -> None:
    """Say that the agent is alive while it computes."""


@router.put("/acknowledgement", status_code=204)
def acknowledge_exclusions(body: AcknowledgementIn, site: SiteDep, backend: BackendDep) -> None:
    """Say that the site's own training now leaves these out."""
    with backend.write(site.model) as db:
        [client] = clients.require(db, site.model, [site.client])
        enrolment.acknowledge(db, client, body, site.actor)


@router.put("/data", status_code=204)
def describe_site_data(body: SiteDataIn, site: SiteDep, backend: BackendDep) -> None:
    """Say which file the agent serves, so that row numbers are never read against another."""
    with backend.write(site.model) as db:
        enrolment.note_file(clients.require(db, site.model, [site.client])[0], body)


@router.put("/canaries", status_code=204)
def note_canaries(site: SiteDep, backend: BackendDep) -> None:
    """Say that the site trains on its canaries, so that an audit of its removal looks for them."""
    with backend.write(site.model) as db:
        clients.require(db, site.model, [site.client])[0].has_canaries = True


def _next_work(backend: Backend, site: ThisSite) -> Work | None:
    with backend.read() as db:
        work = orders.next_work(db, site.model, site.client)
        if work is None:
            return None
        order = orders.as_of_now(db, work)
        stored_recipe = select(Model.stored_spec["training"]).filter_by(name=site.model)
        recipe = db.scalars(stored_recipe).one()
    hashes = {name: stored["sha256"] for name, stored in work.inputs.items()}
    return Work(id=work.id, job_id=work.job_id, order=order, recipe=recipe, inputs=hashes)


@router.get("/work")
async def get_work(site: SiteDep, backend: BackendDep, wait: Wait = 0) -> Work | None:
    """The oldest order that has no reply yet, or null."""
    look, topic = partial(_next_work, backend, site), orders.work_topic(site.model, site.client)
    return await poll(backend, topic, look, lambda work: work is not None, wait)


@router.get("/work/{work_id}/inputs/{name}", **GIVES_TENSORS)
def download_input(
    work_id: Id, name: Id, site: SiteDep, backend: BackendDep, transfer: TransferDep
) -> Response:
    with backend.read() as db:
        stored = site.work(db, work_id).inputs.get(name)
        blob = db.get(Blob, stored["key"]) if stored else None
    if blob is None:
        raise NotFoundError("unknown-work", f'Work "{work_id}" has no input "{name}".')
    return transfer.send(blob, name)


@router.put("/work/{work_id}/tensors", status_code=204, **TAKES_TENSORS)
def reply_with_weights(
    work_id: Id,
    site: SiteDep,
    x_summary: Annotated[Json[Summary], Header(description="The reply's `summary`, as JSON.")],
    backend: BackendDep,
    transfer: TransferDep,
) -> None:
    """A whole reply, in one call. Only the worker can read the weights, and only during the job."""
    with backend.read() as db:
        site.work(db, work_id)
        manifest = get_model(db, site.model).spec.exchanged
    with transfer.receive(site.model, largest_upload(manifest)) as upload:
        file, shapes = TensorFile(upload.path, "Reply"), {s.name: s.shape for s in manifest}
        if strays := [name for name, shape in file.shapes.items() if shapes.get(name) != shape]:
            raise file.refusal(f"{strays[0]} is not one of the model's tensors")
        blob = upload.space.stage(upload)
        with backend.write(site.model) as db:
            orders.answer(db, site.work(db, work_id), ReplyIn(summary=x_summary), blob)


@router.put("/work/{work_id}/reply", status_code=204)
def reply(work_id: Id, body: ReplyIn, site: SiteDep, backend: BackendDep) -> None:
    """A reply that has no weights."""
    with backend.write(site.model) as db:
        orders.answer(db, site.work(db, work_id), body)

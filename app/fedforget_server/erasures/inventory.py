"""What a purge destroys: all that is not `never` for the data, with two exceptions.

They are the head's line since the promotion, and the deltas and sums of clients that had no part in
the data. The receipt states both.
"""

from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.requests import FINISHED
from fedforget.protocol.provenance import Exposure, Use, exposure
from fedforget.protocol.scope import Scope
from fedforget_server.erasures import lookup
from fedforget_server.erasures.tables.jobs import Artifact, Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log.tables import Event, EventClient, EventNote
from fedforget_server.registry import clients
from fedforget_server.registry.provenance import Lineage, Step
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.datasets import Dataset
from fedforget_server.registry.tables.models import Model
from fedforget_server.registry.tables.rounds import ClientSums, Round, SumsSegment, Update


@dataclass(frozen=True)
class Inventory:
    holders: set[str]  # clients whose updates the data went into
    exposures: dict[str, Exposure]  # of every checkpoint, purged ones too
    checkpoints: list[Checkpoint]
    head_line: list[Checkpoint]  # these stay, though they are not `never`
    spared: list[Checkpoint]  # and so do uploads that an open request is to audit
    updates: list[Update]
    artifacts: list[Artifact]
    datasets: list[Dataset]  # to search: clients' first, then the hold-out and probes
    copies: frozenset[str]  # fingerprints that sites found in the hold-out or a probe
    dead_segments: list[SumsSegment]  # no remaining checkpoint uses them
    live_segments: list[SumsSegment]
    sums: list[ClientSums]
    requests: list[UnlearnRequest]  # that name any of the data, and so lose their words
    notes: list[EventNote]


def take(db: Session, model: Model, request: UnlearnRequest) -> Inventory:
    lineage, scope, of_model = Lineage(db, model), request.scope, {"model_name": model.name}
    every = db.scalars(select(Checkpoint).filter_by(**of_model).order_by(Checkpoint.position)).all()
    exposures = {checkpoint.id: lineage.exposure(checkpoint.id, scope) for checkpoint in every}
    exposed = [c for c in every if c.blob and exposures[c.id] != "never"]
    waiting = lookup.unpromoted(db, model.name)
    line = _head_line(db, lineage, request, waiting)
    needed = {
        each.parameters["checkpoint"]
        for each in waiting
        if each.method == "external" and each.job.state not in FINISHED
    }
    doomed = [c for c in exposed if c.id not in line and c.id not in needed]
    gone = {checkpoint.id for checkpoint in doomed}
    in_use = {c.stretch_id for c in every if c.blob and c.id not in gone}
    touched = _touched_updates(db, lineage, scope)
    holders = {client for _, _, client in touched}
    stored = select(Update).filter_by(**of_model).where(Update.blob_key.is_not(None))
    segments = db.scalars(select(SumsSegment).filter_by(**of_model)).all()
    sums = db.scalars(select(ClientSums).join(SumsSegment).filter_by(**of_model))
    artifacts = db.scalars(select(Artifact).filter_by(**of_model))
    datasets = db.scalars(
        select(Dataset).filter_by(**of_model).order_by(Dataset.role, Dataset.name)
    )
    requests = _naming_any_of(db, lineage, request)
    copies = select(Job.copies).where(Job.request_id.in_([each.id for each in requests]))
    return Inventory(
        holders=holders,
        exposures=exposures,
        checkpoints=doomed,
        head_line=[c for c in exposed if c.id in line],
        spared=[c for c in exposed if c.id in needed and c.id not in line],
        updates=[u for u in db.scalars(stored) if (u.run, u.number, u.client) in touched],
        artifacts=[a for a in artifacts if lineage.exposure(Step(**a.step), scope) != "never"],
        datasets=[d for d in datasets if d.role != "client" or scope.at(d.name)],
        copies=frozenset(request.job.copies).union(*db.scalars(copies)),
        dead_segments=[segment for segment in segments if segment.id not in in_use],
        live_segments=[segment for segment in segments if segment.id in in_use],
        sums=[row for row in sums if row.client in holders or row.stretch_id not in in_use],
        requests=requests,
        notes=_notes(db, request, requests),
    )


def _head_line(
    db: Session, lineage: Lineage, request: UnlearnRequest, waiting: list[UnlearnRequest]
) -> set[str]:
    """From this erasure's result, or a later promoted one, to the head and to waiting results."""
    since = select(UnlearnRequest.promoted_checkpoint_id).filter_by(model_name=request.model_name)
    promoted = db.scalars(since.where(UnlearnRequest.promoted_at >= request.promoted_at))
    ends = [lineage.model.head_checkpoint_id, *(each.job.checkpoint_id for each in waiting)]
    after = lineage.descendants(filter(None, [request.job.checkpoint_id, *promoted]))
    return after & lineage.ancestors(filter(None, ends))


def _touched_updates(db: Session, lineage: Lineage, scope: Scope) -> set[tuple[str, int, str]]:
    """The run, round and client of each update that was trained on any of the data."""
    touched = set()
    for past in db.scalars(select(Round).filter_by(model_name=lineage.model.name)):
        withheld = lineage.scope(lineage.step(past.result_id).withheld)
        touched |= {
            (past.run, past.number, client)
            for client in past.clients
            if scope.at(client) and exposure([Use(frozenset([client]), withheld)], scope) != "never"
        }
    return touched


def _naming_any_of(db: Session, lineage: Lineage, request: UnlearnRequest) -> list[UnlearnRequest]:
    """In any state: a cancelled or an open request holds the same ids, and may say who asked."""
    scope = request.scope
    names = {row.client: (row.records or {}).keys() for row in request.exclusions}
    overlapping = {
        row.request_id
        for row in lineage.exclusions.values()
        if row.scope.overlaps(scope)
        or not names.get(row.client, {}.keys()).isdisjoint(row.records or ())
    }
    query = select(UnlearnRequest).where(UnlearnRequest.id.in_(overlapping | {request.id}))
    return list(db.scalars(query))


def _notes(db: Session, request: UnlearnRequest, requests: list[UnlearnRequest]) -> list[EventNote]:
    """Those requests' notes, the leavers' readmissions, and other events that share their words."""
    leavers = clients.pseudonyms(db, request.model_name, request.scope.clients)
    about_them = select(EventClient.seq).where(EventClient.pseudonym.in_(leavers))
    is_readmission = (Event.action == "client.readmitted") & Event.seq.in_(about_them)
    theirs = Event.request.in_([each.id for each in requests]) | is_readmission
    keys = select(EventNote.blob_key).join(Event).where(theirs)
    return list(db.scalars(select(EventNote).where(EventNote.blob_key.in_(keys))))

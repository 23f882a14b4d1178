"""What a purge destroys, what it leaves, and who has copies."""

from collections.abc import Iterable
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.requests import FINISHED, Purge, Recipient, Remainder, StoredItems
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures import standing
from fedforget_server.erasures.tables.jobs import Artifact
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log.tables import Event
from fedforget_server.registry import clients
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.datasets import Dataset
from fedforget_server.registry.tables.models import Model
from fedforget_server.registry.tables.rounds import ClientSums, Round, SumsSegment, Update

ALWAYS_REMAINS = [
    ("the audit log and signed reports", "They are the proof, and hold no record id or free text."),
    (
        "client names, and counts of rounds and examples",
        "Needed to keep the data out, and to retrain.",
    ),
    ("keyed hashes of record ids", "Needed to keep those records out of later training."),
    ("other clients' deltas and sums", "Theirs. Without the old checkpoints they rebuild nothing."),
    ("the hold-out and probe sets", "No client trained on them. Upload new ones to replace them."),
    ("backups, write-ahead logs and downloaded copies", "They are outside the service's reach."),
]


@dataclass(frozen=True)
class Inventory:
    holders: set[str]
    checkpoints: list[Checkpoint]
    spared: list[Checkpoint]
    updates: list[Update]
    artifacts: list[Artifact]
    datasets: list[Dataset]  # to drop, or to write again without the records
    dead_stretches: list[SumsSegment]  # no remaining checkpoint uses them
    live_stretches: list[SumsSegment]
    sums: list[ClientSums]


def take(db: Session, model: Model, request: UnlearnRequest) -> Inventory:
    holders = _holders(db, request)
    every = db.scalars(select(Checkpoint).filter_by(model_name=model.name)).all()
    first_seen = _first_round_with(db, model, holders)
    influenced = {c.id for c in every if _is_influenced(c, model, request, first_seen)}
    needed = _needed_by_open_requests(db, model)
    doomed = [c for c in every if c.id in influenced - needed and c.blob]
    in_use = {c.stretch_id for c in every if c.blob and c.id not in influenced}
    stretches = db.scalars(select(SumsSegment).filter_by(model_name=model.name)).all()
    sums = db.scalars(
        select(ClientSums).join(SumsSegment).where(SumsSegment.model_name == model.name)
    )
    updates = select(Update).filter_by(model_name=model.name).where(Update.blob_key.is_not(None))
    after = {checkpoint.id for checkpoint in every if request.id in checkpoint.forgets}
    artifacts = db.scalars(select(Artifact).filter_by(model_name=model.name))
    datasets = db.scalars(select(Dataset).filter_by(model_name=model.name, role="client"))
    return Inventory(
        holders=holders,
        checkpoints=doomed,
        spared=[c for c in every if c.id in influenced & needed and c.blob],
        updates=[u for u in db.scalars(updates) if u.client in holders and u.base_id not in after],
        artifacts=[artifact for artifact in artifacts if artifact.checkpoint_id not in after],
        datasets=[d for d in datasets if request.classes or d.name in holders],
        dead_stretches=[stretch for stretch in stretches if stretch.id not in in_use],
        live_stretches=[stretch for stretch in stretches if stretch.id in in_use],
        sums=[row for row in sums if row.client in holders or row.stretch_id not in in_use],
    )


def _holders(db: Session, request: UnlearnRequest) -> set[str]:
    """For a class, that is everyone except the sites that said they had none of it."""
    if not request.classes:
        return set(request.clients)
    return clients.of_model(db, request.model_name).keys() - set(request.job.uninvolved)


def _first_round_with(db: Session, model: Model, holders: set[str]) -> int:
    """A round that names no clients may have had any."""
    rounds = db.scalars(select(Round).filter_by(model_name=model.name).order_by(Round.position))
    return next((r.position for r in rounds if not r.clients or holders & set(r.clients)), 0)


def _is_influenced(
    checkpoint: Checkpoint, model: Model, request: UnlearnRequest, first_seen: int
) -> bool:
    if request.id in checkpoint.forgets:
        return False
    if not model.clean_start or checkpoint.kind in {"uploaded", "unlearned"}:
        return True
    return checkpoint.kind == "round" and checkpoint.last_round >= first_seen


def _needed_by_open_requests(db: Session, model: Model) -> set[str]:
    return {
        request.parameters["checkpoint"]
        for request in standing.requests_in_force(db, model.name)
        if request.method == "external" and request.job.state not in FINISHED
    }


def describe(
    db: Session, inventory: Inventory, request: UnlearnRequest, records: StoredItems, dry_run: bool
) -> Purge:
    stretches = inventory.dead_stretches + inventory.live_stretches
    sums = [*(row.blob for row in inventory.sums), *(stretch.totals for stretch in stretches)]
    destroyed = [
        _items("checkpoints", (checkpoint.blob for checkpoint in inventory.checkpoints)),
        _items("deltas", (update.blob for update in inventory.updates)),
        _items("running sums", sums),
        _items("generators and reference models", (a.blob for a in inventory.artifacts)),
        records,
        StoredItems(kind="record ids of the request", count=request.record_count, bytes=0),
    ]
    spared = [(f"checkpoint {c.id}", "An open request is to audit it.") for c in inventory.spared]
    return Purge(
        dry_run=dry_run,
        destroyed=[items for items in destroyed if items.count],
        remains=[Remainder(what=what, why=why) for what, why in spared + ALWAYS_REMAINS],
        recipients=_recipients(db, request),
    )


def _items(kind: str, blobs: Iterable[Blob | None]) -> StoredItems:
    sizes = {blob.key: blob.size for blob in blobs if blob}
    return StoredItems(kind=kind, count=len(sizes), bytes=sum(sizes.values()))


def _recipients(db: Session, request: UnlearnRequest) -> list[Recipient]:
    """GDPR Art. 19: whoever fetched weights from before this erasure, in a download or in a job."""
    checkpoints = db.scalars(select(Checkpoint).filter_by(model_name=request.model_name))
    before = {checkpoint.id for checkpoint in checkpoints if request.id not in checkpoint.forgets}
    fetched = select(Event).filter_by(model=request.model_name).order_by(Event.seq)
    events = db.scalars(fetched.where(Event.action.in_(("checkpoint.downloaded", "site.engaged"))))
    last = {
        (actor, event.details["checkpoint"]): event.time
        for event in events
        if event.details["checkpoint"] in before
        for actor in (event.clients if event.action == "site.engaged" else [event.actor])
    }
    return [
        Recipient.model_validate({"actor": actor, "checkpoint_id": checkpoint, "last_at": time})
        for (actor, checkpoint), time in last.items()
    ]

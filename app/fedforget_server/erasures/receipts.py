"""What a purge says: what it destroyed, what remains and why, and who has copies."""

from collections.abc import Iterable, Iterator, Sequence

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.evidence import statements
from fedforget.protocol.api.requests import Purge, Recipient, Remainder, StoredItems
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures.hosted_records import Removed, Rewritten
from fedforget_server.erasures.inventory import Inventory, Stock
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log import keys
from fedforget_server.log.tables import Event
from fedforget_server.registry.checkpoints import get_checkpoint
from fedforget_server.registry.tables.models import Model

ALWAYS_REMAINS = {
    "the audit log and signed reports": (
        "They are the proof. They hold no record id, and no free text but the reference."
    ),
    "client names, counts of rounds and examples, and each request's reference": (
        "Needed to keep the data out, to retrain, and to find the case."
    ),
    "keyed hashes of ids and subjects, and keyed fingerprints of those records' values": (
        "Needed to keep the records out of later training, in whatever order a file has them. "
        "Whoever has the database can check a guess against them."
    ),
    "one keyed hash of the first records of each remote site's file": (
        "Needed to tell when a site serves another file."
    ),
    "the signs of up to 256 weights' changes, and up to 128 sums, for the last eight promotions": (
        "Needed to refuse a round that was trained from the old weights."
    ),
    "other clients' records, deltas and sums": (
        "Theirs, even where they hold the same records. Their deltas were computed from weights "
        "that had seen the data, and rebuild nothing without the old checkpoints."
    ),
    "the rest of the hold-out and probe sets": (
        "Exact copies of the erased records were removed, as far as the service could recognise "
        "them: against hosted records now, and a remote site's when it was last asked. That they "
        "hold no altered or other copy is the operator's word."
    ),
    "backups, write-ahead logs and downloaded copies": "They are outside the service's reach.",
}
SPARED_UPLOADS = "uploaded checkpoints"
ON_THE_HEADS_LINE = {
    "edited": (
        "checkpoints since the erasure, which are not shown never to have seen the data",
        "Training goes on from them. The report says what was done, and what tests found.",
    ),
    "present": (
        "checkpoints since the erasure, which may have been trained on the data again",
        "Training goes on from them. They come from a round whose site had not acknowledged the "
        "exclusion, or from an upload.",
    ),
}


class Describer:
    """A request's receipt counts only what was destroyed for its own data."""

    def __init__(
        self, db: Session, stock: Stock, batch: Sequence[UnlearnRequest], records: Rewritten
    ) -> None:
        self._stock, self._batch_size, self._records = stock, len(batch), records
        self._in_all = _destroyed(stock.whole, batch, records.in_all)
        self._fetches = _fetches(db, stock.model.name)
        self._gone = {checkpoint.id for checkpoint in stock.whole.checkpoints}

    def purge_of(self, request: UnlearnRequest, *, dry_run: bool) -> Purge:
        own = self._stock.of([request])
        edited = {c.id for c in own.head_line if own.exposures[c.id] == "edited"}
        affected = {c for c, exposure in own.exposures.items() if exposure != "never"} - edited
        return Purge(
            dry_run=dry_run,
            destroyed=_destroyed(own, [request], self._records.by_request[request.id]),
            batch_size=self._batch_size,
            destroyed_in_all=self._in_all,
            remains=list(_remains(own, self._gone, self._stock.model)),
            recipients=[fetch for fetch in self._fetches if fetch.checkpoint_id in affected],
        )


def _destroyed(
    inventory: Inventory, requests: Sequence[UnlearnRequest], records: Removed
) -> list[StoredItems]:
    segments = inventory.dead_segments + inventory.live_segments
    sums = [*(row.blob for row in inventory.sums), *(segment.totals for segment in segments)]
    others = {each for each in inventory.requests if each.scope_key}.difference(requests)
    ids = sum(each.subject_count or each.record_count for each in requests)
    destroyed = [
        _items("checkpoints", (checkpoint.blob for checkpoint in inventory.checkpoints)),
        _items("deltas", (update.blob for update in inventory.updates)),
        _items("running sums", sums),
        _items("generators and reference models", (a.blob for a in inventory.artifacts)),
        *records.values(),
        StoredItems(kind="record ids of the request", count=ids, bytes=0),
        StoredItems(
            kind="ids and free text of other requests for the data", count=len(others), bytes=0
        ),
    ]
    return [items for items in destroyed if items.count]


def _items(kind: str, blobs: Iterable[Blob | None]) -> StoredItems:
    sizes = {blob.key: blob.size for blob in blobs if blob}
    return StoredItems(kind=kind, count=len(sizes), bytes=sum(sizes.values()))


def _remains(inventory: Inventory, gone: set[str], model: Model) -> Iterator[Remainder]:
    for exposure, (what, why) in ON_THE_HEADS_LINE.items():
        if ids := [c.id for c in inventory.head_line if inventory.exposures[c.id] == exposure]:
            yield Remainder(what=what, why=why, checkpoints=ids)
    if ids := [checkpoint.id for checkpoint in inventory.spared]:
        why = "An open request is to audit them. They may hold the data."
        yield Remainder(what=SPARED_UPLOADS, why=why, checkpoints=ids)
    if any(seen == "never" and c not in gone for c, seen in inventory.exposures.items()):
        why = (
            "By their provenance, which rests on the operator's declarations, on recorded rounds "
            "naming their clients, and on sites' acknowledgements."
        )
        yield Remainder(what="checkpoints that never saw the data", why=why)
    if model.frozen:
        why = (
            "No round changed them, and every checkpoint needs them. Whether they hold the data "
            "rests on the operator's declarations, which the report lists."
        )
        yield Remainder(what="frozen tensors, and personal ones as they were registered", why=why)
    if model.spec.has_personal_tensors:
        why = "They were trained beside weights with the data. Each site has to replace its own."
        yield Remainder(what="personal tensors at the sites", why=why)
    yield from (Remainder(what=what, why=why) for what, why in ALWAYS_REMAINS.items())


def _fetches(db: Session, model_name: str) -> list[Recipient]:
    """GDPR Art. 19: whoever fetched weights, in a download or in a job."""
    fetched = select(Event).filter_by(model=model_name).order_by(Event.seq)
    events = db.scalars(fetched.where(Event.action.in_(("checkpoint.downloaded", "site.engaged"))))
    last = {
        (actor, event.details["checkpoint"]): event.time
        for event in events
        if event.details["checkpoint"]
        for actor in (event.clients if event.action == "site.engaged" else [event.actor])
    }
    return [
        Recipient.model_validate({"actor": actor, "checkpoint_id": checkpoint, "last_at": time})
        for (actor, checkpoint), time in last.items()
    ]


def sign(backend: Backend, db: Session, batch: Sequence[UnlearnRequest]) -> None:
    (seq, last_hash), key = log.head(db), keys.current(db, backend.settings)
    promoted = get_checkpoint(db, batch[0].promoted_checkpoint_id or "")
    for request in batch:
        assert request.purge_record
        assert request.promoted_at
        assert request.purged_at
        claims = {
            "request": request.id,
            "model": request.model_name,
            "scope_commitment": request.scope_commitment,
            "verdict": request.verdict,
            "received_on": request.received_on.isoformat(),
            "due_on": request.due_on.isoformat(),
            "promoted_at": log.timestamp(request.promoted_at),
            "purged_at": log.timestamp(request.purged_at),
            "other_requests_purged": len(batch) - 1,
            **{name: request.purge_record[name] for name in ("destroyed", "remains", "recipients")},
            "log": {"seq": seq, "hash": last_hash},
        }
        receipt = statements.Statement(statements.RECEIPT, promoted.id, promoted.sha256, claims)
        request.receipt = statements.sign(receipt, key)

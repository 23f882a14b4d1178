"""What a purge destroys: all that is not `never` for the data, with two exceptions.

They are the head's line since the promotion, and the deltas and sums of clients that had no part in
the data. The receipt states both.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from fedforget.protocol.api.requests import FINISHED
from fedforget.protocol.provenance import Exposure, Provenance, Use, exposure
from fedforget.protocol.scope import Scope
from fedforget_server.erasures import lookup
from fedforget_server.erasures.tables.jobs import Artifact, Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log.tables import Event, EventNote
from fedforget_server.registry import clients
from fedforget_server.registry.provenance import Ids, Lineage, Step
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.datasets import Dataset
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model
from fedforget_server.registry.tables.rounds import ClientSums, Round, SumsSegment, Update

_WITH_WORDS = (*lookup.WITH_REASONS, selectinload(UnlearnRequest.scope_note))


@dataclass(frozen=True)
class Inventory:
    holders: set[str]  # clients whose updates the data went into
    exposures: dict[str, Exposure]  # of every checkpoint, purged ones too
    checkpoints: list[Checkpoint]
    head_line: list[Checkpoint]  # these stay, though they are not `never`
    spared: list[Checkpoint]  # and so do uploads that an open request is to audit
    updates: list[Update]
    artifacts: list[Artifact]
    dead_segments: list[SumsSegment]  # no remaining checkpoint uses them
    live_segments: list[SumsSegment]
    sums: list[ClientSums]
    requests: list[UnlearnRequest]  # that name any of the data, and so lose their words


class Stock:
    """All that is stored for a model. It is read once, for a batch and each of its requests."""

    def __init__(self, db: Session, model: Model, batch: Sequence[UnlearnRequest]) -> None:
        of_model = {"model_name": model.name}
        self._db, self.model, self._lineage = db, model, (lineage := Lineage(db, model))
        every = select(Checkpoint).filter_by(**of_model).order_by(Checkpoint.position)
        self._checkpoints = [(each, lineage.of(each.id)) for each in db.scalars(every)]
        waiting = lookup.unpromoted(db, model.name)
        self._line = _head_line(db, lineage, batch[0], waiting)
        self._needed = {
            each.parameters["checkpoint"]
            for each in waiting
            if each.method == "external" and each.job.state not in FINISHED
        }
        self._updates = _updates_by_client(db, lineage)
        self._segments = db.scalars(select(SumsSegment).filter_by(**of_model)).all()
        self._sums = db.scalars(select(ClientSums).join(SumsSegment).filter_by(**of_model)).all()
        artifacts = db.scalars(select(Artifact).filter_by(**of_model))
        self._artifacts = [(each, lineage.of(Step(**each.step))) for each in artifacts]
        requests = select(UnlearnRequest).filter_by(**of_model).options(*_WITH_WORDS)
        self._requests = {each.id: each for each in db.scalars(requests)}
        self._naming = defaultdict[object, set[str]](set)
        for row in lineage.exclusions.values():
            for thing in _named_by(row):
                self._naming[thing].add(row.request_id)
        self.whole = self.of(batch)
        datasets = select(Dataset).filter_by(**of_model).order_by(Dataset.role, Dataset.name)
        scope = Scope.union(each.scope for each in batch)
        # To search: clients' first, then the hold-out and probes.
        self.datasets = [d for d in db.scalars(datasets) if d.role != "client" or scope.at(d.name)]

    def of(self, requests: Sequence[UnlearnRequest]) -> Inventory:
        scope, known = Scope.union(each.scope for each in requests), dict[int, Exposure]()

        def exposure_of(provenance: Provenance) -> Exposure:
            if id(provenance) not in known:  # most rounds share theirs with the one before
                known[id(provenance)] = exposure(provenance, scope)
            return known[id(provenance)]

        exposures = {each.id: exposure_of(provenance) for each, provenance in self._checkpoints}
        stored = [each for each, _ in self._checkpoints if each.blob]
        exposed = [c for c in stored if exposures[c.id] != "never"]
        doomed = [c for c in exposed if c.id not in self._line and c.id not in self._needed]
        gone = {checkpoint.id for checkpoint in doomed}
        in_use = {c.stretch_id for c in stored if c.id not in gone}
        touched = [
            (client, updates)
            for (client, withheld), updates in self._updates.items()
            if scope.at(client)
            and exposure([Use(frozenset([client]), self._lineage.scope(withheld))], scope)
            != "never"
        ]
        holders = {client for client, _ in touched}
        return Inventory(
            holders=holders,
            exposures=exposures,
            checkpoints=doomed,
            head_line=[c for c in exposed if c.id in self._line],
            spared=[c for c in exposed if c.id in self._needed and c.id not in self._line],
            updates=[update for _, updates in touched for update in updates],
            artifacts=[each for each, made in self._artifacts if exposure_of(made) != "never"],
            dead_segments=[segment for segment in self._segments if segment.id not in in_use],
            live_segments=[segment for segment in self._segments if segment.id in in_use],
            sums=[
                row for row in self._sums if row.client in holders or row.stretch_id not in in_use
            ],
            requests=self._naming_any_of(requests),
        )

    def _naming_any_of(self, requests: Sequence[UnlearnRequest]) -> list[UnlearnRequest]:
        """In any state: a cancelled or an open one holds the same ids, and may say who asked."""
        found = {each.id for each in requests}
        for row in (row for each in requests for row in each.exclusions):
            # Whoever names some of a client's records names none of the others.
            things = {*_named_by(row)} - ({row.client} if row.records else set())
            found.update(*(self._naming[thing] for thing in things))
        return [self._requests[each] for each in found]

    def copies(self) -> dict[str | None, set[str]]:
        """Fingerprints of the data that sites found in the hold-out or a probe, by request.

        They are under None if their job audited several, since a site does not say whose they are.
        """
        theirs = {each.id for each in self.whole.requests}
        found = defaultdict[str | None, set[str]](set)
        of_model = select(Job.copies).filter_by(model_name=self.model.name)
        jobs = of_model.add_columns(Job.audited, Job.request_id)
        for copies, audited, first in self._db.execute(jobs):
            if theirs.intersection(owners := audited or [first]):
                found[owners[0] if len(owners) == 1 else None].update(copies)
        return found

    def notes(self, leavers: Collection[str]) -> list[EventNote]:
        """Those requests' notes, the leavers' readmissions, and all that share their words."""
        theirs = {each.id for each in self.whole.requests}
        pseudonyms = set(clients.pseudonyms(self._db, self.model.name, leavers))
        noted = select(EventNote, Event).join(Event).where(Event.model == self.model.name)
        rows = self._db.execute(noted).all()
        keys = {
            note.blob_key
            for note, event in rows
            if event.request in theirs
            or (event.action == "client.readmitted" and pseudonyms.intersection(event.clients))
        }
        return [note for note, _ in rows if note.blob_key in keys]


def _named_by(row: Exclusion) -> Iterator[object]:
    """Its classes, its client, and each name and mark of that client's records."""
    yield from row.classes
    if row.client and row.scope:
        yield row.client
    for name, marks in (row.records or {}).items():
        yield from ((row.client, each) for each in (name, *(marks or ())))


def _head_line(
    db: Session, lineage: Lineage, request: UnlearnRequest, waiting: list[UnlearnRequest]
) -> set[str]:
    """From this erasure's result, or a later promoted one, to the head and to waiting results."""
    since = select(UnlearnRequest.promoted_checkpoint_id).filter_by(model_name=request.model_name)
    promoted = db.scalars(since.where(UnlearnRequest.promoted_at >= request.promoted_at).distinct())
    ends = [lineage.model.head_checkpoint_id, *(each.job.checkpoint_id for each in waiting)]
    after = lineage.descendants(filter(None, [request.job.checkpoint_id, *promoted]))
    return after & lineage.ancestors(filter(None, ends))


def _updates_by_client(db: Session, lineage: Lineage) -> dict[tuple[str, Ids], list[Update]]:
    """Those still stored, by their client and the exclusions that their round withheld."""
    of_model = {"model_name": lineage.model.name}
    rows = db.scalars(select(Update).filter_by(**of_model).where(Update.blob_key.is_not(None)))
    stored = {(update.run, update.number, update.client): update for update in rows}
    updates = dict[tuple[str, Ids], list[Update]]()
    for past in db.scalars(select(Round).filter_by(**of_model)):
        withheld = Ids(lineage.step(past.result_id).withheld)
        for client in past.clients:
            own = updates.setdefault((client, withheld), [])
            own += filter(None, [stored.get((past.run, past.number, client))])
    return updates

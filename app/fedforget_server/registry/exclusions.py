"""What accepted requests demand of training, from the moment they are accepted."""

from collections import ChainMap
from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import Select, insert, select
from sqlalchemy.orm import Session

from fedforget.evidence.digests import json_sha256
from fedforget.protocol.marks import Bound
from fedforget.protocol.orders import Binding
from fedforget.protocol.scope import Scope, Selection
from fedforget.protocol.spec import listed
from fedforget_server import log
from fedforget_server.core.database import now
from fedforget_server.core.problems import ConflictError
from fedforget_server.log.notes import Note
from fedforget_server.registry import clients
from fedforget_server.registry.tables.exclusions import Exclusion, NamedPerson
from fedforget_server.registry.tables.models import Client


def _in_force(model_name: str) -> Select[Exclusion]:
    return select(Exclusion).filter_by(model_name=model_name, lifted=None).order_by(Exclusion.id)


def in_force(db: Session, model_name: str, client: str | None = None) -> list[Exclusion]:
    """Oldest first: all of them, or those that concern one client."""
    query = _in_force(model_name)
    if client is not None:
        query = query.where((Exclusion.client == client) | Exclusion.client.is_(None))
    return list(db.scalars(query))


def ids_in_force(db: Session, model_name: str) -> list[int]:
    return list(db.scalars(_in_force(model_name).with_only_columns(Exclusion.id)))


def in_force_from(db: Session, model_name: str, first_id: int) -> list[Exclusion]:
    return list(db.scalars(_in_force(model_name).where(Exclusion.id >= first_id)))


def whole(db: Session, model_name: str, *, promoted_only: bool = False) -> Scope:
    """The clients and classes that are excluded. No request for records is read."""
    query = _in_force(model_name).where(Exclusion.records.is_(None)).order_by(None)
    if promoted_only:
        query = query.where(Exclusion.promoted_checkpoint_id.is_not(None))
    names = set(db.scalars(query.with_only_columns(Exclusion.client).distinct()))
    of_classes = db.scalars(query.where(Exclusion.client.is_(None))) if None in names else ()
    return Scope(clients=frozenset(filter(None, names))) | combined(of_classes)


def index_people(db: Session, request_id: str, names: Collection[str]) -> None:
    db.execute(insert(NamedPerson), [{"name": name, "request_id": request_id} for name in names])


def naming_people(db: Session, model_name: str, names: Collection[str]) -> list[Exclusion]:
    found = select(NamedPerson.request_id).where(NamedPerson.name.in_(names))
    if not (request_ids := set(db.scalars(found))):
        return []
    return list(db.scalars(_in_force(model_name).where(Exclusion.request_id.in_(request_ids))))


def combined(exclusions: Iterable[Exclusion]) -> Scope:
    return Scope.union(exclusion.scope for exclusion in exclusions)


def excluded_clients(db: Session, model_name: str) -> dict[str, str]:
    """Each with a request that excludes it."""
    whole = _in_force(model_name).where(Exclusion.client.is_not(None), Exclusion.records.is_(None))
    return {str(row.client): row.request_id for row in db.scalars(whole)}


def request_holding_training(db: Session, model_name: str) -> str | None:
    holding = _in_force(model_name).filter_by(holds_training=True, promoted_checkpoint_id=None)
    return db.scalar(holding.with_only_columns(Exclusion.request_id).limit(1))


def check_training_allowed(db: Session, model_name: str, names: Collection[str]) -> None:
    barred = excluded_clients(db, model_name)
    if gone := sorted(barred.keys() & set(names)):
        raise ConflictError(
            "forgotten-client",
            f"Client {listed(gone)} is excluded by request {barred[gone[0]]}, so a model "
            "trained with it cannot be recorded. Train without it, or readmit it.",
        )
    if holder := request_holding_training(db, model_name):
        raise ConflictError(
            "training-held",
            f'Training of "{model_name}" is held until request {holder} is promoted or cancelled.',
        )


def check_no_purge_is_unfinished(db: Session, model_name: str) -> None:
    """What was stored now would be in no inventory, and the receipt would be silent on it."""
    begun = select(Exclusion.request_id).filter_by(model_name=model_name, purge="begun")
    if request_id := db.scalar(begun.limit(1)):
        raise ConflictError(
            "purge-unfinished",
            f"The purge of request {request_id} has not finished. If it was interrupted, purge "
            "again. Nothing was stored.",
        )


def bind(exclusion: Exclusion, found: Binding, known: Bound | None = None) -> None:
    """`known` are the marks of records that the site may have deleted since an earlier request."""
    if not exclusion.records or not exclusion.unbound:
        return
    marks = ChainMap(found.marks, known or {})
    if not exclusion.names_people:
        exclusion.records = {n: own or marks.get(n) for n, own in exclusion.records.items()}
    elif found.has_subjects:
        exclusion.records = {name: marks.get(name, []) for name in exclusion.records}
        exclusion.matched = sum(found.counts.values())


def rule_out(cancelled: Exclusion, unmatched: Collection[str]) -> None:
    """Mistyped ids kept nothing out of any result, so no result has to be made again for them."""
    if names := set(cancelled.unbound).intersection(unmatched):
        records = (cancelled.records or {}).items()
        cancelled.records = {name: [] if name in names else marks for name, marks in records}


def restore(cancelled: Exclusion) -> None:
    cancelled.lifted, cancelled.since = None, now()
    if cancelled.records and not cancelled.names_people:  # its site is asked again
        cancelled.records = {name: marks or None for name, marks in cancelled.records.items()}


def marks_known(exclusions: Iterable[Exclusion], client: str) -> Bound:
    """From earlier requests, for records that their site may have deleted since."""
    return {
        name: marks or [name]
        for exclusion in exclusions
        if exclusion.client == client
        for name, marks in (exclusion.records or {}).items()
        if marks or (marks is None and exclusion.promoted_checkpoint_id)
    }


def digest(selection: Selection) -> str:
    return json_sha256([selection.everything, sorted(selection.marks), sorted(selection.classes)])


def is_acknowledged(exclusion: Exclusion, members: Sequence[Client]) -> bool:
    """Whether each of these clients that it concerns has said that it keeps the data out."""
    concerned = (member for member in members if exclusion.client in {None, member.name})
    return all(exclusion.id in member.acknowledged for member in concerned)


def readmit(db: Session, model_name: str, client: str, actor: str, reason: Note) -> None:
    """Let a forgotten client train again."""
    pseudonyms = clients.pseudonyms(db, model_name, [client])
    barring = [row for row in in_force(db, model_name, client) if row.scope.clients]
    if unfinished := [row.request_id for row in barring if row.purge != "done"]:
        # Old and new history would mix, and the purge could not tell them apart.
        raise ConflictError(
            "erasure-unfinished",
            f'Client "{client}" is still being forgotten. Purge or cancel {unfinished[0]} first.',
        )
    for exclusion in barring:
        exclusion.lifted = "readmitted"
    if barring:
        log.record(
            db, actor, "client.readmitted", model=model_name, clients=pseudonyms, note=reason
        )

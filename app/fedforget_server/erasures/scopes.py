"""Turning what a request names into a scope, or saying what does not exist."""

from typing import Any

from sqlalchemy.orm import Session

from fedforget.protocol.api.requests import UnlearnRequestIn
from fedforget.protocol.scope import Scope, hash_record_id
from fedforget.protocol.spec import listed
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import InvalidError
from fedforget_server.erasures.planning import Plan
from fedforget_server.registry import clients
from fedforget_server.registry.record_files import RecordsFile
from fedforget_server.registry.tables.models import Model

FEWEST_CLASSES = 2


def named(db: Session, model: Model, body: UnlearnRequestIn) -> tuple[Scope, dict[str, Any]]:
    """The scope, and the same in the user's words, in the one form that the report commits to."""
    words: dict[str, Any] = {"model": model.name, "granularity": body.granularity}
    if body.clients:
        names = sorted(set(body.clients))
        clients.require(db, model.name, names)
        return Scope(clients=frozenset(names)), {**words, "clients": names}
    if body.client and body.ids:
        clients.require(db, model.name, [body.client])
        ids = sorted({str(record_id) for record_id in body.ids})
        hashes = frozenset(hash_record_id(model.id_key, record_id) for record_id in ids)
        return Scope(records={body.client: hashes}), {**words, "client": body.client, "ids": ids}
    indices = frozenset(_class_index(model, label) for label in body.classes or ())
    return Scope(classes=indices), {**words, "classes": [model.classes[i] for i in sorted(indices)]}


def _class_index(model: Model, label: str | int) -> int:
    """A name comes first. Text that is no name can be an index, as a command line gives it."""
    if label in model.classes:
        return model.classes.index(str(label))
    if str(label) in map(str, range(len(model.classes))):
        return int(label)
    raise InvalidError(
        "unknown-class",
        f'Model "{model.name}" has no class "{label}". Give one of {listed(model.classes)}, '
        f"or an index from 0 to {len(model.classes) - 1}.",
    )


def check_something_remains(plan: Plan) -> None:
    if not plan.retained:
        raise InvalidError(
            "nothing-left",
            f'This would forget every client of "{plan.model.name}", and leave nothing to keep. '
            "Stop using the model instead.",
        )
    if len(plan.model.classes) - len(plan.exclude.classes) < FEWEST_CLASSES:
        raise InvalidError(
            "nothing-left",
            f'This would leave "{plan.model.name}" fewer than two classes to tell apart.',
        )


def check_ids_exist(backend: Backend, plan: Plan, body: UnlearnRequestIn, known: Scope) -> None:
    """For a hosted site. A remote one is asked when the job starts.

    Records in `known` were named by earlier requests, and may have been deleted since.
    """
    dataset = plan.hosted.get(body.client or "")
    if dataset is None:
        return
    with backend.blobs.workspace(plan.model.name) as space, space.open(dataset.blob) as path:
        held = set(RecordsFile(path).ids)
    gone = known.at(dataset.name).records
    unknown = [
        record_id
        for record_id in map(str, body.ids or ())
        if record_id not in held and hash_record_id(plan.model.id_key, record_id) not in gone
    ]
    if unknown:
        raise InvalidError(
            "unknown-ids",
            f'Client "{dataset.name}" has no record {listed(unknown, 100)}. Nothing was accepted.',
        )

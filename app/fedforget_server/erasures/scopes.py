"""Turning what a request names into a scope, or saying what does not exist."""

from functools import partial
from typing import Any

from sqlalchemy.orm import Session

from fedforget.protocol.api.requests import UnlearnRequestIn
from fedforget.protocol.scope import hash_record_id
from fedforget.protocol.spec import listed
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import InvalidError
from fedforget_server.erasures import people
from fedforget_server.erasures.planning import Plan
from fedforget_server.registry import clients, datasets, exclusions
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Model
from fedforget_server.sites.orders import remote_clients

FEWEST_CLASSES = 2


def in_words(db: Session, model: Model, body: UnlearnRequestIn) -> dict[str, Any]:
    """What is asked for, in the one form that the report commits to."""
    words: dict[str, Any] = {"model": model.name, "granularity": body.granularity}
    if body.clients:
        clients.require(db, model.name, sorted(set(body.clients)))
        return {**words, "clients": sorted(set(body.clients))}
    if body.subjects:
        narrowed = (
            {"client": clients.require(db, model.name, [body.client])[0].name}
            if body.client
            else {}
        )
        return {**words, **narrowed, "subjects": sorted(set(map(str, body.subjects)))}
    if body.client and body.ids:
        clients.require(db, model.name, [body.client])
        return {**words, "client": body.client, "ids": sorted(set(map(str, body.ids)))}
    if not model.spec.has_classes:
        raise InvalidError(
            "no-classes",
            f'Model "{model.name}" is for {model.spec.task}, where a record is not of one class. '
            "Name the clients, people or records to forget.",
        )
    indices = {_class_index(model, label) for label in body.classes or ()}
    return {**words, "classes": [model.classes[index] for index in sorted(indices)]}


def exclusions_for(
    backend: Backend, indexes: datasets.Indexes, model: Model, words: dict[str, Any]
) -> list[Exclusion]:
    """Not yet stored. It may read a data set, so it runs outside the write lock."""
    new = partial(Exclusion, model_name=model.name, classes=[])
    if "subjects" in words:
        return people.exclusions_for(backend, indexes, model, words)
    if "ids" in words:
        return [new(client=words["client"], records=_records(backend, indexes, model, words))]
    if "classes" in words:
        return [new(classes=[model.classes.index(name) for name in words["classes"]])]
    return [new(client=name) for name in words["clients"]]


def _records(
    backend: Backend, indexes: datasets.Indexes, model: Model, words: dict[str, Any]
) -> dict[str, list[str] | None]:
    """A hosted site's are found at once. A remote one is asked when the job starts."""
    client, ids = words["client"], {hash_record_id(model.id_key, i): i for i in words["ids"]}
    with backend.read() as db:
        dataset = datasets.by_name(db, model.name, "client").get(client)
        has_an_agent = client in remote_clients(db, model.name)
    if dataset is None and has_an_agent:
        return dict.fromkeys(ids)
    found = indexes.of(model, dataset).bind(ids) if dataset else {}
    if found.keys() != ids.keys():  # a purge may have removed them
        with backend.read() as db:
            earlier = exclusions.in_force(db, model.name, client)
        found = exclusions.marks_known(earlier, client) | found
    if dataset is None:
        return {name: found.get(name) for name in ids}
    if unknown := [record_id for name, record_id in ids.items() if name not in found]:
        raise InvalidError(
            "unknown-ids",
            f'Client "{client}" has no record {listed(unknown, 100)}. Nothing was accepted.',
        )
    return {name: found[name] for name in ids}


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
    if (
        plan.exclude.classes
        and len(plan.model.classes) - len(plan.exclude.classes) < FEWEST_CLASSES
    ):
        raise InvalidError(
            "nothing-left",
            f'This would leave "{plan.model.name}" fewer than two classes to tell apart.',
        )

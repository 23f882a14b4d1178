"""A model's clients. One comes to exist with its first round, data set or site token."""

from collections.abc import Collection

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.spec import listed
from fedforget_server.core.problems import NotFoundError
from fedforget_server.registry.tables.models import Client


def of_model(db: Session, model_name: str) -> dict[str, Client]:
    rows = db.scalars(select(Client).filter_by(model_name=model_name).order_by(Client.position))
    return {client.name: client for client in rows}


def _named(db: Session, model_name: str, names: Collection[str]) -> dict[str, Client]:
    query = select(Client).filter_by(model_name=model_name).where(Client.name.in_(names))
    return {client.name: client for client in db.scalars(query)}


def require(db: Session, model_name: str, names: Collection[str]) -> list[Client]:
    found = _named(db, model_name, names)
    if unknown := [name for name in names if name not in found]:
        raise NotFoundError(
            "unknown-client",
            f'Model "{model_name}" has no client {listed(unknown)}. '
            f"Its clients are {listed(list(of_model(db, model_name))) or 'none so far'}.",
        )
    return [found[name] for name in names]


def pseudonyms(db: Session, model_name: str, names: Collection[str]) -> list[str]:
    return [client.pseudonym for client in require(db, model_name, names)]


def enrol(db: Session, model_name: str, names: Collection[str]) -> list[Client]:
    known = _named(db, model_name, names)
    db.add_all(Client(model_name=model_name, name=name) for name in names if name not in known)
    return require(db, model_name, names)

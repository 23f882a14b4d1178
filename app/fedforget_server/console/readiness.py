"""Whether a model has what an erasure with a conclusive verdict needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from sqlalchemy.orm import Session

from fedforget.protocol.api.models import ModelOut
from fedforget.protocol.spec import listed
from fedforget_server.console.wording import count_of
from fedforget_server.core.database import now
from fedforget_server.registry import clients, datasets
from fedforget_server.registry.tables.models import Client
from fedforget_server.sites.orders import remote_clients

ONLINE_WITHIN = timedelta(seconds=30)


@dataclass(frozen=True)
class Need:
    name: str
    is_met: bool
    finding: str


def needs_of(db: Session, model: ModelOut) -> list[Need]:
    holdout = datasets.by_name(db, model.name, "holdout").get(datasets.HOLDOUT)
    has_weights = model.head_checkpoint_id is not None
    return [
        Need("Weights", has_weights, "Uploaded." if has_weights else "Upload the initial ones."),
        Need(
            "Training history",
            model.rounds > 0,
            f"{count_of(model.rounds, 'round')} recorded.",
        ),
        *_sites(db, model),
        Need(
            "Hold-out",
            holdout is not None,
            f"{count_of(holdout.records, 'record')}."
            if holdout
            else "There is none. Upload records that no client trains on, for the audit to use.",
        ),
    ]


def _sites(db: Session, model: ModelOut) -> Iterator[Need]:
    known = clients.of_model(db, model.name)
    staying = known.keys() - set(model.excluded_clients)
    hosted = staying & datasets.by_name(db, model.name, "client").keys()
    remote = staying & remote_clients(db, model.name) - hosted
    if len(staying) < 2:
        yield Need(
            "Sites", False, f"{count_of(len(staying), 'client')} not excluded, of two needed."
        )
    elif lacking := sorted(staying - hosted - remote):
        yield Need("Sites", False, f"No uploaded records and no agent for {listed(lacking)}.")
    else:
        yield Need("Sites", True, f"{len(hosted)} hosted, {len(remote)} remote.")
    if offline := sorted(name for name in remote if not _is_online(known[name])):
        yield Need("Agents online", False, f"Not heard from lately: {listed(offline)}.")
    elif remote:
        yield Need("Agents online", True, f"{len(remote)} of {len(remote)}.")


def _is_online(client: Client) -> bool:
    return client.agent_seen_at is not None and now() - client.agent_seen_at < ONLINE_WITHIN

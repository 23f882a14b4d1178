"""What a request's job starts from, what it has to remove, and what it has to work with."""

from dataclasses import dataclass

from sqlalchemy.orm import Session

from fedforget.protocol.parameters import Method
from fedforget.protocol.scope import Scope
from fedforget_server.erasures import standing
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import clients, datasets, history
from fedforget_server.registry.checkpoints import get_checkpoint, get_head
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.datasets import Dataset
from fedforget_server.registry.tables.models import Client, Model
from fedforget_server.registry.tables.rounds import ClientSums, Round, SumsSegment
from fedforget_server.sites.orders import remote_clients


@dataclass(frozen=True)
class Plan:
    model: Model
    start: Checkpoint
    forget: Scope  # this request's data, and that of earlier ones that `start` still holds
    exclude: Scope  # everything that any request names: no site trains on it
    also_forgets: list[str]  # those earlier requests
    clients: dict[str, Client]
    rounds: list[Round]
    stretch: SumsSegment | None
    sums: dict[str, ClientSums]  # of the clients to forget
    hosted: dict[str, Dataset]
    remote: set[str]
    holdout: Dataset | None

    @property
    def sites(self) -> set[str]:
        return self.hosted.keys() | self.remote

    @property
    def members(self) -> set[str]:
        """The clients that trained. Where rounds do not say who did, all that are known."""
        trained = {name for name, client in self.clients.items() if client.rounds}
        return (
            trained if trained and all(past.clients for past in self.rounds) else set(self.clients)
        )

    @property
    def retained(self) -> set[str]:
        return self.members - self.exclude.clients


def plan(
    db: Session, model: Model, scope: Scope, method: Method, position: int | None = None
) -> Plan:
    """For the request at `position`, or for one that is yet to be accepted."""
    in_force = standing.requests_in_force(db, model.name)
    earlier = [r for r in in_force if position is None or r.position < position]
    # A checkpoint made elsewhere builds on no earlier result, so it is audited for those too.
    start = _starting_point(db, model, scope, [] if method == "external" else earlier)
    if method == "conda" and not history.client_sums(db, start.stretch_id, scope.clients):
        start = get_head(db, model)  # a retrained result has no history, but the head may
    outstanding = [request for request in earlier if request.id not in start.forgets]
    forget = scope | standing.combined_scope(outstanding)
    return Plan(
        model=model,
        start=start,
        forget=forget,
        exclude=scope | standing.combined_scope(in_force),
        also_forgets=[request.id for request in outstanding],
        clients=clients.of_model(db, model.name),
        rounds=history.live_rounds(db, model.name),
        stretch=history.get_segment(db, start.stretch_id),
        sums=history.client_sums(db, start.stretch_id, forget.clients),
        hosted=datasets.by_name(db, model.name, "client"),
        remote=remote_clients(db, model.name),
        holdout=datasets.by_name(db, model.name, "holdout").get(datasets.HOLDOUT),
    )


def _starting_point(
    db: Session, model: Model, scope: Scope, earlier: list[UnlearnRequest]
) -> Checkpoint:
    """The newest sound result that is waiting to be promoted, or else the head.

    A result that already dealt with some of this data is passed over, so that a second try at the
    same data is measured against the model that learned it.
    """
    head = get_head(db, model)
    pending = [request for request in earlier if request.promoted_at is None]
    rivals = {request.id for request in pending if request.scope.overlaps(scope)}
    usable = {request.id for request in pending} - rivals | set(head.forgets)
    for job in (request.job for request in reversed(pending)):
        if job.checkpoint_id is None or job.verdict == "failed":
            continue
        result = get_checkpoint(db, job.checkpoint_id)
        is_current = result.last_round == head.last_round and not result.purged
        if is_current and set(head.forgets) <= set(result.forgets) <= usable:
            return result
    return head

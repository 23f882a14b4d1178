"""What a job starts from, what it has to remove, and what it has to work with."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from sqlalchemy.orm import Session

from fedforget.protocol.parameters import Method, sites_needed
from fedforget.protocol.provenance import exposure
from fedforget.protocol.scope import Scope
from fedforget_server.erasures import lookup, people
from fedforget_server.erasures.promotion import jobs_behind, obstacle
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import clients, datasets, exclusions, history
from fedforget_server.registry.checkpoints import get_checkpoint, get_head
from fedforget_server.registry.provenance import Lineage
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.datasets import Dataset
from fedforget_server.registry.tables.exclusions import Exclusion
from fedforget_server.registry.tables.models import Client, Model
from fedforget_server.registry.tables.rounds import ClientSums, Round, SumsSegment
from fedforget_server.sites.orders import remote_clients

PENDING_RESULTS_TRIED = 3


@dataclass(frozen=True)
class Plan:
    model: Model
    original: Checkpoint  # what the result is to replace, and is measured against
    forget: Scope  # the batch's data, and that of the earlier requests that go with it
    exclude: Scope  # everything that any request names: no site trains on it
    clients: dict[str, Client]
    rounds: list[Round]
    hosted: dict[str, Dataset]
    remote: set[str]
    holdout: Dataset | None
    erased: Scope = field(default_factory=Scope)  # what is already out of the original
    # What not even an ascent may touch: that, and what a promoted result never saw. The original
    # only *may* have learned the latter since, and an ascent would put it there for certain.
    untouchable: Scope = field(default_factory=Scope)
    also_forgets: list[str] = field(default_factory=list)  # those earlier requests
    exclusions: list[Exclusion] = field(default_factory=list)  # in force
    segment: SumsSegment | None = None
    sums: dict[str, ClientSums] = field(default_factory=dict)  # of the clients to forget

    @property
    def sites(self) -> set[str]:
        return self.hosted.keys() | self.remote

    @property
    def members(self) -> set[str]:
        return _members(self.clients, self.rounds)

    @property
    def retained(self) -> set[str]:
        return self.members - self.exclude.clients

    @property
    def is_done_already(self) -> bool:
        """Whether an earlier request's result has dealt with all of this data."""
        return bool(self.forget) and not self.forget - self.erased

    def retrains(self, method: Method, quorum: float) -> bool:
        """Whether the method will make new weights, and not edit the original."""
        has_quorum = len(self.retained & self.sites) >= sites_needed(quorum, len(self.retained))
        return method in {"retrain", "pipeline"} or (method == "auto" and has_quorum)


def _members(known: dict[str, Client], rounds: list[Round]) -> set[str]:
    """The clients that trained. Where rounds do not say who did, all that are known."""
    trained = {name for name, client in known.items() if client.rounds}
    return trained if trained and all(past.clients for past in rounds) else set(known)


def outline(db: Session, model: Model, scope: Scope, head_id: str | None = None) -> Plan:
    """The plan without other requests' records, which a retraining's preflight does not need.

    So it costs the same however many requests there are. `head_id` is the head as it was when a
    pipeline's run began.
    """
    head = get_checkpoint(db, head_id) if head_id else get_head(db, model)
    rounds = history.live_rounds(db, model.name)
    return Plan(
        model=model,
        original=head,
        forget=scope,
        exclude=scope | exclusions.whole(db, model.name),
        clients=clients.of_model(db, model.name),
        rounds=[past for past in rounds if not head_id or past.position <= head.last_round],
        hosted=datasets.by_name(db, model.name, "client"),
        remote=remote_clients(db, model.name),
        holdout=datasets.by_name(db, model.name, "holdout").get(datasets.HOLDOUT),
    )


def plan(
    db: Session,
    model: Model,
    scope: Scope,
    method: Method,
    quorum: float,
    batch: Sequence[UnlearnRequest] = (),
    head_id: str | None = None,
) -> Plan:
    """For a batch whose data is `scope`; or, with none, for a request not yet accepted."""
    lineage, rough = Lineage(db, model), outline(db, model, scope, head_id)
    head, own = rough.original, {request.id for request in batch}
    last = max((request.position for request in batch), default=math.inf)
    # Ids that no site has matched may be mistyped, so no other request's verdict speaks for them.
    unchecked = {row.request_id for row in lineage.in_force if row.unbound}
    unchecked |= people.requests_with_strangers(lineage.in_force)
    earlier = [
        request
        for request in lookup.unpromoted(db, model.name)
        if request.position < last and request.id not in own and request.id not in unchecked
    ]
    original, done = head, set[str]()
    is_edit = method != "external" and not rough.retrains(method, quorum)
    pending = _pending_result(db, lineage, head, scope, earlier) if is_edit else None
    # A retrained result has no history for ConDa to read, but the head may.
    if pending and (
        method == "fedcare" or history.client_sums(db, pending[0].stretch_id, scope.clients)
    ):
        original, done = pending
    outstanding = [request.id for request in earlier if request.id not in done]
    going = set(outstanding)
    forget = scope | lineage.scope(row.id for row in lineage.in_force if row.request_id in going)
    # A site's word is not enough here: whoever asks again may know that it trained on the data.
    strict = Lineage(db, model, trust_acknowledgements=False)
    dealt_with = [r for r in lineage.in_force if r.promoted_checkpoint_id or r.request_id in done]
    provenance = strict.of(original.id) if dealt_with else ()
    erased = {r.id for r in dealt_with if exposure(provenance, r.scope) != "present"}
    unlearned_exactly = {
        r.id
        for r in dealt_with
        if r.id not in erased
        and r.promoted_checkpoint_id
        and lineage.exposure(r.promoted_checkpoint_id, r.scope) == "never"
    }
    return replace(
        rough,
        original=original,
        forget=forget,
        exclude=scope | lineage.scope(row.id for row in lineage.in_force),
        erased=lineage.scope(erased),
        untouchable=lineage.scope(erased | unlearned_exactly),
        also_forgets=outstanding,
        exclusions=lineage.in_force,
        segment=history.get_segment(db, original.stretch_id),
        sums=history.client_sums(db, original.stretch_id, forget.clients),
    )


def _pending_result(
    db: Session, lineage: Lineage, head: Checkpoint, scope: Scope, earlier: list[UnlearnRequest]
) -> tuple[Checkpoint, set[str]] | None:
    """The newest sound result that waits to be promoted, and the requests that it carries out.

    One that already dealt with some of this data is passed over, so that a second try at the same
    data is measured against the model that learned it.
    """
    jobs = [r.job for r in reversed(earlier) if r.job.checkpoint_id and r.job.verdict != "failed"]
    for job in list(dict.fromkeys(jobs))[:PENDING_RESULTS_TRIED]:
        result = get_checkpoint(db, job.checkpoint_id or "")
        if result.last_round != head.last_round or obstacle(db, lineage, result, head):
            continue
        utility = (job.work or {})["utility"]
        if utility and utility["outcome"] == "unclear":  # it would be no fair yardstick
            continue
        done = jobs_behind(db, lineage, result)
        theirs = lineage.scope(row.id for row in lineage.in_force if row.request_id in done)
        if not theirs.overlaps(scope) and lineage.exposure(result.id, scope) == "present":
            return result, set(done)
    return None

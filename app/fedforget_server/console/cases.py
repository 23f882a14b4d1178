"""All that the page of one request says, and its letter."""

from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, select
from sqlalchemy.orm import Session

from fedforget.evidence import statements
from fedforget.protocol.api.requests import FINISHED, PromoteIn, Promotion, Purge, UnlearnRequestOut
from fedforget_server.access.callers import Caller
from fedforget_server.access.tables import Token
from fedforget_server.console import wording
from fedforget_server.console.events import Entry, entries_of
from fedforget_server.console.rows import Row, rows_of
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError
from fedforget_server.erasures import lifecycle, people, promotion
from fedforget_server.erasures.lookup import get_request, present, visible_to
from fedforget_server.erasures.receipts import ON_THE_HEADS_LINE, SPARED_UPLOADS
from fedforget_server.erasures.tables.jobs import PipelineRun
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log.tables import Event
from fedforget_server.registry import exclusions
from fedforget_server.registry.checkpoints import get_checkpoint
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.models import Client

LINKS_SHOWN = 20
LEFT_TO_THE_LOG = ("report.downloaded", "evidence.downloaded", "run.round-committed")


@dataclass(frozen=True)
class Prospect:
    """What promoting the result would do now; or else the `obstacle` to it."""

    promotion: Promotion | None = None
    needs_override: bool = False
    obstacle: str | None = None


@dataclass(frozen=True)
class Case:
    row: Row
    request: UnlearnRequestOut
    report: dict[str, Any] | None
    has_checkpoint: bool
    has_begun_purge: bool
    purge: Purge | None  # once it has ended
    history: list[Entry]  # newest first
    absent_sites: list[str]
    unanswered_sites: list[str]  # that keep a person's case open
    sites_without_records: int  # of a person, by their own answer
    rounds: tuple[int, int] | None  # done and due, while the pipeline is waited for
    behind: Row | None  # the request whose pipeline this one has to wait for
    has_personal_tensors: bool
    readmitted: list[str]
    same_data: list[Row]
    same_reference: list[Row]
    holds: list[Row]  # any of the model's stops its purges
    prospect: Prospect | None

    @property
    def is_live(self) -> bool:
        return self.request.state not in FINISHED

    @property
    def was_retrained_elsewhere(self) -> bool:
        return any(step["step"] == "pipeline" for step in (self.report or {}).get("steps", ()))

    @property
    def may_remain(self) -> bool:
        """Whether the purge left weights that the data may have gone into, unedited."""
        remains = {remainder.what for remainder in self.purge.remains} if self.purge else set()
        return not remains.isdisjoint({ON_THE_HEADS_LINE["present"][0], SPARED_UPLOADS})

    def latest(self, *actions: str) -> Entry | None:
        return next((entry for entry in self.history if entry.event.action in actions), None)

    @property
    def override(self) -> Entry | None:
        promoted = self.latest("request.promoted")
        return promoted if promoted and promoted.event.details.get("overridden") else None

    @property
    def refusal(self) -> Entry | None:
        """Of this result's promotion, for as long as it waits."""
        last = self.latest("request.promotion-refused", "request.retried")
        is_refusal = last and last.event.action == "request.promotion-refused"
        return last if is_refusal and self.prospect else None


def case_of(backend: Backend, request_id: str, caller: Caller) -> Case:
    with backend.read() as db:
        request = get_request(db, request_id, caller)
        job = request.job
        report = statements.read(request.report.envelope).predicate if request.report else None
        own = select(Event).where(Event.request == request.id, Event.action.not_in(LEFT_TO_THE_LOG))
        absent = select(Client.name).where(
            Client.pseudonym.in_(report["sites"]["absent"] if report else ())
        )

        def linked(*conditions: ColumnElement[bool]) -> list[Row]:
            query = visible_to(caller).where(*conditions).order_by(UnlearnRequest.position.desc())
            return rows_of(db, db.scalars(query.limit(LINKS_SHOWN)).all())

        others = UnlearnRequest.id != request.id
        of_the_model = UnlearnRequest.model_name == request.model_name
        same_data = UnlearnRequest.scope_digest == request.scope_digest
        same_reference = UnlearnRequest.reference == request.reference
        result = get_checkpoint(db, job.checkpoint_id) if job.checkpoint_id else None
        awaits_promotion = report and not (request.cancelled or request.promoted_at)
        run = db.get(PipelineRun, job.id) if job.is_parked else None
        is_in_line = job.state == "queued" and not job.starts_at
        ahead = is_in_line and lifecycle.request_waiting_for_a_run(db, job.model_name)
        return Case(
            row=rows_of(db, [request])[0],
            request=present(backend, db, caller, request),
            report=report,
            has_checkpoint=bool(result and not result.purged),
            has_begun_purge=request.purge_record is not None,
            purge=Purge.model_validate(request.purge_record) if request.purged_at else None,
            history=entries_of(backend, db, db.scalars(own.order_by(Event.seq.desc())).all()),
            absent_sites=list(db.scalars(absent.order_by(Client.name))),
            unanswered_sites=_unanswered(db, request),
            sites_without_records=sum(row.matched == 0 for row in request.exclusions),
            rounds=(run.rounds_done, run.rounds_due) if run else None,
            behind=linked(UnlearnRequest.id == ahead)[0] if ahead else None,
            has_personal_tensors=get_model(db, request.model_name).spec.has_personal_tensors,
            readmitted=[str(e.client) for e in request.exclusions if e.lifted == "readmitted"],
            same_data=linked(others, of_the_model, same_data),
            same_reference=linked(others, same_reference) if request.reference else [],
            holds=linked(of_the_model, UnlearnRequest.legal_hold.is_(True)),
            prospect=_prospect(backend, db, request, caller) if awaits_promotion else None,
        )


def _unanswered(db: Session, request: UnlearnRequest) -> list[str]:
    if not request.subject_count or request.cancelled:
        return []
    return people.unanswered(request.exclusions, exclusions.whole(db, request.model_name).clients)


def names_of_recipients(backend: Backend, purge: Purge | None) -> dict[str, str]:
    """A receipt has tokens' ids and sites' pseudonyms. Whoever has to tell them needs names."""
    if purge is None:
        return {}
    actors = {recipient.actor for recipient in purge.recipients}
    with backend.read() as db:
        tokens = db.scalars(select(Token).where(Token.id.in_(actors), Token.label.is_not(None)))
        sites = db.scalars(select(Client).where(Client.pseudonym.in_(actors)))
        return {token.id: f"{token.label} ({token.role})" for token in tokens} | {
            site.pseudonym: f"{site.name} (site)" for site in sites
        }


def _prospect(backend: Backend, db: Session, request: UnlearnRequest, caller: Caller) -> Prospect:
    def try_out(override_reason: str | None) -> Promotion:
        body = PromoteIn(dry_run=True, set_aside_rounds=True, override_reason=override_reason)
        return promotion.switch(backend, db, request, body, caller.id)

    try:
        overridden = try_out("a dry run")
    except ConflictError as refusal:
        return Prospect(obstacle=wording.on_screen(str(refusal)))
    try:
        return Prospect(try_out(None))
    except ConflictError:
        return Prospect(overridden, needs_override=True)

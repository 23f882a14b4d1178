"""The log's events, as a person reads them."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.log import EventWithNote
from fedforget.protocol.intervals import in_words
from fedforget_server.access.tables import Token
from fedforget_server.api import log_search
from fedforget_server.core.backend import Backend
from fedforget_server.erasures.reports.words import count_of
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.log.tables import Event

ACTIONS = {
    "request.accepted": "Request filed",
    "request.extended": "Deadline extended",
    "request.legal-hold-set": "Legal hold set",
    "request.legal-hold-released": "Legal hold released",
    "request.cancelled": "Request cancelled",
    "request.retried": "Request run again",
    "request.expedited": "Marked urgent",
    "request.promoted": "Result promoted",
    "request.promotion-refused": "Promotion refused",
    "request.purge-started": "Purge begun",
    "request.purged": "Purge finished",
    "request.relearned": "Data found in the model again",
    "job.started": "Job started",
    "job.succeeded": "Result audited",
    "job.failed": "Job failed",
    "run.round-committed": "Pipeline's round recorded",
    "run.finished": "Pipeline's run finished",
    "report.downloaded": "Report read",
    "evidence.downloaded": "Evidence downloaded",
    "checkpoint.uploaded": "Checkpoint uploaded",
    "checkpoint.downloaded": "Checkpoint downloaded",
    "model.registered": "Model registered",
    "model.declared": "Declarations set",
    "model.check-started": "Drill begun",
    "model.checked": "Drill ended",
    "model.retention-set": "Retention set",
    "model.schedule-set": "Schedule set",
    "model.watch-failed": "Check for relearning failed",
    "round.committed": "Round recorded",
    "round.base-trusted": "A round's start taken on trust",
    "dataset.uploaded": "Records uploaded",
    "client.readmitted": "Client readmitted",
    "site.engaged": "Weights sent to sites",
    "site.acknowledged": "Exclusions acknowledged",
    "token.issued": "Token issued",
    "token.revoked": "Token revoked",
    "key.created": "Signing key made",
    "log.exported": "Log exported",
    "webhook.added": "Webhook added",
    "webhook.disabled": "Webhook disabled",
    "webhook.removed": "Webhook removed",
}
CAUSES = {
    "training-went-on": "rounds were recorded after the job began",
    "not-passed": "a result that it builds on did not pass",
    "sites-unanswered": "a site had not said whether it has the person's records",
    "overtaken": "it would undo another erasure",
    "lacks-cancelled-data": "it lacks the data of a request that was cancelled",
    "declaration-withdrawn": "it rests on a declaration that was withdrawn",
}


@dataclass(frozen=True)
class Entry:
    event: EventWithNote
    who: str  # the token's label, or else the actor as the log has it
    role: str | None
    reference: str | None

    @property
    def what(self) -> str:
        return ACTIONS.get(log_search.action_of(self.event), self.event.action)

    @property
    def detail(self) -> str:
        details = self.event.details
        match self.event.action:
            case "request.accepted" | "request.extended":
                return f"due {details['due_on']}"
            case "job.succeeded":
                return str(details["verdict"])
            case "request.promotion-refused":
                return CAUSES.get(details["cause"], str(details["cause"]))
            case "request.promoted":
                aside = details.get("rounds_set_aside")
                parts = ["by override"] if details.get("overridden") else []
                parts += [f"{count_of(aside, 'round')} set aside"] if aside else []
                return ", ".join(parts)
            case "round.committed" | "round.base-trusted":
                return f"round {details['number']}"
            case "run.round-committed":
                trust = ", its start taken on trust" if details["base_trusted"] else ""
                return f"round {details['number']}{trust}"
            case "run.finished":
                return f"{details['rounds']} of {count_of(details['due'], 'round')}"
            case "model.schedule-set":
                seconds = details["every_seconds"]
                return f"every {in_words(seconds)}" if seconds else "none"
            case "model.checked":
                return "no problem found" if details["ready"] else "a problem found"
            case "token.issued" | "token.revoked":
                return ", ".join(details[name] for name in ("role", "token") if name in details)
        return ""


def entries_of(backend: Backend, db: Session, events: Sequence[Event]) -> list[Entry]:
    actors = select(Token).where(Token.id.in_({event.actor for event in events}))
    tokens = {token.id: token for token in db.scalars(actors)}
    named = select(UnlearnRequest.id, UnlearnRequest.reference).where(
        UnlearnRequest.id.in_({event.request for event in events})
    )
    references = {row.id: row.reference for row in db.execute(named)}
    entries = []
    for event in log_search.with_notes(backend, db, events):
        token = tokens.get(event.actor)
        who, role = (token.label or token.id, token.role) if token else (event.actor, None)
        entries.append(Entry(event, who, role, references.get(event.request)))
    return entries

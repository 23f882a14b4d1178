"""One request's events, signed together with the head of the log that they were taken from."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from fedforget.errors import VerificationError
from fedforget.evidence import chain, statements
from fedforget.evidence.digests import json_sha256
from fedforget.evidence.statements import Statement

Stage = Literal["open", "cancelled", "promoted", "purged", "relearned"]
Envelopes = Mapping[str, Mapping[str, Any]]  # by the name of each one's file

# A report's verdict is about a checkpoint. These say what became of that checkpoint.
STAGES: dict[Stage, str] = {
    "open": "no result of the request had been promoted",
    "cancelled": "the request was cancelled, and no result of it had been promoted",
    "promoted": "its result was promoted, and the purge was not finished",
    "purged": "its result was promoted, and the purge was finished",
    "relearned": "its result was promoted, but the data had shown in the model again",
}


def statement(
    request_id: str,
    stage: Stage,
    *,
    events: Sequence[Mapping[str, Any]],
    documents: Envelopes,
    head: tuple[int, str],
    signed_at: str,
) -> Statement:
    claims = {
        "request": request_id,
        "stage": stage,
        "events": list(events),
        "documents": _digests(documents),
        "seq": head[0],
        "signed_at": signed_at,
    }
    return Statement(statements.LOG_EXTRACT, "audit-log", head[1], claims)


def _digests(documents: Envelopes) -> dict[str, str]:
    return {name: json_sha256(envelope["payload"]) for name, envelope in documents.items()}


def check_documents(extract: Statement, documents: Envelopes) -> None:
    """So that no report or receipt is taken out of a bundle, or swapped for another."""
    signed, given = extract.predicate["documents"], _digests(documents)
    for name in sorted({*signed, *given}):
        if signed.get(name) != given.get(name):
            raise VerificationError(f"The bundle's {name} was removed, added or replaced.")


def check_events(extract: Statement) -> None:
    for event in extract.predicate["events"]:
        if event["hash"] != chain.event_hash(event):
            raise VerificationError(f"Event {event['seq']} was edited: it does not match its hash.")


def compare(extract: Statement, anchors: Iterable[tuple[int, str]]) -> int:
    """Check (seq, hash) pairs that were signed earlier. Count those that it cannot speak for."""
    last = extract.predicate["seq"]
    known = {(last, extract.subject_sha256)}
    for event in extract.predicate["events"]:
        known |= {(event["seq"] - 1, event["previous"]), (event["seq"], event["hash"])}
    outside = 0
    for seq, signed_hash in anchors:
        if seq > last:
            raise VerificationError(
                f"The log was cut off: it ends at event {last}, but event {seq} was signed."
            )
        hashes = {known_hash for known_seq, known_hash in known if known_seq == seq}
        if hashes - {signed_hash}:
            raise VerificationError(f"The log was rewritten: event {seq} is not the one signed.")
        outside += not hashes
    return outside


def describe(extract: Statement) -> str:
    claims = extract.predicate
    return (
        f"The request's {len(claims['events'])} events are signed, as an extract of a log of "
        f"{claims['seq']}. At {claims['signed_at'][:19]}Z, {STAGES[claims['stage']]}."
    )

"""The audit log's hash chain."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from securesystemslib.signer import Key

from fedforget.errors import VerificationError
from fedforget.evidence import statements
from fedforget.evidence.digests import json_sha256
from fedforget.evidence.statements import Statement

GENESIS = "0" * 64


def event_hash(event: Mapping[str, Any]) -> str:
    return json_sha256({name: value for name, value in event.items() if name != "hash"})


def head_statement(seq: int, last_hash: str, signed_at: str) -> Statement:
    return Statement(
        statements.LOG_HEAD, "audit-log", last_hash, {"seq": seq, "signed_at": signed_at}
    )


def verify_export(
    lines: Iterable[bytes | str], keys: Sequence[Key], anchors: Iterable[tuple[int, str]] = ()
) -> int:
    """Check a JSON Lines export in one pass, and count its events.

    `anchors` are (seq, hash) pairs that were signed earlier and kept elsewhere. Only they can
    show that whoever holds the signing key rewrote the log, or cut its tail.
    """
    expected: dict[int, set[str]] = {}
    for signed_seq, signed_hash in anchors:
        expected.setdefault(signed_seq, set()).add(signed_hash)
    seq, last_hash = 0, GENESIS
    entries = (_entry(line, number) for number, line in enumerate(lines, 1) if line.strip())
    for entry in entries:
        if "payload" in entry:
            _check_head(statements.verify(entry, keys), seq, last_hash)
            break
        if not _matches_its_hash(entry):
            raise VerificationError(f"Event {seq + 1} was edited: it does not match its hash.")
        if entry.get("seq") != seq + 1:
            moved = any(later.get("seq") == seq + 1 for later in entries)
            raise VerificationError(
                f"Events were reordered: event {seq + 1} is out of place."
                if moved
                else f"Event {seq + 1} was dropped: event {entry.get('seq')} is in its place."
            )
        if entry.get("previous") != last_hash:
            raise VerificationError(f"Event {seq} or {seq + 1} was edited: they do not link.")
        seq, last_hash = seq + 1, entry["hash"]
        if expected.get(seq, {last_hash}) != {last_hash}:
            raise VerificationError(f"The log was rewritten: event {seq} is not the one signed.")
    else:
        raise VerificationError(
            f"The export was cut off after event {seq}: no signed head ends it."
        )
    if next(entries, None) is not None:
        raise VerificationError("Entries were added or reordered: some follow the signed head.")
    if max(expected, default=0) > seq:
        raise VerificationError(
            f"The log was cut off: it ends at event {seq}, but event {max(expected)} was signed."
        )
    return seq


def _matches_its_hash(entry: Mapping[str, Any]) -> bool:
    try:
        return entry.get("hash") == event_hash(entry)
    except ValueError:  # a number that canonical JSON does not allow
        return False


def _entry(line: bytes | str, number: int) -> dict[str, Any]:
    try:
        return dict(json.loads(line))
    except (TypeError, ValueError) as error:
        raise VerificationError(f"Line {number} was edited or cut off: it is not JSON.") from error


def _check_head(head: Statement, seq: int, last_hash: str) -> None:
    if head.predicate_type != statements.LOG_HEAD:
        raise VerificationError("The export does not end in a signed head of the log.")
    if head.predicate["seq"] > seq:
        raise VerificationError(
            f"The log was cut off: it ends at event {seq}, of {head.predicate['seq']} signed."
        )
    if head.subject_sha256 != last_hash:
        raise VerificationError("The log was edited: its last event is not the one signed.")

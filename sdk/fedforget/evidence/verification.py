"""`fedforget verify`: check a report, a receipt, a log export or a bundle, offline."""

import json
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import charset_normalizer
from securesystemslib.signer import Key

from fedforget.errors import VerificationError
from fedforget.evidence import chain, extracts, statements
from fedforget.evidence.digests import commitment, file_sha256
from fedforget.evidence.statements import Statement

REPORT_FILE, RECEIPT_FILE, LOG_FILE = "report.json", "receipt.json", "audit-log.jsonl"
EXTRACT_FILE = "log-extract.json"
KINDS = {
    statements.REPORT: "report",
    statements.RECEIPT: "purge receipt",
    statements.LOG_HEAD: "log head",
    statements.LOG_EXTRACT: "log extract",
}


class NotComparedError(VerificationError):
    """Nothing was found wrong, but a check that was asked for could not be made."""


@dataclass
class Verified:
    """That evidence is genuine does not mean that the model has forgotten: see `verdict`."""

    checks: list[str] = field(default_factory=list)
    verdict: str | None = None


@dataclass
class _Contents:
    signed: list[Statement]
    events: int | None = None  # of a whole log
    extract: Statement | None = None


def verify_file(
    path: Path,
    key_file: Path,
    *,
    checkpoint: Path | None = None,
    kept: Sequence[Path] = (),
    scope: Path | None = None,
    log: Path | None = None,
) -> Verified:
    """`kept` are signed heads, reports or receipts from earlier, which the log must agree with.

    `log` is a whole export, made after the evidence. It links the evidence to any kept head.
    """
    keys, verified = statements.public_keys(_text(key_file).encode()), Verified()
    anchors = [_anchor(_statement(_text(earlier), keys)) for earlier in kept]
    contents = _read(path, keys, [] if log else anchors)
    if log:
        contents.events = _check_in_log(contents, log, keys, anchors)
    for statement in contents.signed:
        verified.checks.append(f"The {KINDS[statement.predicate_type]} is signed by this key.")
        verified.verdict = statement.predicate.get("verdict", verified.verdict)
    if contents.events is not None:
        verified.checks.append(
            f"The log's {contents.events} events are whole, in order and signed."
        )
    if extract := contents.extract:
        extracts.check_events(extract)
        extracts.compare(extract, map(_anchor, contents.signed))
        verified.checks.append(extracts.describe(extract))
    if log:
        verified.checks.append("The evidence agrees with that log.")
    if kept:
        verified.checks.append(_agreement(contents, anchors))
    if checkpoint or scope:
        if not contents.signed or contents.signed[0].predicate_type == statements.LOG_HEAD:
            raise VerificationError(
                "A checkpoint or a scope is checked against a report, not a log."
            )
        verified.checks += _check_subject(contents.signed[0], checkpoint, scope)
    return verified


def _read(path: Path, keys: Sequence[Key], anchors: list[tuple[int, str]]) -> _Contents:
    if zipfile.is_zipfile(path):
        return _read_bundle(path, keys, anchors)
    if _is_log(path, text := _text(path)):
        return _Contents([], events=chain.verify_export(text.split("\n"), keys, anchors))
    statement = _statement(text, keys)
    if statement.predicate_type == statements.LOG_EXTRACT:
        return _Contents([], extract=statement)
    return _Contents([statement])


def _check_in_log(
    contents: _Contents, log: Path, keys: Sequence[Key], anchors: list[tuple[int, str]]
) -> int:
    own = [_anchor(each) for each in (*contents.signed, contents.extract) if each]
    if not own:
        raise VerificationError("--log goes beside a bundle, a report or a receipt, not a log.")
    if contents.extract:
        own += [(event["seq"], event["hash"]) for event in contents.extract.predicate["events"]]
    if not _is_log(log, text := _text(log)):
        raise VerificationError(f"{log} is not an export of the log.")
    try:
        return chain.verify_export(text.split("\n"), keys, [*anchors, *own])
    except VerificationError as error:
        raise VerificationError(
            f"{log}: {error} (It has to be exported after the evidence and the kept heads.)"
        ) from error


def _agreement(contents: _Contents, anchors: list[tuple[int, str]]) -> str:
    agrees = f"The log agrees with the {len(anchors)} head(s) kept from earlier"
    if contents.events is not None:
        return f"{agrees}."
    outside = extracts.compare(contents.extract, anchors) if contents.extract else len(anchors)
    if outside:
        raise NotComparedError(
            f"Not compared: {outside} of the {len(anchors)} kept head(s) name events that this "
            "evidence does not hold. Export the whole log (`fedforget export-log log.jsonl`), and "
            "verify again with `--log log.jsonl`."
        )
    return f"{agrees}, at the events that they name. With --log, the others are compared too."


def _text(path: Path) -> str:
    """PowerShell's `>` saves UTF-16. No code page is tried: a wrong one looks like an edit."""
    text = charset_normalizer.from_path(path, cp_isolation=["utf_8", "utf_16"], threshold=1).best()
    if text is None:
        raise VerificationError(f"{path} was edited or cut off: it is not UTF-8 or UTF-16 text.")
    return str(text)


def _json(content: bytes | str) -> Any:
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise VerificationError(f"This was edited or cut off: it is not JSON ({error}).") from error


def _statement(content: bytes | str, keys: Sequence[Key]) -> Statement:
    statement = statements.verify(_json(content), keys)
    if statement.predicate_type not in KINDS:
        raise VerificationError(f"This version does not know {statement.predicate_type}.")
    return statement


def _is_log(path: Path, text: str) -> bool:
    first_line = text.partition("\n")[0]
    if first_line.startswith("seq,"):
        raise VerificationError("A CSV export is for reading. Verify the JSON Lines export.")
    return path.suffix.lower() == ".jsonl" or '"previous"' in first_line


def _anchor(statement: Statement) -> tuple[int, str]:
    if statement.predicate_type in {statements.LOG_HEAD, statements.LOG_EXTRACT}:
        return statement.predicate["seq"], statement.subject_sha256
    return statement.predicate["log"]["seq"], statement.predicate["log"]["hash"]


def _read_bundle(path: Path, keys: Sequence[Key], anchors: list[tuple[int, str]]) -> _Contents:
    """A bundle holds an extract of the log; or, as the first ones did, all of it."""
    try:
        with zipfile.ZipFile(path) as bundle:
            names = bundle.namelist()
            files = {n: bundle.read(n) for n in (REPORT_FILE, RECEIPT_FILE) if n in names}
            contents = _Contents([_statement(content, keys) for content in files.values()])
            if EXTRACT_FILE in names:
                contents.extract = _statement(bundle.read(EXTRACT_FILE), keys)
                if contents.extract.predicate_type != statements.LOG_EXTRACT:
                    raise VerificationError("The bundle's extract is not an extract of the log.")
                extracts.check_documents(contents.extract, {n: _json(c) for n, c in files.items()})
            elif REPORT_FILE in names:
                _check_of_one_request(contents.signed)
            else:
                raise KeyError(f"it has no {REPORT_FILE}")
            if LOG_FILE in names or contents.extract is None:
                signed = filter(None, [*contents.signed, contents.extract])
                with bundle.open(LOG_FILE) as lines:
                    contents.events = chain.verify_export(
                        lines, keys, [*anchors, *map(_anchor, signed)]
                    )
            return contents
    except (KeyError, zipfile.BadZipFile) as error:
        raise VerificationError(f"This is not a whole evidence bundle: {error}") from error


def _check_of_one_request(signed: list[Statement]) -> None:
    report, *receipts = signed
    if report.predicate_type != statements.REPORT:
        raise VerificationError("The bundle's report is not a report.")
    included = report.predicate["scope"].get("earlier_requests_included", ())
    covered = [report.predicate["request"], *included]
    for receipt in receipts:
        if (
            receipt.predicate_type != statements.RECEIPT
            or receipt.predicate["request"] not in covered
        ):
            raise VerificationError("The bundle's report and receipt are not of one request.")


def _check_subject(statement: Statement, checkpoint: Path | None, scope: Path | None) -> list[str]:
    checks = []
    if checkpoint:
        if (actual := file_sha256(checkpoint)) != statement.subject_sha256:
            raise VerificationError(
                f"Wrong checkpoint: {checkpoint} has SHA-256 {actual}, "
                f"but the one that was signed for has {statement.subject_sha256}."
            )
        checks.append("The checkpoint is the one that was signed for.")
    if scope:
        opening, claims = _json(_text(scope)), statement.predicate
        promised = claims.get("scope_commitment") or claims["scope"]["commitment"]
        if not isinstance(opening, dict) or promised != commitment(
            opening.get("value"), opening.get("salt", "")
        ):
            raise VerificationError(f"Wrong scope: {scope} is not what was asked to be forgotten.")
        checks.append("The scope is the one that was asked to be forgotten.")
    return checks

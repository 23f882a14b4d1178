"""Where a request stands, in one phrase. Every page and the letter take it from here."""

from dataclasses import dataclass
from datetime import date, timedelta
from typing import Literal

from sqlalchemy import ColumnElement, or_

from fedforget_server.erasures.search import IS_OPEN
from fedforget_server.erasures.tables.jobs import PARKED, Job
from fedforget_server.erasures.tables.requests import Report, UnlearnRequest

DUE_SOON = timedelta(days=7)

Tone = Literal["good", "bad", "unsure", "plain"]


@dataclass(frozen=True)
class Status:
    label: str
    tone: Tone
    meaning: str


# Only a finished erasure that passed its audit is "good".
STATUSES = {
    "scheduled": Status(
        "Scheduled",
        "plain",
        "It will run with the model's other waiting requests. Its data is already out of training.",
    ),
    "queued": Status(
        "Queued",
        "plain",
        "It starts when a worker is free, and this model's earlier jobs have run.",
    ),
    "running": Status("Running", "plain", "A new model is being made and audited."),
    "waiting": Status("Waiting for sites", "unsure", "The job needs remote sites' answers."),
    "pipeline": Status(
        "Waiting for the pipeline",
        "unsure",
        "The operator's own system has to retrain the model. This model's later jobs wait for it.",
    ),
    "job-failed": Status(
        "Job failed",
        "bad",
        "It made no result. The request still stands, and its deadline still runs.",
    ),
    "passed": Status(
        "Passed, not yet promoted",
        "plain",
        "A result passed its audit. The model does not change until that result is promoted.",
    ),
    "failed": Status(
        "Audit failed",
        "bad",
        "The result must not be described as having forgotten the data. It was not promoted.",
    ),
    "inconclusive": Status(
        "Audit inconclusive",
        "unsure",
        "The audit could neither pass nor fail the result. It was not promoted.",
    ),
    "promoted": Status(
        "Promoted, not yet purged",
        "plain",
        "The model was replaced. The erasure is not finished until the older copies are purged.",
    ),
    "promoted-unproven": Status(
        "Promoted without a pass",
        "unsure",
        "The model was replaced by a result that did not pass. Older copies are not yet purged.",
    ),
    "purging": Status(
        "Purge unfinished", "bad", "A purge began and has not ended, so there is no receipt yet."
    ),
    "erased": Status(
        "Erased",
        "good",
        "The result passed and was promoted, and older copies were purged. The receipt says what "
        "remains.",
    ),
    "purged-unproven": Status(
        "Purged without a pass",
        "unsure",
        "Older copies were purged, but the model was replaced by a result that did not pass.",
    ),
    "relearned": Status(
        "Data is back", "bad", "The hold-out or a probe shows the data in the model again."
    ),
    "cancelled": Status(
        "Cancelled",
        "plain",
        "The request was withdrawn. No result of it was promoted, and it no longer keeps the data "
        "out of training.",
    ),
}


def status_of(request: UnlearnRequest) -> str:
    job = request.job
    if request.cancelled:
        return "cancelled"
    if request.relearned_at:
        return "relearned"
    if request.purged_at:
        return "erased" if request.verdict == "passed" else "purged-unproven"
    if request.purge_record:
        return "purging"
    if request.promoted_at:
        return "promoted" if request.verdict == "passed" else "promoted-unproven"
    if job.starts_at:
        return "scheduled"
    if job.is_parked:
        return "pipeline"
    return "job-failed" if job.state == "failed" else request.verdict or job.state


def days_left(request: UnlearnRequest, today: date) -> int | None:
    """None once the request is closed."""
    return None if request.cancelled or request.purged_at else (request.due_on - today).days


def needs_attention(today: date) -> ColumnElement[bool]:
    """For a query that joins each request's job, and its report if it has one."""
    in_trouble = or_(
        UnlearnRequest.due_on <= today + DUE_SOON,
        Job.state == "failed",
        (Job.state == "waiting") & (Job.stage == PARKED),
        (Report.verdict != "passed") & UnlearnRequest.promoted_at.is_(None),
        UnlearnRequest.purge_record.is_not(None),
    )
    return UnlearnRequest.relearned_at.is_not(None) | (IS_OPEN & in_trouble)

"""A draft answer to the person who asked. It claims no more than the signed evidence does.

It names no client, record, person's number or other request.
"""

from collections.abc import Iterator
from datetime import date

from fedforget.protocol.api.requests import Purge
from fedforget_server.console.cases import Case
from fedforget_server.erasures.legal import due_date
from fedforget_server.erasures.reports.words import count_of


def paragraphs(case: Case, today: date) -> list[str]:
    request = case.request
    records = f" ({count_of(request.id_count, 'record')})" if request.id_count else ""
    return [
        f"{_day(today)}\nOur reference: {request.reference or request.id}",
        "Dear [name],",
        f"On {_day(request.received_on)} we received your request to erase data{records} from "
        f"our machine-learning model “{request.model}”.",
        *_outcome(case),
        *_deadline(case, today),
        "If you disagree with how we have handled your request, you may complain to your data "
        "protection authority, or go to court.",
        "Yours sincerely,\n[name and contact details]",
    ]


def _day(day: date) -> str:
    return f"{day.day} {day:%B %Y}"


def _outcome(case: Case) -> Iterator[str]:
    request = case.request
    if request.state == "cancelled":
        yield "The request was cancelled before it was carried out. [Say why.]"
        return
    if request.promoted_at is None:
        yield "We have not yet carried out your request."
        if case.unanswered_sites:
            silent = count_of(len(case.unanswered_sites), "site")
            yield f"We have yet to hear from {silent} whether any of the data is held there."
        return
    if request.subject_count:
        yield _search(case)
    yield f"On {_day(request.promoted_at)} we replaced the model. {_finding(case)}"
    if case.has_personal_tensors:
        yield (
            "Each site also keeps a part of the model of its own, which may reflect the data, and "
            "which that site has to replace. [Say whether they have.]"
        )
    if request.relearned_at:
        # A probe is the model's, so nothing says which request of a batch it is about.
        is_shared = case.report and case.report["scope"].get("other_requests_audited")
        yield (
            f"On {_day(request.relearned_at)} a check found that later training "
            f"{'may have' if is_shared else 'had'} brought the data back into the model. "
            "[Say what will be done.]"
        )
    if case.readmitted:
        yield "Since then, data from the same source has been allowed into training again."
    if case.purge and request.purged_at:
        yield from _purge(case.purge, request.purged_at, case.may_remain)
    elif case.holds:
        yield "For now, a legal hold stops us from destroying older copies of the model."
    else:
        yield "We have not yet finished destroying older copies of the model."


def _search(case: Case) -> str:
    request = case.request
    where = "one site, and no other" if request.client else "the sites that train the model"
    counts = [match.records for match in request.matches or ()]
    found = [count for count in counts if count]
    text = f"We searched for the data at {where}."
    if request.subject_count == 1:  # or the figures would be about other people too
        text += f" We found {count_of(sum(found), 'record')}, at {count_of(len(found), 'site')}."
    if silent := counts.count(None):
        text += f" {count_of(silent, 'site')} did not answer. [Say what was done about that.]"
    return text


def _finding(case: Case) -> str:
    assert case.report
    if case.request.verdict == "failed":
        return "The new model failed our checks, so we cannot say that it has forgotten the data."
    if case.request.verdict != "passed" or case.override:
        return (
            "Our checks did not confirm the new model, so we cannot say that it has forgotten "
            "the data."
        )
    finding = (
        "The new one was trained without the data, and passed our checks."
        if case.report["exact"]
        else "It was altered to remove what it had learned from the data. Tests that found the "
        "data in the old model did not find it in the new one. A stronger test might still find "
        "a trace."
    )
    assumed = {assumption["name"] for assumption in case.report.get("assumptions", ())}
    if case.was_retrained_elsewhere:
        finding += (
            " The system that usually trains the model did the training. That it left the data "
            "out is its operator's word, which we could check only in part."
        )
    if "data-free" in assumed:
        finding += " Parts of the model that no training changes were kept as they were."
    return finding + (" This rests on assumptions that our report lists." if assumed else "")


def _purge(purge: Purge, day: date, may_remain: bool) -> Iterator[str]:
    yield (
        f"On {_day(day)} we finished purging the service that keeps this model's training history. "
        "It keeps a log and signed reports as proof, and what it needs to keep the data out of "
        "training. A signed receipt lists what was destroyed and all that remains; we can send "
        "you a copy."
    )
    if may_remain:
        yield "Some versions of the model that are still stored may have been trained on the data."
    yield (
        "The purge did not reach backups, copies that were downloaded earlier, or records that are "
        "kept in other systems. [Say what was done about those.]"
    )
    if recipients := {recipient.actor for recipient in purge.recipients}:
        yield (
            f"Our log shows {count_of(len(recipients), 'recipient')} of a version of the model "
            "that may hold the data. You may ask us who received one."
        )


def _deadline(case: Case, today: date) -> Iterator[str]:
    request = case.request
    if case.row.days_left is None:
        return
    if request.due_on > due_date(request.received_on):
        reason = request.extension_reason or "[Say why.]"
        yield f"We extended the time for our answer to {_day(request.due_on)}. The reason: {reason}"
    if request.due_on < today:
        yield f"Our answer was due by {_day(request.due_on)}. [Say why it is late.]"
    else:
        yield f"We will write to you again by {_day(request.due_on)}."

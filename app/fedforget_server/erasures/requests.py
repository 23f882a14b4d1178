"""Accepting, cancelling and retrying requests."""

import secrets
from datetime import timedelta
from typing import Any

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.evidence.digests import commitment, json_sha256
from fedforget.protocol.api.requests import (
    FINISHED,
    PARAMETER_ADAPTERS,
    Preflight,
    UnlearnRequestIn,
)
from fedforget.protocol.parameters import Parameters
from fedforget.protocol.scope import Scope
from fedforget_server import log
from fedforget_server.access.callers import Caller
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import new_id, now
from fedforget_server.core.idempotency import IdempotentCall
from fedforget_server.core.problems import ConflictError, InvalidError
from fedforget_server.erasures import legal, lifecycle, planning, preflight, scopes, standing
from fedforget_server.erasures.lookup import get_request, record_event
from fedforget_server.erasures.promotion import is_overtaken
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import RequestSecrets, UnlearnRequest
from fedforget_server.registry import clients
from fedforget_server.registry.checkpoints import get_head
from fedforget_server.registry.models import get_model
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.models import Model


def parameters_of(request: UnlearnRequest) -> Parameters:
    return PARAMETER_ADAPTERS[request.method].validate_python(request.parameters)


def plan_for(db: Session, request: UnlearnRequest) -> planning.Plan:
    model = get_model(db, request.model_name)
    return planning.plan(db, model, request.scope, request.method, request.position)


def preview(backend: Backend, body: UnlearnRequestIn, caller: Caller) -> Preflight:
    """Also where ids are looked up: that reads a data set, so it stays outside the write lock."""
    assert body.parameters is not None
    with backend.read() as db:
        model = get_model(db, body.model, caller)
        plan = planning.plan(db, model, scopes.named(db, model, body)[0], body.method)
        scopes.check_something_remains(plan)
        answer = preflight.preflight(db, plan, body.method, body.parameters)
        known = standing.combined_scope(standing.requests_in_force(db, model.name))
    scopes.check_ids_exist(backend, plan, body, known)
    return answer


def accept(backend: Backend, body: UnlearnRequestIn, caller: Caller, key: str | None) -> str:
    """The id of the new request, or of an earlier one that asked for the same."""
    assert body.parameters is not None
    if body.received_on and body.received_on > now().date() + timedelta(days=1):  # any time zone
        raise InvalidError("future-date", f"received_on is {body.received_on}, in the future.")
    if body.ids:
        preview(backend, body, caller)
    attempt = IdempotentCall(caller.id, key, body.model_dump_json())
    with backend.write() as db:
        if made := attempt.made_before(db):
            return made
        model = get_model(db, body.model, caller)
        scope, words = scopes.named(db, model, body)
        request = _draft(model, body, scope, words)
        if twin := _twin_of(db, model, request):
            record_event(db, caller.id, "request.repeated", twin)
            return twin.id
        plan = planning.plan(db, model, scope, body.method)
        scopes.check_something_remains(plan)
        preflight.check(db, plan, body.method, body.parameters)
        db.add(request)
        lifecycle.enqueue(db, request, has_sites=bool(plan.sites))
        attempt.remember(db, request.id)
        record_event(
            db,
            caller.id,
            "request.accepted",
            request,
            granularity=request.granularity,
            method=request.method,
            scope_commitment=request.scope_commitment,
            due_on=request.due_on.isoformat(),
        )
    lifecycle.wake(backend, model.name)
    return request.id


def _draft(
    model: Model, body: UnlearnRequestIn, scope: Scope, words: dict[str, Any]
) -> UnlearnRequest:
    assert body.parameters is not None
    salt, received_on = secrets.token_hex(16), body.received_on or now().date()
    names, classes = sorted(scope.named_clients), sorted(scope.classes)
    hashes = sorted(scope.at(body.client).records) if body.client else []
    return UnlearnRequest(
        id=new_id("req"),
        job_id="",
        model_name=model.name,
        clients=names,
        record_hashes=hashes,
        record_count=len(hashes),
        classes=classes,
        scope_digest=json_sha256([names, hashes, classes]),
        scope_commitment=commitment(words, salt),
        secrets=RequestSecrets(salt=salt, scope=words, reason=body.reason),
        parameters=PARAMETER_ADAPTERS[body.method].dump_python(body.parameters, mode="json"),
        received_on=received_on,
        due_on=legal.due_date(received_on),
        **body.model_dump(
            include={"granularity", "method", "reference", "ground"}
            | {"hold_training", "promote_on_pass", "set_aside_rounds"}
        ),
    )


def _twin_of(db: Session, model: Model, draft: UnlearnRequest) -> UnlearnRequest | None:
    """An earlier request for the same work, whose result is still good or still to come."""
    same = select(UnlearnRequest).filter_by(
        model_name=model.name, scope_digest=draft.scope_digest, method=draft.method, cancelled=False
    )
    for request in db.scalars(same.order_by(UnlearnRequest.position)):
        asks_for_more = any(
            getattr(draft, option) and not getattr(request, option)
            for option in ("hold_training", "promote_on_pass", "set_aside_rounds")
        )
        is_spent = request.job.state == "failed" or is_overtaken(db, request, get_head(db, model))
        if (
            request.parameters == draft.parameters
            and not request.readmitted
            and (request.promoted_at or not (asks_for_more or is_spent))
        ):
            return request
    return None


def _check_not_promoted(request: UnlearnRequest, action: str) -> None:
    if request.promoted_at:
        raise ConflictError(
            "already-promoted", f"Request {request.id} was promoted, so it cannot be {action}."
        )


def cancel(db: Session, request: UnlearnRequest, actor: str, *, dry_run: bool) -> None:
    """Withdraw a request: stop its job, and lift its exclusion and its hold."""
    _check_not_promoted(request, "cancelled")
    if dry_run or request.cancelled:
        return
    request.cancelled = True
    if request.job.state not in FINISHED:
        lifecycle.finish(db, request.job, "cancelled")
    record_event(db, actor, "request.cancelled", request)


def retry(db: Session, request_id: str, caller: Caller, key: str | None, *, dry_run: bool) -> None:
    """Run it again, as a new job, from the model as it is now."""
    request, attempt = (
        get_request(db, request_id, caller),
        IdempotentCall(caller.id, key, request_id),
    )
    if attempt.made_before(db):
        return
    _check_not_promoted(request, "run again")
    if request.job.state not in FINISHED:
        raise ConflictError("still-running", f"Request {request.id} is {request.job.state}.")
    if request.cancelled:
        _check_nothing_built_on(db, request)
    parameters = parameters_of(request)
    plan = plan_for(db, request)
    scopes.check_something_remains(plan)
    preflight.check(db, plan, request.method, parameters)
    if dry_run:
        return
    request.cancelled = False
    lifecycle.enqueue(db, request, has_sites=bool(plan.sites))
    attempt.remember(db, request.id)
    record_event(db, caller.id, "request.retried", request, job=request.job_id)


def _check_nothing_built_on(db: Session, request: UnlearnRequest) -> None:
    """Such a lineage names the request, yet could learn its data again after the cancelling."""
    others = (
        select(Checkpoint.forgets)
        .join(Job, Job.checkpoint_id == Checkpoint.id)
        .where(Job.model_name == request.model_name, Job.request_id != request.id)
    )
    if any(request.id in forgets for forgets in db.scalars(others)):
        raise ConflictError(
            "cancelled",
            f"Request {request.id} was cancelled after others built on it. File it anew.",
        )


def readmit(db: Session, model: Model, client: str, actor: str, reason: str) -> None:
    """Let a forgotten client train again."""
    pseudonyms = clients.pseudonyms(db, model.name, [client])
    requests = standing.requests_in_force(db, model.name)
    barring = [r for r in requests if client in standing.excluded_clients([r])]
    if unfinished := [request.id for request in barring if request.purged_at is None]:
        # Old and new history would mix, and the purge could not tell them apart.
        raise ConflictError(
            "erasure-unfinished",
            f'Client "{client}" is still being forgotten. Purge or cancel {unfinished[0]} first.',
        )
    for request in barring:
        request.readmitted = [*request.readmitted, client]
    if barring:
        log.record(
            db, actor, "client.readmitted", model=model.name, clients=pseudonyms, note=reason
        )

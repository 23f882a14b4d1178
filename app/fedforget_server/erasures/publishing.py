"""The one transaction in which a job's checkpoint, reports and log events come to exist."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy.orm import Session

from fedforget.errors import FedforgetError
from fedforget.protocol.api.models import DeclarationsIn
from fedforget.protocol.api.requests import PromoteIn
from fedforget.protocol.assumptions import CLEAN_START
from fedforget.protocol.findings import Assumption, Findings
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.core.storage.joined import Joined
from fedforget_server.erasures import lifecycle, promotion
from fedforget_server.erasures.lookup import WITH_EXCLUSIONS, batch_of, record_events
from fedforget_server.erasures.planning import Plan
from fedforget_server.erasures.reports import parts, signing
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import checkpoints, exclusions, frozen, history, models
from fedforget_server.registry.base_check import WayBack
from fedforget_server.registry.provenance import Lineage, Step
from fedforget_server.registry.tables.checkpoints import Checkpoint
from fedforget_server.registry.tables.exclusions import Exclusion


@dataclass(frozen=True)
class Result:
    blob: Blob
    findings: Findings  # on all the data together
    assumptions: Mapping[str, Sequence[Assumption]]  # on each audited request's own data
    work: dict[str, Any]  # the worker's part of the report
    fingerprint: list[list[float]] | None
    copies: list[str]
    seconds_per_example: float | None


def publish(
    backend: Backend,
    lease: lifecycle.Lease,
    plan: Plan,
    audited: Mapping[str, Sequence[Exclusion]],
    result: Result,
    step: Step,
    way_back: WayBack | None,
) -> None:
    findings, whole = result.findings, frozen.whole(backend.store, plan.model, result.blob)
    part_of = {each: _part(plan, rows, result.assumptions[each]) for each, rows in audited.items()}
    verdicts = {each: parts.verdict_of(result.work, part) for each, part in part_of.items()}
    passed = exclusions.combined(
        row for each, rows in audited.items() if verdicts[each][0] == "passed" for row in rows
    )
    with backend.write(plan.model.name) as db:
        job = lease.job(db)
        batch, model = batch_of(db, job, WITH_EXCLUSIONS), models.get_model(db, job.model_name)
        if any(a.name == CLEAN_START.name and a.status == "in-doubt" for a in findings.assumptions):
            # Or a purge would spare those weights, and the next job would start from them.
            models.declare(db, model, DeclarationsIn(clean_start=False), log.SERVICE)
        job.audited, job.parts = list(audited), parts.stored(part_of)
        checkpoint = _add_checkpoint(db, plan, result, whole, step, job.audited)
        lineage = Lineage(db, model)
        if findings.exact and lineage.exposure(checkpoint.id, passed) != "never":
            raise FedforgetError("A declaration or a data set changed while the job ran. Retry.")
        passing = [request for request in batch if verdicts[request.id][0] == "passed"]
        job.verdict, reasons = verdicts[(passing or batch)[0].id]
        job.checkpoint_id, job.progress, job.summary = checkpoint.id, 1, " ".join(reasons)
        job.copies, job.seconds_per_example = result.copies, result.seconds_per_example
        job.work = result.work | {
            "input": {"checkpoint": plan.original.id, "sha256": plan.original.sha256},
            "method": batch[0].method,
            "parameters": batch[0].parameters,
        }
        lifecycle.finish(db, job, "succeeded")
        made = {"job": job.id, "checkpoint": checkpoint.id, "sha256": checkpoint.sha256}
        record_events(
            db, log.SERVICE, "job.succeeded", batch, lambda r: made | {"verdict": verdicts[r.id][0]}
        )
        signing.sign(backend, db, lineage, job, batch, is_their_job=True)
        if asking := [request for request in passing if request.promote_on_pass]:
            _promote_if_possible(backend, db, asking, way_back)


def _part(plan: Plan, rows: Sequence[Exclusion], assumptions: Sequence[Assumption]) -> parts.Part:
    own, together = exclusions.combined(rows), plan.forget
    named = own.named_clients
    # The audit tests all that is to be forgotten at one site as one group.
    alone = {
        name
        for name in named
        if own.at(name).covers(replace(together.at(name), classes=frozenset()))
    }
    is_all = together.named_clients == alone and together.classes == own.classes
    asked = plan.clients.keys() if own.classes else {row.client or "" for row in rows}

    def pseudonyms(names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(plan.clients[name].pseudonym for name in names))

    return parts.Part(
        tuple(assumptions), is_all, pseudonyms(asked), pseudonyms(alone), alone != named
    )


def _add_checkpoint(
    db: Session, plan: Plan, result: Result, whole: Joined, step: Step, audited: list[str]
) -> Checkpoint:
    original = plan.original
    # Retrained weights owe nothing to the recorded updates, so their history starts empty.
    parent = history.get_segment(db, original.stretch_id) if original.id in step.sources else None
    segment = history.fork(db, plan.model.name, parent, without=plan.forget.clients)
    segment.sealed = True
    return checkpoints.add(
        db,
        "unlearned",
        result.blob,
        whole,
        step,
        parent_id=original.id,
        forgets=list(dict.fromkeys([*original.forgets, *audited])),
        last_round=original.last_round,
        stretch_id=segment.id,
        fingerprint=result.fingerprint,
    )


def _promote_if_possible(
    backend: Backend, db: Session, asking: list[UnlearnRequest], way_back: WayBack | None
) -> None:
    request = max(asking, key=lambda each: each.set_aside_rounds)
    try:
        body = PromoteIn(set_aside_rounds=request.set_aside_rounds)
        promotion.switch(backend, db, request, body, log.SERVICE, way=way_back)
    except ConflictError as refusal:
        cause = {"cause": refusal.code}
        record_events(db, log.SERVICE, "request.promotion-refused", asking, lambda _: cause)

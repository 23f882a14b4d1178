"""A run, from the start that it is handed to its finish."""

from collections.abc import Mapping
from dataclasses import dataclass

from sqlalchemy.orm import Session

from fedforget.protocol.api.pipeline import RunOut
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures import artifacts, lifecycle
from fedforget_server.erasures.lookup import batch_of, record_events
from fedforget_server.erasures.planning import Plan
from fedforget_server.erasures.tables.jobs import OPEN, Artifact, Job, PipelineRun
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import exclusions
from fedforget_server.registry.provenance import ANYONE, Step
from fedforget_server.registry.tables.checkpoints import Checkpoint


@dataclass(frozen=True)
class Opening:
    """What a worker settles before a run can begin."""

    start: Checkpoint | None
    weights: Blob  # a copy of the start's, or fresh ones
    kept: list[str]
    retained: Mapping[str, int]  # at each site that answered
    rounds: int | None  # as the request asks


def open_run(db: Session, job: Job, plan: Plan, opening: Opening) -> None:
    start, exclude = opening.start, plan.exclude
    done = sum(past.position <= start.last_round for past in plan.rounds) if start else 0
    losing = [name for name in plan.retained if exclude.at(name)]
    db.add(
        PipelineRun(
            job_id=job.id,
            start_id=start.id if start else None,
            kept=opening.kept,
            withheld=[row.id for row in plan.exclusions],
            counts={
                name: [plan.clients[name].examples, opening.retained.get(name)] for name in losing
            },
            rounds_due=opening.rounds or max(len(plan.rounds) - done, 1),
        )
    )
    keep_weights(db, job, "latest", opening.weights)
    lifecycle.park(db, job)


def _name(job: Job, which: str) -> str:
    return f"pipeline/{job.id}/{which}"


def keep_weights(db: Session, job: Job, which: str, blob: Blob) -> None:
    """They go with the job, and no purge can run before that."""
    step = Step(clients=[ANYONE])
    artifacts.save(db, job, "pipeline", _name(job, which), blob, step, for_this_job=True)


def weights(db: Session, job: Job, which: str) -> Artifact | None:
    """The "latest", those "before" them, or those that are "staged" to come next."""
    return db.get(Artifact, (job.model_name, _name(job, which)))


def advance(db: Session, job: Job) -> None:
    """The staged weights become the latest."""
    if dropped := weights(db, job, "before"):
        artifacts.drop(db, [dropped.blob])
    for which, becomes in (("latest", "before"), ("staged", "latest")):
        db.flush()
        artifact = weights(db, job, which)
        assert artifact
        artifact.name = _name(job, becomes)


def find(db: Session, request: UnlearnRequest) -> PipelineRun | None:
    """None while the run is being prepared."""
    if request.method != "pipeline":
        raise ConflictError(
            "no-run", f'Request {request.id} has method "{request.method}", which takes no run.'
        )
    run, job = db.get(PipelineRun, request.job_id), request.job
    if job.state not in OPEN and not (run and run.finished):
        why = job.error or "" if job.state != "succeeded" else "It needed none."
        raise ConflictError(
            "no-run", f"Request {request.id} has no run: its job is {job.state}. {why}"
        )
    return run


def require_open(db: Session, request: UnlearnRequest) -> PipelineRun:
    run = find(db, request)
    if run is None or run.finished:
        state = "has finished" if run else "is still being prepared"
        raise ConflictError("run-not-open", f"The run of request {request.id} {state}.")
    return run


def present(db: Session, request: UnlearnRequest, run: PipelineRun) -> RunOut:
    return RunOut(
        request_id=request.id,
        rounds_due=run.rounds_due,
        rounds_done=run.rounds_done,
        excluded_clients=sorted(exclusions.excluded_clients(db, request.model_name)),
        finished=run.finished,
    )


def finish(db: Session, request: UnlearnRequest, actor: str, *, early: bool) -> None:
    if (known := find(db, request)) and known.finished:
        return
    run = require_open(db, request)
    if run.rounds_done < (1 if early else run.rounds_due):
        raise ConflictError(
            "run-too-short",
            f"The run has {run.rounds_done} of its {run.rounds_due} rounds. Go on with it; or, if "
            'it has trained enough, finish it with "early".',
        )
    run.finished = True
    lifecycle.resume(db, request.job)
    details = {"rounds": run.rounds_done, "due": run.rounds_due}
    record_events(db, actor, "run.finished", batch_of(db, request.job), lambda _: details)

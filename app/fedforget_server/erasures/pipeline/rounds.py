"""Taking in a run's rounds. Only each one's result is sent, so no client's update is needed."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import cache

from sqlalchemy.orm import Session

from fedforget.protocol.api.pipeline import RunRoundIn
from fedforget.protocol.spec import listed
from fedforget_server.core.backend import Backend
from fedforget_server.core.problems import ConflictError, InvalidError
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.core.storage.transfers import Upload
from fedforget_server.core.storage.weights import WeightsFile
from fedforget_server.erasures.lookup import get_request, record_event
from fedforget_server.erasures.pipeline import continuity, runs
from fedforget_server.erasures.tables.jobs import PipelineRun
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry import checkpoints, clients, datasets, exclusions, history
from fedforget_server.registry.models import get_model
from fedforget_server.registry.provenance import Lineage
from fedforget_server.registry.tables.models import Model


def stage_result(backend: Backend, model: Model, request_id: str, upload: Upload) -> None:
    blob = upload.space.stage(checkpoints.as_registered(upload, model, "The round's result"))
    with backend.write(model.name) as db:
        request = get_request(db, request_id)
        runs.require_open(db, request).staged_sha256 = upload.sha256
        runs.keep_weights(db, request.job, "staged", blob)


def commit(backend: Backend, request_id: str, number: int, body: RunRoundIn, actor: str) -> None:
    """Safe to repeat for the latest round."""
    examples = {name: count for name, count in body.examples.items() if count > 0}
    with backend.read() as db:
        request = get_request(db, request_id)
        if _is_repeated(db, request, number, body):
            return
        _check_data(db, request, number, examples)
        model, (blobs, had_the_data) = (
            get_model(db, request.model_name),
            _trail(db, request, number),
        )
    if not body.trust_base:
        _check_continuity(backend, model, number, blobs, had_the_data)
    with backend.write(model.name) as db:
        request = get_request(db, request_id)
        if _is_repeated(db, request, number, body):
            return
        _check_data(db, request, number, examples)
        run = runs.require_open(db, request)
        runs.advance(db, request.job)
        clients.enrol(db, model.name, examples)
        run.rounds_done, run.clients = number, sorted({*run.clients, *examples})
        run.last_sha256, run.staged_sha256 = body.sha256, None
        # One that is cancelled now may be revived later, and this round was not held to it.
        in_force = set(exclusions.ids_in_force(db, model.name))
        run.withheld = [each for each in run.withheld if each in in_force]
        run.trusted_rounds += body.trust_base
        details = {"number": number, "sha256": body.sha256, "base_trusted": body.trust_base}
        record_event(db, actor, "run.round-committed", request, **details)
    backend.blobs.sweep()


def _is_repeated(db: Session, request: UnlearnRequest, number: int, body: RunRoundIn) -> bool:
    run = runs.require_open(db, request)
    if (number, body.sha256) == (run.rounds_done, run.last_sha256):
        return True
    if number != run.rounds_done + 1:
        raise ConflictError(
            "wrong-round",
            f"The run has {run.rounds_done} round(s), so the next is {run.rounds_done + 1}, "
            f"not {number}. To resume, go on from the run's weights.",
        )
    if body.sha256 != run.staged_sha256:
        raise InvalidError("missing-result", f"Round {number} has no result with that SHA-256.")
    return False


def _check_data(
    db: Session, request: UnlearnRequest, number: int, examples: Mapping[str, float]
) -> None:
    run, model_name = runs.require_open(db, request), request.model_name
    if not examples:
        raise InvalidError("empty-round", f"Round {number} names no client with any examples.")
    barred = exclusions.excluded_clients(db, model_name)
    if gone := sorted(barred.keys() & examples.keys()):
        raise ConflictError(
            "forgotten-client",
            f"Round {number} was trained with client {listed(gone)}, which request "
            f"{barred[gone[0]]} excludes. Train it again from the run's weights, "
            "without that client.",
        )
    known, hosted = clients.of_model(db, model_name), datasets.by_name(db, model_name, "client")
    in_force = [row for row in exclusions.in_force(db, model_name) if row.id in run.withheld]
    for name, count in examples.items():
        if not (own := [row.id for row in in_force if row.scope.at(name)]):
            continue
        client = known.get(name)
        has_acknowledged = client is not None and set(own) <= set(client.acknowledged)
        if not (has_acknowledged or name in hosted):  # the operator speaks for a hosted site
            raise ConflictError(
                "not-acknowledged",
                f'Round {number}: site "{name}" has records to leave out, and has not '
                "acknowledged that. Have it train on `SiteAgent.retained_indices()`, "
                "or Flower's `node.retained`.",
            )
        said = client.acknowledged_records if client and has_acknowledged else None
        _check_count(run, number, name, count, said)


def _check_count(run: PipelineRun, number: int, name: str, count: float, said: int | None) -> None:
    """A site may hold some records back from training, but its count must then have fallen."""
    before, counted = run.counts.get(name, (0, None))
    retained = counted if said is None else said
    if retained is None or count == retained or count < min(before, retained):
        return
    raise ConflictError(
        "count-mismatch",
        f'Round {number}: client "{name}" trained on {count:g} records, but has {retained} without '
        "the excluded ones. Leave those out, and give each client's number of records.",
    )


def _trail(db: Session, request: UnlearnRequest, number: int) -> tuple[dict[str, Blob], bool]:
    """The weights to compare, and whether the original's round at this point had the data."""
    job, run = request.job, runs.require_open(db, request)
    old = checkpoints.get_checkpoint(db, job.input_checkpoint_id or "")
    found = {name: runs.weights(db, job, name) for name in ("staged", "latest", "before")}
    blobs = {name: artifact.blob for name, artifact in found.items() if artifact}
    blobs["old"] = checkpoints.file_of(old)
    after = checkpoints.get_checkpoint(db, run.start_id).last_round if run.start_id else 0
    recorded = [
        r for r in history.live_rounds(db, job.model_name) if after < r.position <= old.last_round
    ]
    for name, rounds in {"first": recorded[:1], "recorded": recorded[number - 1 : number]}.items():
        for past in rounds:
            base, result = (
                checkpoints.get_checkpoint(db, c).blob for c in (past.base_id, past.result_id)
            )
            if base and result:
                blobs |= {f"{name} base": base, f"{name} result": result}
    scope = Lineage(db, get_model(db, job.model_name)).scope(run.withheld)
    # Not for a class, which the round's clients may not have had.
    had_the_data = any(scope.clients.intersection(r.clients) for r in recorded[number - 1 : number])
    return blobs, had_the_data


def _check_continuity(
    backend: Backend, model: Model, number: int, blobs: Mapping[str, Blob], had_the_data: bool
) -> None:
    by_key = {blob.key: blob for blob in blobs.values()}
    with backend.blobs.workspace(model.name) as space, ExitStack() as files:

        @cache
        def opened(key: str) -> WeightsFile:
            return WeightsFile(files.enter_context(space.open(by_key[key])), model.spec.manifest)

        found = {name: opened(blob.key) for name, blob in blobs.items()}
        recorded, first = (
            (found[f"{name} base"], found[f"{name} result"]) if f"{name} base" in found else None
            for name in ("recorded", "first")
        )
        trail = continuity.Trail(
            found["staged"], found["latest"], found.get("before"), found["old"], recorded, first
        )
        fault = continuity.fault_of(trail, recorded_had_the_data=had_the_data)
    if fault:
        raise ConflictError(
            "wrong-base",
            f"Round {number} {fault}. Train it from the run's weights. If it really was trained "
            "from those, without the data, send it with trust_base, which the report will state.",
        )

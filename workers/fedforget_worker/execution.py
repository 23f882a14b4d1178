"""One job, from its lease to its published result."""

import logging
from collections.abc import Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from minio.error import MinioException
from sqlalchemy.exc import DBAPIError
from torch.utils.flop_counter import FlopCounterMode
from urllib3.exceptions import HTTPError

from fedforget.errors import FedforgetError
from fedforget.ml.federation.context import JobContext, Meter, Unlearned
from fedforget.ml.federation.rounds import Federation
from fedforget.ml.models.devices import best_device, is_spoiled
from fedforget.ml.models.network import TRAINING_PASSES
from fedforget.ml.unlearning import Audited, Method, Unlearning, method_for, unchanged
from fedforget.protocol.findings import Cost
from fedforget_server.core.backend import Backend
from fedforget_server.erasures.assignments import Assignment, Lease, Result, file_of
from fedforget_worker import assembly, drill, helper, pipeline, replays, timing, watching
from fedforget_worker.cache import making_of
from fedforget_worker.compute import Failure, Work
from fedforget_worker.files import Files
from fedforget_worker.own_data import assumptions_by_request
from fedforget_worker.remote_sites import Dispatcher
from fedforget_worker.report import describe_work

logger = logging.getLogger(__name__)


def warm_up() -> None:
    """torch loads much of itself on first use. Let that happen before a job is waiting."""
    weight = torch.zeros(1, requires_grad=True, device=best_device())
    with FlopCounterMode(display=False):
        weight.sum().backward()
    torch.optim.SGD([weight]).step()


def attempt(backend: Backend, work: Work) -> Failure | None:
    failure = _attempt(backend, work)
    if is_spoiled(best_device()):
        cause = failure.message if failure else ""
        return Failure(f"The GPU had a fault. {cause}", may_pass=True, spoiled_the_device=True)
    return failure


def _attempt(backend: Backend, work: Work) -> Failure | None:
    try:
        if isinstance(work, Lease):
            (drill.run if work.is_a_check else _run)(backend, work)
        elif isinstance(work, str):
            timing.measure(backend, work)
            watching.watch(backend, work)
        else:
            helper.serve(backend, work)
    except FedforgetError as error:
        return Failure(str(error), may_pass=False)
    except torch.OutOfMemoryError:
        message = "The GPU ran out of memory, even with smaller batches. Use a larger one."
        return Failure(message, may_pass=True, lacked_memory=True)
    except (DBAPIError, OSError, MinioException, HTTPError) as error:
        logger.warning("%s met an outage", work, exc_info=True)
        return Failure(f"The database or the store failed ({type(error).__name__}).", True)
    except Exception as error:  # most likely the operator's own model code
        logger.exception("%s failed", work)
        return Failure(f"{type(error).__name__}: {error}", may_pass=False)
    return None


def _run(backend: Backend, lease: Lease) -> None:
    assignment = Assignment(backend, lease)
    if assignment.wait_for_the_run():
        return
    with backend.blobs.workspace(assignment.model.name) as space:
        files = Files(space, best_device(), assignment.model)
        dispatcher = Dispatcher(assignment, files)
        assignment.bind_records(dispatcher.bind)
        assignment.begin()
        with ThreadPoolExecutor(1) as pool:
            original = pool.submit(files.weights, file_of(assignment.plan.original))
            network, is_verified = assembly.build_network(assignment, files)
        unlearning = assembly.assemble(assignment, files, dispatcher, network, original.result())
        job = unlearning.job
        if pipeline.needs_a_run(assignment):
            pipeline.open_run(assignment, files, job)
            return
        audited, cost = _carry_out(assignment, files, unlearning)
        job.report("publishing", 0)
        with ThreadPoolExecutor(1) as pool:
            staged = pool.submit(files.stage, audited.weights)
            fingerprint = network.fingerprint(audited.weights)
        passes = cost.flops and cost.flops / max(TRAINING_PASSES * network.forward_flops, 1)
        is_usable = is_verified and fingerprint.isfinite().all()
        result = Result(
            blob=staged.result(),
            findings=audited.findings,
            assumptions=assumptions_by_request(assignment, job.federation),
            work=describe_work(
                assignment.plan, job, audited, cost, _absent(assignment, job.federation)
            ),
            fingerprint=fingerprint.tolist() if is_usable else None,
            copies=assembly.copies_in(job.federation),
            seconds_per_example=cost.seconds / passes if cost.exchanges and passes > 1 else None,
        )
        assignment.publish(space, result, making_of(assignment, audited.ledger))


def _carry_out(
    assignment: Assignment, files: Files, unlearning: Unlearning
) -> tuple[Audited, Cost]:
    federation = unlearning.job.federation
    whole = Meter(federation)
    unlearning = _with_what_was_seen(assignment, files, unlearning)
    of_replays = whole.read()
    audited = unlearning.run(_method(assignment, files))
    findings = audited.findings
    if federation.privacy.differential_privacy and findings.exact:
        findings = replace(findings, reasons=[*findings.reasons, pipeline.SPENDS_PRIVACY])
    return replace(
        audited, findings=findings, audit_cost=audited.audit_cost + of_replays
    ), whole.read()


def _absent(assignment: Assignment, federation: Federation) -> Set[str]:
    if assignment.run:
        return federation.retained - set(assignment.run.clients)
    return {*federation.unreachable, *federation.absent}


def _with_what_was_seen(assignment: Assignment, files: Files, unlearning: Unlearning) -> Unlearning:
    """Of how the result is trained: by the pipeline, or by the registered recipe."""
    federation, given = unlearning.job.federation, {each.name: each for each in unlearning.given}
    if assignment.run:
        absent = len(_absent(assignment, federation))
        return replace(
            unlearning, given=[*given.values(), pipeline.assumption_of(assignment)], absent=absent
        )
    uses_the_recipe = assignment.request.method in {"auto", "retrain", "fedcare"}
    if not (uses_the_recipe and federation.retained_sizes) or federation.privacy:
        return unlearning
    found = replays.assumptions_from(replays.Replays(assignment, files, federation))
    return replace(unlearning, given=list((given | {each.name: each for each in found}).values()))


def _method(assignment: Assignment, files: Files) -> Method:
    if assignment.run:
        return pipeline.result_of(assignment, files)
    if upload := assignment.upload:

        def made_elsewhere(job: JobContext) -> Unlearned:
            job.federation.ledger.sources.add("upload")
            step = {"step": "external", "checkpoint": upload.id, "sha256": upload.sha256}
            return Unlearned(files.weights(file_of(upload)), [step])

        return made_elsewhere
    is_finished = assignment.start and assignment.start.is_finished
    if is_finished or not assignment.can_run_its_method:
        return unchanged
    return method_for(assignment.parameters)

"""One job, from its lease to its published result."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import torch
from minio.error import MinioException
from sqlalchemy.exc import DBAPIError
from torch.utils.flop_counter import FlopCounterMode
from urllib3.exceptions import HTTPError

from fedforget.errors import FedforgetError
from fedforget.ml.audit.run import audit
from fedforget.ml.federation.context import JobContext, Meter, Unlearned
from fedforget.ml.methods.auto import auto, escalated
from fedforget.ml.methods.conda import conda
from fedforget.ml.methods.fedcare import fedcare
from fedforget.ml.methods.retrain import retrain
from fedforget.ml.models.network import TRAINING_PASSES, best_device
from fedforget.ml.models.weights import Weights, as_registered, for_computing, is_finite
from fedforget.protocol.findings import Cost, Findings
from fedforget.protocol.parameters import (
    AutoParameters,
    CondaParameters,
    ExternalParameters,
    FedcareParameters,
    Parameters,
    RetrainParameters,
)
from fedforget_server.core.backend import Backend
from fedforget_server.erasures import preflight, publishing
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.erasures.lookup import get_request
from fedforget_server.erasures.requests import parameters_of, plan_for
from fedforget_server.registry.checkpoints import file_of, get_checkpoint
from fedforget_worker import assembly
from fedforget_worker.compute import Failure
from fedforget_worker.files import JobFiles
from fedforget_worker.progress import ProgressReporter
from fedforget_worker.report import describe_work

logger = logging.getLogger(__name__)


def warm_up() -> None:
    """torch loads much of itself on first use. Let that happen before a job is waiting."""
    weight = torch.zeros(1, requires_grad=True, device=best_device())
    with FlopCounterMode(display=False):
        weight.sum().backward()
    torch.optim.SGD([weight]).step()


def attempt(backend: Backend, lease: Lease) -> Failure | None:
    try:
        _run(backend, lease)
    except FedforgetError as error:
        return Failure(str(error), may_pass=False)
    except torch.OutOfMemoryError:
        message = "The GPU ran out of memory, even with smaller batches. Use a larger one."
        return Failure(message, may_pass=True, lacked_memory=True)
    except (DBAPIError, OSError, MinioException, HTTPError) as error:
        logger.warning("Job %s met an outage", lease.job_id, exc_info=True)
        return Failure(f"The database or the store failed ({type(error).__name__}).", True)
    except Exception as error:  # most likely the operator's own model code
        logger.exception("Job %s failed", lease.job_id)
        return Failure(f"{type(error).__name__}: {error}", may_pass=False)
    return None


def _run(backend: Backend, lease: Lease) -> None:
    with backend.write() as db:
        row = lease.job(db)
        request = get_request(db, row.request_id)
        parameters = parameters_of(request)
        plan = plan_for(db, request)
        preflight.check(db, plan, request.method, parameters)
        row.input_checkpoint_id, row.stage = plan.start.id, "loading"
        if plan.stretch:
            plan.stretch.sealed = True
    with backend.blobs.workspace(plan.model.name) as space:
        files = JobFiles(backend, lease, plan, space, best_device())
        result = _compute(files, request.id, parameters, row.memory_failures)
        publishing.publish(backend, lease, plan, result)


def _compute(
    files: JobFiles, request_id: str, parameters: Parameters, memory_failures: int
) -> publishing.Result:
    with ThreadPoolExecutor(1) as pool:
        original = pool.submit(files.weights, file_of(files.plan.start))
        network, is_verified = assembly.build_network(files)
    if memory_failures:
        network.most_at_once = max(2, network.spec.training.batch_size >> memory_failures)
    job, audit_holdout = assembly.build_jobs(
        files, network, original.result(), parameters, ProgressReporter(files.backend, files.lease)
    )
    assembly.check_ids_exist(files, job.federation, request_id)
    probes, manifest = assembly.load_probes(files), files.plan.model.spec.manifest

    def judge(outcome: Unlearned) -> tuple[Weights, Findings, Cost]:
        """What is audited is what is delivered: the weights in their registered types."""
        weights, meter = as_registered(outcome.weights, manifest), Meter(job.federation)
        if not is_finite(weights):
            raise FedforgetError("The method diverged to NaN or infinity. Check its parameters.")
        delivered, audit_job = (
            for_computing(weights, files.device),
            replace(job, holdout=audit_holdout),
        )
        return weights, audit(audit_job, delivered, probes, exact=outcome.exact), meter.read()

    whole = Meter(job.federation)
    outcome = _unlearn(files, job, parameters)
    weights, findings, audit_cost = judge(outcome)
    if isinstance(parameters, AutoParameters) and _must_retrain(parameters, outcome, findings):
        why = f"the verdict was {findings.verdict}, and passed is required"
        outcome = escalated(outcome, why, retrain(job, parameters.rounds))
        weights, findings, audit_cost = judge(outcome)
    if isinstance(parameters, ExternalParameters) and files.plan.start.forgets:
        findings = _doubting_earlier_erasures(findings)
    cost = whole.read()
    job.report("publishing", 0)
    with ThreadPoolExecutor(1) as pool:
        staged, fingerprint = pool.submit(files.stage, weights), network.fingerprint(weights)
    passes = cost.flops and cost.flops / max(TRAINING_PASSES * network.forward_flops, 1)
    return publishing.Result(
        blob=staged.result(),
        exact=outcome.exact,
        findings=findings,
        account=describe_work(files.plan, job, outcome, findings, cost, audit_cost),
        fingerprint=fingerprint.tolist() if is_verified and fingerprint.isfinite().all() else None,
        uninvolved=[
            name
            for name, census in job.federation.census.items()
            # Fewer records than it trained on: it may have deleted the data already.
            if not any(census.forgotten_by_class)
            and sum(census.retained_by_class) >= files.plan.clients[name].examples
        ],
        seconds_per_example=cost.seconds / passes if cost.exchanges and passes > 1 else None,
    )


def _unlearn(files: JobFiles, job: JobContext, parameters: Parameters) -> Unlearned:
    match parameters:
        case AutoParameters():
            return auto(job, parameters)
        case CondaParameters():
            return conda(job, parameters)
        case FedcareParameters():
            return fedcare(job, parameters)
        case RetrainParameters():
            return retrain(job, parameters.rounds)
        case ExternalParameters():
            with files.backend.read() as db:
                given = get_checkpoint(db, parameters.checkpoint)
            step = {"step": "external", "checkpoint": given.id, "sha256": given.sha256}
            return Unlearned(files.weights(file_of(given)), [step])


def _doubting_earlier_erasures(findings: Findings) -> Findings:
    if findings.verdict == "failed":
        return findings
    reason = (
        "This checkpoint was made elsewhere, so it may hold data that an earlier request removed, "
        "and that can no longer be tested. Retraining here would settle it."
    )
    others = findings.reasons if findings.verdict == "inconclusive" else []
    return replace(findings, verdict="inconclusive", reasons=[*others, reason])


def _must_retrain(parameters: AutoParameters, outcome: Unlearned, findings: Findings) -> bool:
    was_retrained = any(step["step"] == "retrain" for step in outcome.steps)
    return parameters.require_passed and findings.verdict != "passed" and not was_retrained

"""Timing a model for the preflight, on the hold-out or on made-up records. No weights are kept."""

import logging
import statistics
import time
from collections.abc import Callable

import torch

from fedforget.ml.federation.context import JobContext, Start
from fedforget.ml.federation.lockstep import Position, least_batch
from fedforget.ml.federation.rounds import Federation
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.methods import planning
from fedforget.ml.models import canaries
from fedforget.ml.models.devices import best_device
from fedforget.ml.models.network import Network, allowed_architectures
from fedforget.ml.models.training import train_locally
from fedforget.ml.models.weights import Weights
from fedforget.protocol.scope import Scope
from fedforget_server.core.backend import Backend
from fedforget_server.erasures.assignments import file_of, pace
from fedforget_worker.files import Files

logger = logging.getLogger(__name__)

LONG_ENOUGH = 0.15  # seconds
BATCHES_AT_ONCE, ROUNDS = 2, 40
SITE_RECORDS = 4096


def measure(backend: Backend, model_name: str, *, unasked: bool = False) -> None:
    if (subject := pace.begin(backend, model_name, unasked=unasked)) is None:
        return
    found = None
    try:
        with backend.blobs.workspace(model_name) as space:
            found = _pace_of(subject, Files(space, best_device(), subject.model))
    except Exception:  # most likely the operator's own model code, which a job would report
        logger.exception("The model could not be timed")
    pace.finish(backend, model_name, found)


def _pace_of(subject: pace.Subject, files: Files) -> pace.Pace | None:
    model, began = subject.model, time.perf_counter()
    network = Network(model.spec, files.device, allowed_architectures(), files.stored_once)
    building = time.perf_counter() - began
    if subject.holdout:
        few = files.records(subject.holdout.blob)
    elif made_up := canaries.decoys(network, model.id_key, frozenset()):
        few = made_up
    else:
        return None
    records = few[torch.arange(SITE_RECORDS) % len(few)]
    start = files.weights(file_of(subject.declared_start)) if subject.declared_start else None
    weights, training = start or network.snapshot(), model.spec.training
    sample = records[: BATCHES_AT_ONCE * training.batch_size]
    plan = _plan_at(LocalSite(network, records, [], model.id_key), start)
    at = Position(weights)
    exchange = _seconds(lambda: plan.lockstep.exchange(at, plan.rate / 100))
    return pace.Pace(
        building,
        _seconds(lambda: train_locally(network, weights, sample, training, 0))
        / (len(sample) * training.local_epochs),
        _seconds(lambda: network.score(weights, sample)) / len(sample),
        exchange / (plan.exchange_cost * plan.full_records),
        exchange
        * planning.FEWEST_STEPS_IN_ALL
        * least_batch(plan.lockstep.federation)
        / plan.lockstep.batch,
        planning.is_fine_tuning(network, start),
        network.trains_only_its_head,
    )


def _plan_at(site: LocalSite, start: Weights | None) -> planning.Plan:
    federation = Federation(site.network, {"": site}, [""], Scope(), Scope())
    job = JobContext(
        federation, {}, None, start=Start(start) if start else None, declared_start=start
    )
    return planning.plan_for(job, ROUNDS)


def _seconds(work: Callable[[], object]) -> float:
    """The first run does not count: it pays for much that the others find ready."""
    times: list[float] = []
    while len(times) < 2 or sum(times[1:]) < LONG_ENOUGH:
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])

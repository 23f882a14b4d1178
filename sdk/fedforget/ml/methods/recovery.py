"""Winning quality back after an edit, on the records that stay."""

import math
from functools import partial
from statistics import median
from typing import Any

from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.head_rounds import HeadRounds
from fedforget.ml.federation.rounds import RecordedRound
from fedforget.ml.methods import planning
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.projection import without_conflict
from fedforget.ml.models.weights import Weights, flatten, with_vector
from fedforget.protocol.budgets import RECOVERY_EPOCHS

RELATIVE_RATE = 0.1  # of a typical matrix's norm, for a step of Muon
WHOLE_EXCHANGES = 16


def can_retrain(job: JobContext) -> bool:
    federation = job.federation
    if federation.privacy or not federation.has_quorum:
        return False
    return (
        bool(federation.retained_sizes)
        and federation.has_quorum
        and federation.can_take_local_steps
    )


def recover_the_whole(job: JobContext, dampened: Weights) -> tuple[Weights, dict[str, Any]]:
    """Every weight trains, and BatchNorm's statistics are measured anew."""
    network = job.network
    stepping = planning.adam_for(network)
    matrices = [w.flatten(1) for name in network.parameter_names if (w := dampened[name]).ndim > 1]
    if network.spec.training.optimizer == "sgd" and matrices:
        size = median(float(matrix.norm()) / math.sqrt(len(matrix)) for matrix in matrices)
        stepping = planning.Stepping("muon", RELATIVE_RATE * size)
    records = RECOVERY_EPOCHS * sum(job.federation.retained_sizes.values())
    plan = planning.sized(job, "recovery", stepping, records, WHOLE_EXCHANGES)
    step = {"step": "recovery", "of": "the whole network", "exchanges": plan.exchanges}
    return plan.train(dampened, partial(job.report, "recovering")), step


def recover(
    job: JobContext,
    unlearned: Weights,
    rounds: int,
    *,
    freeze: bool = True,
    filter_rollback: bool = True,
) -> Weights:
    """FedCARE's (section 3.3): train only the head, and never back toward the original."""
    federation, network = job.federation, job.network
    names = network.head.parameter_names if freeze else network.parameter_names
    if not names:  # the whole head is tied to the backbone
        return unlearned
    original = job.original if filter_rollback else unlearned
    rollback = flatten(original, names) - flatten(unlearned, names)  # Eq. 18
    head = HeadRounds(federation, unlearned, every_record=False)
    everyone = RecordedRound(sorted(federation.retained))
    weights = unlearned
    for done in range(rounds):
        job.report("recovering", done / rounds)
        seed = derive_seed(job.seed, "recovery", done)
        like = federation.schedule[-1 - done % len(federation.schedule)]
        trained = (
            head.train(weights, everyone, seed)
            if freeze
            else federation.train_round(weights, like, seed)
        )
        start = flatten(weights, names)
        step = without_conflict(flatten(trained, names) - start, rollback)  # Eq. 19
        weights = with_vector(trained, names, start + step)
    return weights

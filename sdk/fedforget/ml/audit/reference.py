"""The reference: a model that never saw the data, trained briefly in short rounds.

Most of what FedAvg spends on unlike clients is lost as they drift apart. Short rounds keep them
together, and momentum at the server carries what their short runs cannot build up.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.lockstep import Lockstep, Position, least_batch
from fedforget.ml.federation.replies import DivergedError
from fedforget.ml.federation.rounds import Federation, QuorumError
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.training import train_locally
from fedforget.ml.models.weights import Weights, flatten, is_finite, with_vector
from fedforget.protocol.spec import Training

REFERENCE_ROUNDS = 2.75  # of compute: with relapse and scoring, an audit stays under six
FEWEST_EXCHANGES = 24
LONGEST_SHARE = 0.5
SERVER_MOMENTUM = 0.7
GAIN = 0.7
MOST_SPEED_UP = 5
WARM_UP_EXCHANGES = 3
COOL_DOWN_SHARE = 0.4
LOCAL_EXCHANGES, LOCAL_STEPS, LOCAL_RATE = 4, 16, 0.025
FEWEST_ON_HOLDOUT, STEPS_ON_HOLDOUT = 100, 100


def train_reference(job: JobContext, *, fresh: bool) -> Weights | None:
    """From the declared start, unless `fresh` or there is none. None if sites cannot train one."""
    federation, seed = job.federation, derive_seed(job.seed, "audit")
    fresh = fresh or job.declared_start is None
    if federation.privacy:
        return _on_the_holdout(job, fresh)
    if not federation.retained_sizes or not federation.has_quorum:
        return None

    def train() -> Weights:
        report = partial(job.report, "auditing: training a reference")
        start = job.fresh("audit") if fresh else job.from_declared_start()
        if federation.guarded:
            return _within_policy(federation, start, seed)
        return train_in_short_rounds(federation, start, REFERENCE_ROUNDS, seed, report)

    try:
        return job.cached("reference", f"{'fresh' if fresh else 'declared'}-{seed}", train)
    except (QuorumError, DivergedError):  # which shows nothing, and must not be read as clean
        return None


def _on_the_holdout(job: JobContext, fresh: bool) -> Weights | None:
    """No site of a private model is asked to train."""
    records, network = job.spare_holdout, job.network
    if records is None or len(records) < FEWEST_ON_HOLDOUT:
        return None
    training = network.spec.training
    epochs = math.ceil(STEPS_ON_HOLDOUT / math.ceil(len(records) / training.batch_size))
    start = job.fresh("audit") if fresh else job.from_declared_start()
    weights = train_locally(
        network, start, records, replace(training, local_epochs=epochs), job.seed
    )
    return weights if is_finite(weights) else None


def _within_policy(federation: Federation, weights: Weights, seed: int) -> Weights:
    """A short round is nearly a gradient of few records, which a remote site does not send."""
    if not federation.can_take_local_steps:
        for done in range(math.ceil(REFERENCE_ROUNDS)):
            like = federation.late_round(done)
            weights = federation.train_round(weights, like, derive_seed(seed, done))
        return weights
    records = REFERENCE_ROUNDS * federation.retraining_examples(1)
    batch = max(round(records / LOCAL_EXCHANGES / LOCAL_STEPS), least_batch(federation))
    training = federation.network.spec.training
    is_adam = training.optimizer != "sgd"
    lockstep = Lockstep(federation, batch, seed, "adam" if is_adam else "muon", LOCAL_STEPS)
    at, top = Position(weights), training.lr if is_adam else LOCAL_RATE
    for done in range(LOCAL_EXCHANGES):
        lockstep.exchange(at, top * (1 - done / LOCAL_EXCHANGES))
    return at.weights


def momentum_reached(training: Training, steps: float) -> float:
    """How far SGD moves in its first `steps`, as a share of the same steps at full speed."""
    momentum = training.momentum if training.optimizer == "sgd" else 0
    return 1 - momentum * (1 - float(momentum**steps)) / (steps * (1 - momentum))


def train_in_short_rounds(
    federation: Federation,
    weights: Weights,
    rounds_of_compute: float,
    seed: int,
    report: Callable[[float], None],
) -> Weights:
    training, names = federation.network.spec.training, federation.network.parameter_names
    exchanges = max(FEWEST_EXCHANGES, round(rounds_of_compute / LONGEST_SHARE))
    share = rounds_of_compute / exchanges
    sizes = federation.retained_sizes.values()
    typical_size = sum(size**2 for size in sizes) / max(sum(sizes), 1)
    steps = max(1.0, typical_size * share / training.batch_size) * training.local_epochs
    top_lr = training.lr * GAIN * min(1 / momentum_reached(training, steps), MOST_SPEED_UP)
    velocity = flatten(weights, names) * 0
    for done in range(exchanges):
        report(done / exchanges)
        ramp = min(
            1, (done + 1) / WARM_UP_EXCHANGES, (exchanges - done) / (COOL_DOWN_SHARE * exchanges)
        )
        # Spread over the whole schedule, so that clients who came late or left early all count.
        like = federation.schedule[derive_seed(seed, done) % len(federation.schedule)]
        trained = federation.train_round(
            weights, replace(like, lr=top_lr * ramp), derive_seed(seed, "round", done), share
        )
        reached = flatten(trained, names)
        velocity = SERVER_MOMENTUM * velocity + reached - flatten(weights, names)
        weights = with_vector(trained, names, reached + SERVER_MOMENTUM * velocity)  # Nesterov
    return weights

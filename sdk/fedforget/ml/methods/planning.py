"""The optimiser, rate, batch and length of a training in lockstep, settled before it begins."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.lockstep import Lockstep, Position, cooled, least_batch
from fedforget.ml.federation.rounds import Federation
from fedforget.ml.federation.sites.policy import FEWEST_STEPS
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.initialisation import looks_trained
from fedforget.ml.models.network import TRAINING_PASSES, Network
from fedforget.ml.models.weights import Weights
from fedforget.protocol.budgets import planned_share

# docs/methods.md says what these amount to, and docs/benchmarks.md where they have been tried.
MUON_RATE = 0.1
ADAM_RATE, ADAM_SPEED_UP = 1e-3, 2  # for an SGD recipe; or times the rate of an Adam one
BATCH_SCALE = 0.6  # times the square root of the records that the plan reads
LOCAL_RATE_SHARE = 0.5
LOCAL_BATCH_SCALE = 0.8
FEWEST_STEPS_IN_ALL = 48  # however few the records, an optimiser needs some steps
EXCHANGES_A_ROUND, FEWEST_EXCHANGES, MOST_EXCHANGES = 0.75, 4, 60


class Stepping(NamedTuple):
    optimizer: Literal["muon", "adam"]
    rate: float


@dataclass(frozen=True)
class Plan:
    lockstep: Lockstep
    rate: float
    exchanges: int
    full_records: int  # that a full retraining reads

    @property
    def exchange_cost(self) -> float:
        """As a share of a full retraining."""
        lockstep = self.lockstep
        each = TRAINING_PASSES * lockstep.federation.network.forward_flops
        return max(lockstep.flops / max(each, 1), lockstep.records) / max(self.full_records, 1)

    @property
    def cost(self) -> float:
        return self.exchanges * self.exchange_cost

    def train(self, weights: Weights, report: Callable[[float], None]) -> Weights:
        at = Position(weights)
        for done in range(self.exchanges):
            report(done / self.exchanges)
            self.lockstep.exchange(at, self.rate * cooled(done, self.exchanges))
        return at.weights


def is_fine_tuning(network: Network, start: Weights | None) -> bool:
    """Muon at its full rate would wipe out much of what pre-trained weights know."""
    if network.spec.has_frozen_parameters:
        return True
    return start is not None and looks_trained(start[name] for name in network.parameter_names)


def plan_for(job: JobContext, rounds: int) -> Plan:
    """For `auto`."""
    federation, full = job.federation, job.federation.retraining_examples(rounds)
    fine_tunes = is_fine_tuning(job.network, job.declared_start if job.start else None)
    left = max(rounds - (job.start.rounds_done if job.start else 0), 1) / rounds
    share = planned_share(
        full / sum(federation.retained_sizes.values()),
        is_fine_tuning=fine_tunes,
        takes_local_steps=_takes_local_steps(federation),
        left=left,
    )
    optimizer, rate = adam_for(job.network) if fine_tunes else Stepping("muon", MUON_RATE)
    stepping = Stepping(optimizer, rate * left)
    plan = sized(job, "auto", stepping, share * full, int(EXCHANGES_A_ROUND * left * rounds))
    return replace(plan, full_records=full)


def adam_for(network: Network) -> Stepping:
    training = network.spec.training
    rate = ADAM_RATE if training.optimizer == "sgd" else ADAM_SPEED_UP * training.lr
    return Stepping("adam", rate)


def _takes_local_steps(federation: Federation) -> bool:
    return bool(federation.guarded) or federation.spread


def sized(
    job: JobContext, purpose: str, stepping: Stepping, records: float, exchanges: int
) -> Plan:
    """A plan that costs as much as plain training on `records`, its optimiser included.

    `exchanges` is how many to aim for where they are dear.
    """
    federation, is_local = job.federation, _takes_local_steps(job.federation)
    scale = LOCAL_BATCH_SCALE if is_local else BATCH_SCALE
    batch = max(round(scale * math.sqrt(records)), least_batch(federation))
    fewest = FEWEST_STEPS if is_local else 1
    lockstep = Lockstep(
        federation, batch, derive_seed(job.seed, purpose), stepping.optimizer, fewest
    )
    plan = Plan(lockstep, stepping.rate, 0, round(records))
    steps = max(math.floor(fewest / plan.exchange_cost), FEWEST_STEPS_IN_ALL)
    if not is_local:
        return replace(plan, exchanges=steps)
    exchanges = min(max(exchanges, FEWEST_EXCHANGES), MOST_EXCHANGES, steps // fewest)
    lockstep = replace(lockstep, local_steps=steps // exchanges)
    return Plan(lockstep, LOCAL_RATE_SHARE * stepping.rate, exchanges, plan.full_records)

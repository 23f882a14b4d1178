"""The default: the cheapest way to forget that the sites and the history allow.

Weights that never saw the data cannot hold any of it, whether or not a test could find it there.
Training such weights costs less than repairing an edit, so an edit is only the last resort.
"""

from dataclasses import replace

from fedforget.errors import FedforgetError
from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.federation.replies import DivergedError
from fedforget.ml.methods.conda import conda
from fedforget.ml.methods.fast_retrain import FastRetraining
from fedforget.ml.methods.fedcare import fedcare, obstacle
from fedforget.ml.methods.retrain import retrain, retrain_the_head
from fedforget.protocol.parameters import (
    ASSUMED_ROUNDS,
    AutoParameters,
    CondaParameters,
    FedcareParameters,
)

FAR_SHORT = 0.05  # of its goal. Nearer than this, the audit is left to say whether it will do


def auto(job: JobContext, parameters: AutoParameters) -> Unlearned:
    federation = job.federation
    if not federation.retained_sizes or not federation.has_quorum:
        if job.history is None:
            federation.check_quorum()
            raise FedforgetError("No site has any records left to train on.")
        why = "too few remaining sites to retrain, so an edit, as strong as accuracy allows"
        return escalated(None, why, conda(job, CondaParameters(recover=False)))
    rounds = parameters.rounds or len(federation.recorded)
    if job.network.trains_only_its_head and not federation.under_the_floor:
        return retrain_the_head(job, rounds or ASSUMED_ROUNDS)
    if not federation.can_take_local_steps:
        why = "most records are at sites so small that they send only ordinary rounds"
        return escalated(None, why, retrain(job, rounds or ASSUMED_ROUNDS))
    training = FastRetraining(job, rounds or ASSUMED_ROUNDS, parameters.max_cost)
    if rounds and federation.guarded and training.plan.cost >= 1:
        why = "training is so short that the sites' floors leave nothing to save"
        return escalated(None, why, retrain(job, rounds))
    try:
        outcome = training.run()
    except DivergedError:
        if not rounds or training.cost + 1 > parameters.max_cost:
            raise
        return escalated(None, "training in lockstep diverged", retrain(job, rounds))
    # Where no site is large enough to give a score, nothing says that it went far enough.
    goal = training.meter.original
    is_good = goal > 0 and training.score >= min(goal - FAR_SHORT, training.meter.least_acceptable)
    if is_good or training.cost + 1 > parameters.max_cost:
        return outcome
    why = "it fell short of its goal" if goal else "it had no check"
    if rounds:
        return escalated(outcome, why, retrain(job, rounds))
    if not obstacle(job):
        why += ", and there is no recorded schedule to retrain on"
        return escalated(outcome, why, fedcare(job, FedcareParameters()))
    return outcome


def escalated(tried: Unlearned | None, why: str, final: Unlearned) -> Unlearned:
    earlier = tried.steps if tried else []
    return replace(final, steps=[*earlier, {"step": "auto", "why": why}, *final.steps])

"""The default: retrain exactly, but in short rounds and only for as long as accuracy needs.

Weights that never saw the data cannot hold any of it, whether or not a test could find it there.
So the only thing to check, and to escalate on, is utility. Without sites, it falls back on an edit.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fedforget.ml import utility
from fedforget.ml.federation import over_all
from fedforget.ml.job import Job, Outcome
from fedforget.ml.methods.conda import conda
from fedforget.ml.methods.fedcare import fedcare
from fedforget.ml.methods.retrain import retrain
from fedforget.ml.methods.tuning import holdout_meter
from fedforget.ml.network import derive_seed
from fedforget.ml.short_rounds import train_in_short_rounds
from fedforget.ml.weights import Weights, is_finite
from fedforget.protocol.parameters import (
    AUTO_FIRST_SHARE,
    AutoParameters,
    CondaParameters,
    FedcareParameters,
)

STAGE_SHARES = (AUTO_FIRST_SHARE, 0.2, 0.25, 0.36)  # of a full retraining
CLOSE_ENOUGH = 0.015
LEAST_GAIN = 0.005


def auto(job: Job, parameters: AutoParameters) -> Outcome:
    federation = job.federation
    rounds = parameters.rounds or len(federation.recorded)
    if rounds and federation.census and federation.has_quorum:
        return _retrain_as_needed(job, rounds, parameters.max_cost)
    why = "too few remaining sites to retrain" if rounds else "no recorded schedule to retrain on"
    outcome = conda(job, CondaParameters()) if job.history else fedcare(job, FedcareParameters())
    return replace(outcome, steps=[{"step": "auto", "why": why}, *outcome.steps])


def _retrain_as_needed(job: Job, rounds: int, max_cost: float) -> Outcome:
    measure_drop = _drop_meter(job)
    steps: list[dict[str, Any]] = []
    weights, drop, spent = job.untrained("auto"), math.inf, 0.0
    for stage, share in enumerate(STAGE_SHARES):
        allowed = min(share, max_cost - spent)
        if allowed < share and stage > 0:
            break
        train = partial(
            train_in_short_rounds,
            job.federation,
            weights,
            allowed * rounds,
            derive_seed(job.seed, "auto", stage),
            partial(job.report, f"retraining, stage {stage + 1}"),
        )
        trained = job.kept("progress", f"auto-{stage}", train)
        spent += allowed
        new_drop = measure_drop(trained) if is_finite(trained) else 1.0
        steps.append(
            {
                "step": "short rounds",
                "rounds_of_compute": allowed * rounds,
                "accuracy_drop": new_drop,
            }
        )
        gain = drop - new_drop
        if gain > 0:
            weights, drop = trained, new_drop
        # With less data, even a full retraining may never get back to the original's accuracy.
        if drop <= CLOSE_ENOUGH or gain < LEAST_GAIN:
            break
    if drop > utility.TOLERANCE and spent + 1 <= max_cost:
        steps.append({"step": "auto", "why": "short rounds fell short of the original's accuracy"})
        full = retrain(job, rounds)
        return replace(full, steps=steps + full.steps)
    return Outcome(weights, steps, exact=True)


def _drop_meter(job: Job) -> Callable[[Weights], float]:
    """On the methods' part of the hold-out or, if that is small, on the sites' records."""
    # A class that loses most of its records can still be learned from the rest, given time.
    importance = utility.class_weights(job.federation).sqrt()
    if measure := holdout_meter(job, importance):
        return lambda weights: measure(weights).value
    return partial(_drop_at_sites, job)


def _drop_at_sites(job: Job, weights: Weights) -> float:
    scores = over_all(job.federation.retained_accuracy({"before": job.original, "after": weights}))
    return scores["before"].value - scores["after"].value if scores else 1.0

"""The accuracy that a full retraining would reach, guessed without running one."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

from fedforget.ml.federation import utility
from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.replies import DivergedError
from fedforget.ml.federation.rounds import over_all
from fedforget.ml.methods.tuning import holdout_meter
from fedforget.ml.models.network import derive_seed
from fedforget.ml.models.weights import Weights, is_finite

RECORDS_CHECKED_AT_SITES = 1500
CLEAR_GAIN = 0.01
FIRST_GAIN = 0.03  # short rounds gain a little on FedAvg even where nothing held it back


@dataclass(frozen=True)
class AccuracyMeter:
    checked_on: str
    records: int
    original: float  # 0 where there is nothing to measure on
    _measure: Callable[[Weights], float]

    def accuracy(self, weights: Weights) -> float:
        return self._measure(weights) if is_finite(weights) else 0


def meter_for(job: JobContext) -> AccuracyMeter:
    """On the methods' part of the hold-out or, if that is small, on the sites' records."""
    importance = utility.class_weights(job.federation)
    if job.holdout:
        # Half plain accuracy and half the mean over classes, or a rare class could go unlearned.
        counts = job.holdout.labels.bincount(minlength=len(importance)).float()
        importance *= 1 + counts[counts > 0].mean() / counts.clamp(min=1)
    if meter := holdout_meter(job, importance):
        [original] = job.measure_original(lambda weights: [meter.accuracy(weights)])
        return AccuracyMeter("hold-out", len(meter.records), original, meter.accuracy)

    def at_sites(weights: Weights) -> float:
        by_client = job.federation.retained_accuracy({"model": weights}, RECORDS_CHECKED_AT_SITES)
        return over_all(by_client)["model"].value if by_client else 0

    records = min(sum(job.federation.retained_sizes.values()), RECORDS_CHECKED_AT_SITES)
    [original] = job.measure_original(lambda weights: [at_sites(weights)])
    return AccuracyMeter("retained records", records, original, at_sites)


def accuracy_to_match(
    job: JobContext, meter: AccuracyMeter, share: float, most_rounds: int
) -> tuple[float, int]:
    """The original's, unless the data to forget was holding it back. Also the rounds that it ran.

    To tell, a copy trains on for as long as that clearly helps, each round on a `share` of the
    retained records. Only its accuracy is kept.
    """
    federation = job.federation

    def train_on(weights: Weights) -> tuple[float, int]:
        best, done = meter.original, 0
        with contextlib.suppress(DivergedError):
            while done < most_rounds:
                like, seed = federation.late_round(done), derive_seed(job.seed, "goal", done)
                done += 1
                weights = federation.train_round(weights, like, seed, share)
                reached = meter.accuracy(weights)
                if reached < best + (FIRST_GAIN if done == 1 else CLEAR_GAIN):
                    break
                best = reached
        return best, done

    best, done = job.measure_original(train_on)
    return max(meter.original, best - CLEAR_GAIN), int(done)

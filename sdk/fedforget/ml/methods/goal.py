"""The quality that a fast retraining has to reach, and how it is checked."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from fedforget.ml.federation import utility
from fedforget.ml.federation.context import JobContext
from fedforget.ml.methods.tuning import holdout_meter
from fedforget.ml.models.weights import Weights, is_finite
from fedforget.ml.tasks.base import Task

RECORDS_CHECKED_AT_SITES = 1500
FEWEST_HELD_OUT = 100  # noisy, yet the sites' records would only show what is memorised
SLACK = 0.01
DISAGREEMENT = 0.7  # between two honest models, as a share of either one's errors
LABELS_A_RECORD = 30  # about what a scan or a text is worth, in single labels
RELATIVE_HEADROOM = 0.1
# Their measures are met long before the predicted risks are right. A tenth more loss is a point.
SCORED_ON_LOSS_TOO, LOSS_WORTH = {"binary", "multilabel", "segmentation"}, 0.1
WORST = -1e6


@dataclass(frozen=True)
class QualityMeter:
    """It gives *scores*, of which higher is better and 0.01 is a point, or 1% of the original's."""

    task: Task
    checked_on: str
    records: int
    original_quality: float  # NaN where there is nothing to measure on
    _measure: Callable[[Weights], float]

    @property
    def original(self) -> float:
        """0 where there is nothing to measure on."""
        return max(self._score_of(self.original_quality), 0)

    def score(self, weights: Weights) -> float:
        return self._score_of(self._measure(weights) if is_finite(weights) else math.nan)

    @property
    def least_acceptable(self) -> float:
        """A point under the original's, and one standard error of the comparison."""
        error = RELATIVE_HEADROOM if self.task.measure.is_relative else 1 - self.original
        labels = self.records * (LABELS_A_RECORD if self.task.spec.has_many_labels else 1)
        return self.original - SLACK - math.sqrt(DISAGREEMENT * error / max(labels, 1))

    def _score_of(self, quality: float) -> float:
        measure = self.task.measure
        if measure.is_relative:
            quality = 1 - self.task.loss_between(self.original_quality, quality)
        elif not measure.higher_is_better:
            quality = 1 - quality
        return max(quality, WORST) if math.isfinite(quality) else WORST * measure.is_relative


def meter_for(job: JobContext) -> QualityMeter:
    """On the methods' part of the hold-out or, if that is small, on the sites' records."""
    federation, task = job.federation, job.network.task
    importance = utility.class_weights(federation)
    if job.holdout:
        # Half plain accuracy and half the mean over classes, or a rare class could go unlearned.
        counts = job.holdout.labels.bincount(minlength=len(importance)).float()
        importance *= 1 + counts[counts > 0].mean() / counts.clamp(min=1)
    if meter := holdout_meter(job, importance, FEWEST_HELD_OUT):
        original, original_loss = job.measure_original(meter.quality_and_loss)

        def on_the_holdout(weights: Weights) -> float:
            quality, loss = meter.quality_and_loss(weights)
            if job.network.spec.task not in SCORED_ON_LOSS_TOO:
                return quality
            return min(quality, original + LOSS_WORTH * (1 - loss / max(original_loss, 1e-12)))

        if math.isfinite(original):
            return QualityMeter(task, "hold-out", len(meter.records), original, on_the_holdout)

    def at_sites(weights: Weights, fit_personal: bool = False) -> float:
        models, most = {"model": weights}, RECORDS_CHECKED_AT_SITES
        by_client = federation.retained_quality(models, most, fit_personal=fit_personal)
        return federation.over_all(by_client)["model"].value if by_client else math.nan

    records = min(sum(federation.retained_sizes.values()), RECORDS_CHECKED_AT_SITES)
    [original] = job.measure_original(lambda weights: [at_sites(weights, fit_personal=True)])
    return QualityMeter(task, "retained records", records, original, at_sites)

"""A method's own check of quality, on its part of the hold-out."""

from functools import cached_property

from torch import Tensor

from fedforget.ml.federation.context import JobContext
from fedforget.ml.measures import statistics
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.ml.tasks.base import Scored
from fedforget.protocol.findings import ACCURACY, Estimate

FEWEST_RECORDS, MOST_RECORDS = 500, 3000
FEWEST_OF_MANY_LABELS = 16  # a record of many pixels or tokens says far more than one label does
SURELY_UNDER = 0.02  # for the top of the drop's 95% interval
SLIGHT_DROP = 0.0065  # enough by itself, or a small hold-out would allow nothing


class HoldoutMeter:
    """With `importance`, accuracy counts each record by that much."""

    def __init__(self, job: JobContext, records: Records, importance: Tensor | None) -> None:
        self._job, self.records, self._importance = job, records, importance

    @cached_property
    def _before(self) -> Scored:
        return self._score(self._job.original)

    def _score(self, weights: Weights) -> Scored:
        return self._job.network.score(weights, self.records)

    def drop(self, weights: Weights) -> Estimate | None:
        """The quality lost against the original."""
        return self._job.network.task.drop(self._before, self._score(weights))

    def quality_and_loss(self, weights: Weights) -> tuple[float, float]:
        task, scored, importance = self._job.network.task, self._score(weights), self._importance
        if importance is None:
            return task.quality(*scored.observed), task.mean_loss(scored)
        right = statistics.is_right(*scored.observed).float()
        return float(importance @ right / importance.sum()), task.mean_loss(scored)


def is_slight(drop: Estimate | None) -> bool:
    return drop is not None and (drop.high <= SURELY_UNDER or drop.value <= SLIGHT_DROP)


def holdout_meter(
    job: JobContext, class_weights: Tensor | None = None, fewest: int = FEWEST_RECORDS
) -> HoldoutMeter | None:
    """None with under `fewest` usable records."""
    if job.holdout is None:
        return None
    usable = ~job.holdout.has_label(job.federation.exclude.classes)
    if job.network.task.measure != ACCURACY:
        class_weights = None
    if class_weights is not None:
        usable &= class_weights[job.holdout.labels] > 0
    records = job.holdout[usable][:MOST_RECORDS]
    if job.network.spec.has_many_labels:
        fewest = FEWEST_OF_MANY_LABELS
    elif job.network.task.measure != ACCURACY:
        # A site's records say little: these measures go on rising as a model overfits.
        fewest = min(fewest, FEWEST_RECORDS // 5)
    if len(records) < fewest:
        return None
    return HoldoutMeter(
        job, records, None if class_weights is None else class_weights[records.labels]
    )

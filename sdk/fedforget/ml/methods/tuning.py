"""A method's own check of accuracy, on its part of the hold-out."""

from functools import cached_property

import torch
from torch import Tensor

from fedforget.ml.federation import utility
from fedforget.ml.federation.context import JobContext
from fedforget.ml.measures import statistics
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.protocol.findings import Estimate

FEWEST_RECORDS, MOST_RECORDS = 500, 3000
SURELY_UNDER = 0.02  # for the top of the drop's 95% interval
SLIGHT_DROP = 0.0065  # enough by itself, or a small hold-out would allow nothing


class HoldoutMeter:
    def __init__(self, job: JobContext, records: Records, importance: Tensor) -> None:
        self._job, self.records, self._importance = job, records, importance

    @cached_property
    def _before(self) -> Tensor:
        return self._right(self._job.original)

    def _right(self, weights: Weights) -> Tensor:
        return statistics.is_right(
            self._job.network.logits(weights, self.records), self.records.labels
        )

    def drop(self, weights: Weights) -> Estimate:
        """The accuracy lost against the original."""
        return utility.weighted_drop(self._before, self._right(weights), self._importance)

    def accuracy(self, weights: Weights) -> float:
        return float(self._importance @ self._right(weights).float() / self._importance.sum())


def is_slight(drop: Estimate) -> bool:
    return drop.high <= SURELY_UNDER or drop.value <= SLIGHT_DROP


def holdout_meter(
    job: JobContext, class_weights: Tensor | None = None, fewest: int = FEWEST_RECORDS
) -> HoldoutMeter | None:
    """None with under `fewest` usable records."""
    if job.holdout is None:
        return None
    if class_weights is None:
        class_weights = torch.ones(job.network.spec.num_classes)
    usable = ~job.holdout.has_label(job.federation.exclude.classes)
    records = job.holdout[usable & (class_weights[job.holdout.labels] > 0)][:MOST_RECORDS]
    if len(records) < fewest:
        return None
    return HoldoutMeter(job, records, class_weights[records.labels])

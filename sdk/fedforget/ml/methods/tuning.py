"""A method's own check of accuracy, on its part of the hold-out."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedforget.ml import statistics, utility
from fedforget.ml.job import Job
from fedforget.ml.weights import Weights
from fedforget.protocol.findings import Estimate

FEWEST_RECORDS, MOST_RECORDS = 500, 3000
SURELY_UNDER = 0.02  # for the top of the drop's 95% interval
SLIGHT_DROP = 0.0065  # enough by itself, or a small hold-out would allow nothing

DropMeter = Callable[[Weights], Estimate]


def is_slight(drop: Estimate) -> bool:
    return drop.high <= SURELY_UNDER or drop.value <= SLIGHT_DROP


def holdout_meter(
    job: Job, class_weights: Tensor | None = None, fewest: int = FEWEST_RECORDS
) -> DropMeter | None:
    """Measures the accuracy lost against the original. None with under `fewest` usable records."""
    if job.holdout is None:
        return None
    if class_weights is None:
        class_weights = torch.ones(job.network.spec.num_classes)
    usable = ~job.holdout.has_label(job.federation.exclude.classes)
    records = job.holdout[usable & (class_weights[job.holdout.labels] > 0)][:MOST_RECORDS]
    if len(records) < fewest:
        return None

    def right(weights: Weights) -> Tensor:
        return statistics.is_right(job.network.logits(weights, records), records.labels)

    before, importance = right(job.original), class_weights[records.labels]
    return lambda weights: utility.weighted_drop(before, right(weights), importance)

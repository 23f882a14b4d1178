"""Margins, rates and ranks, with 95% intervals."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from fedforget.protocol.findings import ByModel, Estimate

Z = 1.96


def margins(logits: Tensor, labels: Tensor) -> Tensor:
    """The log-odds of each record's label. Unlike the loss, it does not saturate."""
    own = labels[:, None].to(logits.device)
    return logits.gather(1, own)[:, 0] - logits.scatter(1, own, -math.inf).logsumexp(1)


def is_right(logits: Tensor, labels: Tensor) -> Tensor:
    return (logits.argmax(1) == labels) & logits.isfinite().all(1)


def rate(hits: float, count: int) -> Estimate:
    """With Wilson's interval, which holds near 0 and 1 and for small counts."""
    share, spread = hits / count, Z**2 / count
    centre = (share + spread / 2) / (1 + spread)
    half = Z * math.sqrt(share * (1 - share) / count + spread / (4 * count)) / (1 + spread)
    return Estimate(share, max(centre - half, 0), min(centre + half, 1), count)


def rate_of(hits: Tensor) -> Estimate:
    return rate(float(hits.sum()), len(hits))


def accuracies(logits: Mapping[str, Tensor], labels: Tensor) -> ByModel:
    return {name: rate_of(is_right(outputs, labels)) for name, outputs in logits.items()}


def pooled(estimates: Iterable[Estimate]) -> Estimate:
    parts = list(estimates)
    return rate(sum(e.value * e.count for e in parts), sum(e.count for e in parts))


def normal(value: float, variance: float, count: int, floor: float = 0) -> Estimate:
    half = Z * math.sqrt(variance)
    return Estimate(value, max(value - half, floor), min(value + half, 1), count)


def percentiles(values: Tensor, ordered: Tensor) -> Tensor:
    """Each value's place among `ordered`, from 0 to 1. Ties count half. Their mean is an AUC."""
    below = torch.searchsorted(ordered, values)
    return (below + torch.searchsorted(ordered, values, right=True)) / (2 * len(ordered))


def _placements(positives: Tensor, negatives: Tensor) -> tuple[Tensor, Tensor]:
    return (
        percentiles(positives, negatives.sort().values),
        percentiles(negatives, positives.sort().values),
    )


def _delong(above: Tensor, below: Tensor, floor: float = 0) -> Estimate:
    variance = float(above.var() / len(above) + below.var() / len(below))
    return normal(float(above.mean()), variance, len(above), floor)


def auc(positives: Tensor, negatives: Tensor) -> Estimate:
    """With DeLong's interval."""
    return _delong(*_placements(positives, negatives))


def auc_drop(before: Tensor, after: Tensor, is_positive: Tensor) -> Estimate:
    """Between two models' scores for the same records, with DeLong's paired interval."""
    one, other = (_placements(s[is_positive], s[~is_positive]) for s in (before, after))
    return _delong(one[0] - other[0], one[1] - other[1], floor=-1)

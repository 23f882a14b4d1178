"""Margins, rates and ranks, with 95% intervals."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from fedforget.protocol.findings import ByModel, Estimate

Z = 1.96
JACKKNIFE_BLOCKS = 40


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


def aucs(scores: Tensor, is_positive: Tensor, fewest: int) -> Tensor:
    """Of each column. NaN where it has under `fewest` positives or negatives."""
    columns = scores.T.double().nan_to_num(0).contiguous()
    ordered = columns.sort().values
    ranks = torch.searchsorted(ordered, columns) + torch.searchsorted(ordered, columns, right=True)
    positives = is_positive.sum(0)
    negatives = len(scores) - positives
    above = (ranks * is_positive.T).sum(1).double() / 2 - positives.double().square() / 2
    is_rare = torch.minimum(positives, negatives) < fewest
    return (above / (positives * negatives)).masked_fill(is_rare, math.nan)


def recalls(logits: Tensor, labels: Tensor) -> Tensor:
    """Of each class; NaN for one with no record."""
    classes = logits.shape[1]
    found = labels[is_right(logits, labels)].bincount(minlength=classes)
    return found / labels.bincount(minlength=classes)


def weighted_drop(before: Tensor, after: Tensor, weights: Tensor) -> Estimate:
    """From which records each model gets right."""
    total = float(weights.sum())
    lost = before.float() - after.float()
    drop = float(weights @ lost) / total
    # One record's worth is added, so that a few records that all agree do not look certain.
    variance = (float(weights.square() @ (lost - drop).square()) + 1) / total**2
    return normal(drop, variance, int((weights > 0).sum()), floor=-1)


def unpaired_drop(before: Estimate, after: Estimate) -> Estimate:
    """From two rates alone, by Newcombe's interval."""
    drop = before.value - after.value
    return Estimate(
        drop,
        drop - math.hypot(before.value - before.low, after.high - after.value),
        drop + math.hypot(before.high - before.value, after.value - after.low),
        after.count,
    )


def weighted_mean(estimates: Sequence[Estimate]) -> Estimate:
    """Of independent estimates, each by its number of records."""
    count = sum(e.count for e in estimates)
    value = sum(e.value * e.count for e in estimates) / count
    below = math.hypot(*((e.value - e.low) * e.count for e in estimates)) / count
    above = math.hypot(*((e.high - e.value) * e.count for e in estimates)) / count
    return Estimate(value, value - below, value + above, count)


def jackknife(
    statistic: Callable[[Tensor], Tensor], count: int, floor: float, ceiling: float
) -> dict[int, Estimate]:
    """An interval for each value that `statistic` gives for some rows, where it is defined.

    Blocks of neighbouring rows are left out in turn, so one person's rows mostly go together.
    """
    rows = torch.arange(count)
    whole = statistic(rows).double()
    if not len(whole) or count < 2:
        return {}
    blocks = min(JACKKNIFE_BLOCKS, count)
    block_of = rows * blocks // count
    parts = torch.stack([statistic(rows[block_of != block]).double() for block in range(blocks)])
    variances = (blocks - 1) * (parts - parts.nanmean(0)).square().nanmean(0)
    student = Z + (Z**3 + Z) / (4 * (blocks - 1))  # Fisher's expansion of the t quantile
    halves = (student * variances.sqrt()).tolist()
    return {
        index: Estimate(value, max(value - half, floor), min(value + half, ceiling), count)
        for index, (value, half) in enumerate(zip(whole.tolist(), halves, strict=True))
        if math.isfinite(value + half)
    }

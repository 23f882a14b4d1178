"""How much accuracy was lost, and how much of each class stays to be learned from."""

import math

import torch
from torch import Tensor

from fedforget.ml.federation.rounds import Federation
from fedforget.ml.measures import statistics
from fedforget.protocol.findings import Estimate


def class_counts(federation: Federation) -> tuple[Tensor, Tensor]:
    """The records of each class that stay, and that go, at the sites that answered."""
    kept = torch.zeros(federation.network.spec.num_classes)
    lost = torch.zeros_like(kept)
    for census in federation.census.values():
        kept += torch.tensor(census.retained_by_class)
        lost += torch.tensor(census.forgotten_by_class)
    return kept, lost


def class_weights(federation: Federation) -> Tensor:
    """For each class, the share of its training records that stays."""
    kept, lost = class_counts(federation)
    # A site that cannot be asked may hold any class.
    shares = torch.ones_like(kept) if federation.unreachable else kept / (kept + lost).clamp(min=1)
    return shares.index_fill(0, torch.tensor(sorted(federation.exclude.classes)).long(), 0)


def weighted_drop(before: Tensor, after: Tensor, weights: Tensor) -> Estimate:
    """From which records each model gets right."""
    total = float(weights.sum())
    lost = before.float() - after.float()
    drop = float(weights @ lost) / total
    # One record's worth is added, so that a few records that all agree do not look certain.
    variance = (float(weights.square() @ (lost - drop).square()) + 1) / total**2
    return statistics.normal(drop, variance, int((weights > 0).sum()), floor=-1)


def unpaired_drop(before: Estimate, after: Estimate) -> Estimate:
    """From two rates alone, by Newcombe's interval."""
    drop = before.value - after.value
    return Estimate(
        drop,
        drop - math.hypot(before.value - before.low, after.high - after.value),
        drop + math.hypot(before.high - before.value, after.value - after.low),
        after.count,
    )

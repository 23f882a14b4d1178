"""How much of each class stays to be learned from."""

import torch
from torch import Tensor

from fedforget.ml.federation.rounds import Federation


def class_counts(federation: Federation) -> tuple[Tensor, Tensor]:
    """The records of each class that stay, and that go, at the sites that answered."""
    kept = torch.zeros(federation.network.spec.record_classes)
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

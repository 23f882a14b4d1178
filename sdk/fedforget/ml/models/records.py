"""Labelled records, and subsets of them that copy nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedforget.protocol.marks import FIRST_ROWS

EVALUATION_BATCH_VALUES = 2**18
MOST_EVALUATION_RECORDS = 1024


class Inputs(Protocol):
    """A tensor, or anything else that gives a batch for a tensor of row numbers."""

    def __getitem__(self, rows: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Records:
    source: Inputs
    rows: Tensor
    labels: Tensor

    @classmethod
    def of(cls, inputs: Inputs, labels: Tensor) -> "Records":
        return cls(inputs, torch.arange(len(labels)), labels.long().cpu())

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> "Records":
        return Records(self.source, self.rows[index], self.labels[index])

    @property
    def inputs(self) -> Tensor:
        return self.source[self.rows]

    def has_label(self, classes: frozenset[int]) -> Tensor:
        return torch.isin(self.labels, torch.tensor(sorted(classes), dtype=torch.long))

    def sample(self, most: int, generator: torch.Generator) -> "Records":
        return self[torch.randperm(len(self), generator=generator)[:most]]

    def shuffled_batches(self, size: int, generator: torch.Generator) -> Iterator["Records"]:
        return self.sample(len(self), generator).batches(size)

    def batches(self, size: int) -> Iterator["Records"]:
        """Of nearly equal size, and none of one record: BatchNorm needs two."""
        for batch in torch.arange(len(self)).tensor_split(math.ceil(len(self) / size)):
            yield self[batch if len(batch) > 1 else batch.repeat(2)]

    def in_order(self, most: int) -> Iterator["Records"]:
        """Batches for a forward pass, smaller for larger inputs."""
        if len(self) == 0:
            return
        fitting = EVALUATION_BATCH_VALUES // self[:1].inputs.numel()
        size = min(max(fitting, 16), MOST_EVALUATION_RECORDS, most)
        for start in range(0, len(self), size):
            yield self[start : start + size]

    def arrays(self) -> Iterator[NDArray[Any]]:
        """The inputs, in order, for fingerprints."""
        for batch in self.in_order(FIRST_ROWS):
            inputs = batch.inputs
            yield (inputs.float() if inputs.is_floating_point() else inputs).numpy(force=True)


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)

"""Labelled records, and subsets of them that copy nothing."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedforget.ml.tasks.base import Batch, first_input
from fedforget.protocol.marks import FIRST_ROWS
from fedforget.protocol.records import (
    NAMED_INPUT,
    RecordsError,
    check_inputs,
    for_fingerprints,
    tidy_labels,
)
from fedforget.protocol.spec import ModelSpec

EVALUATION_BATCH_VALUES = 2**18
MOST_EVALUATION_RECORDS = 1024


class Source(Protocol):
    def read(self, rows: Tensor, /) -> tuple[Batch, Tensor]:
        """The inputs and labels of these rows. They are read together, as a crop changes both."""

    @property
    def most_in_a_fingerprint_batch(self) -> int:
        """1 where a record's padding depends on the others in its batch."""


@dataclass(frozen=True)
class InMemory:
    inputs: Batch
    labels: Tensor
    most_in_a_fingerprint_batch: int = FIRST_ROWS

    def read(self, rows: Tensor) -> tuple[Batch, Tensor]:
        near = rows.to(first_input(self.inputs).device, non_blocking=True)  # or a GPU would drain
        return each_input(self.inputs, lambda tensor: tensor[near]), self.labels[rows]


@dataclass(frozen=True)
class Records:
    source: Source
    rows: Tensor
    labels: Tensor  # each record's class; 0 where the task has none

    @classmethod
    def of(cls, inputs: Batch, labels: Tensor) -> "Records":
        """Each of one class."""
        labels = labels.long().cpu()
        return cls(InMemory(inputs, labels), torch.arange(len(labels)), labels)

    @classmethod
    def for_model(cls, spec: ModelSpec, inputs: Batch, labels: Tensor) -> "Records":
        """From inputs and labels as people have them."""
        inputs, labels = tidy_batch(spec, inputs, labels)
        classes = labels if spec.has_classes else torch.zeros(len(labels), dtype=torch.long)
        return cls(InMemory(inputs, labels), torch.arange(len(labels)), classes)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Tensor | slice) -> "Records":
        return Records(self.source, self.rows[index], self.labels[index])

    def read(self) -> tuple[Batch, Tensor]:
        return self.source.read(self.rows)

    @property
    def inputs(self) -> Tensor:
        """For a model that takes one tensor."""
        return first_input(self.read()[0])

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
        for batch in self.in_order(self.source.most_in_a_fingerprint_batch):
            inputs = batch.read()[0]
            columns = [inputs] if isinstance(inputs, Tensor) else list(inputs.values())
            yield for_fingerprints([_as_array(column) for column in columns])


def each_input(inputs: Batch, change: Callable[[Tensor], Tensor]) -> Batch:
    if isinstance(inputs, Tensor):
        return change(inputs)
    return {name: change(tensor) for name, tensor in inputs.items()}


def by_file_name(inputs: Batch) -> dict[str, Tensor]:
    if isinstance(inputs, Tensor):
        return {"inputs": inputs}
    return {NAMED_INPUT + name: tensor for name, tensor in inputs.items()}


def inputs_in(tensors: Mapping[str, Tensor]) -> Batch:
    """Of a file of records."""
    named = {
        n.removeprefix(NAMED_INPUT): t for n, t in tensors.items() if n.startswith(NAMED_INPUT)
    }
    return named or tensors["inputs"]


def tidy_batch(spec: ModelSpec, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
    """Checked against the model, with the inputs in its order and the labels in its task's form."""
    columns = by_file_name(inputs)
    kinds = {n: (t.shape[1:], str(t.dtype).removeprefix("torch.")) for n, t in columns.items()}
    check_inputs(spec, kinds)
    if not isinstance(inputs, Tensor):
        inputs = {each.name: inputs[each.name] for each in spec.named_inputs}
    tidy = tidy_labels(spec, _as_array(labels), first_input(inputs).shape[1:])
    if any(len(column) != len(tidy) for column in columns.values()):
        raise RecordsError(f"there are {len(tidy)} labels for {len(first_input(inputs))} records")
    return inputs, torch.from_numpy(tidy)


def _as_array(tensor: Tensor) -> NDArray[Any]:
    return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def seeded(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)

"""The seam between a model's job and everything that trains or judges it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from fedforget.errors import FedforgetError
from fedforget.ml.measures import statistics
from fedforget.protocol.findings import ClassMeasure, Estimate, Measure
from fedforget.protocol.spec import ModelSpec

Batch = Tensor | dict[str, Tensor]


@dataclass(frozen=True)
class Scored:
    """One model on some records. Each tensor has a row for each record."""

    observed: tuple[Tensor, ...]
    margins: Tensor  # the higher, the better the model knows the record

    def __len__(self) -> int:
        return len(self.margins)

    def __getitem__(self, rows: Tensor | slice) -> "Scored":
        return Scored(tuple(tensor[rows] for tensor in self.observed), self.margins[rows])

    @property
    def logits(self) -> Tensor:
        """Where each record has one class."""
        return self.observed[0]


class Task(ABC):
    """Subclass this for a job that is not built in. Only `losses` has to be written.

    Quality is then the mean loss. For a measure of your own, set `measure` and write `quality`.
    """

    measure: ClassVar[Measure] = Measure("loss", higher_is_better=False, is_relative=True)
    group_measure: ClassVar[ClassMeasure] = "ranking"

    def __init__(self, spec: ModelSpec) -> None:
        self.spec, self.training = spec, spec.training

    @abstractmethod
    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Each record's loss, for a batch."""

    def training_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """What a step of training lowers."""
        return self.losses(outputs, labels).mean()

    def observe(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        """What `quality` needs of a batch, a row for each record. Keep it small."""
        if type(self).quality is Task.quality:
            return (self.losses(outputs, labels),)
        return outputs, labels

    def quality(self, *observed: Tensor) -> float:
        """The measure, over records. It gets outputs and labels, unless `observe` is written."""
        return float(observed[0].mean())

    def group_quality(self, *observed: Tensor) -> Tensor:
        """The measure of each label or structure; NaN for one that is too rare to judge."""
        return torch.empty(0)

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """What the membership tests compare."""
        return -self.losses(outputs, labels)

    def mean_loss(self, scored: Scored) -> float:
        return -float(scored.margins.mean())

    def membership_table(self, scored: Scored) -> Tensor:
        return scored.margins[:, None]

    def random_labels(self, inputs: Batch, random: torch.Generator) -> Tensor | None:
        """For canaries: labels that no model could guess. None if the task has no such labels."""
        return None

    def prepare(self, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        """A batch as the model and the losses take it."""
        return _without_padding(inputs), labels

    @classmethod
    def outputs(cls, returned: object) -> Tensor:
        """From what the model returns."""
        if isinstance(returned, Mapping):
            returned = returned.get("logits", returned.get("out"))
        outputs = getattr(returned, "logits", returned)
        if not isinstance(outputs, Tensor) or outputs.ndim == 0:
            raise FedforgetError(
                "The model must return a tensor with a row for each record, "
                "or a mapping or an object with `logits`."
            )
        return outputs

    @classmethod
    def width(cls, outputs: Tensor) -> int:
        """How many columns the model has."""
        return outputs.shape[1] if outputs.ndim > 1 else 1

    @classmethod
    def group_count(cls, outputs: Tensor) -> int:
        """How many classes, labels or structures have names."""
        return 0

    def estimate(self, scored: Scored) -> Estimate | None:
        """None where these records do not define the measure."""
        return self._interval(lambda rows: self._quality(scored[rows]), len(scored), floor=0)

    def drop(self, before: Scored, after: Scored) -> Estimate | None:
        """The quality lost, between two models on the same records."""

        def lost(rows: Tensor) -> float:
            return self.loss_between(self._quality(before[rows]), self._quality(after[rows]))

        return self._interval(lost, len(before), floor=-1)

    def group_estimates(self, scored: Scored) -> dict[int, Estimate]:
        return statistics.jackknife(
            lambda rows: self.group_quality(*scored[rows].observed), len(scored), 0, 1
        )

    def group_drops(self, before: Scored, after: Scored) -> dict[int, Estimate]:
        def lost(rows: Tensor) -> Tensor:
            one, other = (self.group_quality(*each[rows].observed) for each in (before, after))
            return one - other

        return statistics.jackknife(lost, len(before), -1, 1)

    def pooled(self, estimates: Iterable[Estimate]) -> Estimate:
        """Several sites' figures as one."""
        return statistics.weighted_mean(list(estimates))

    def loss_between(self, before: float, after: float) -> float:
        lost = before - after if self.measure.higher_is_better else after - before
        return lost / max(abs(before), 1e-12) if self.measure.is_relative else lost

    def _quality(self, scored: Scored) -> float:
        return float(self.quality(*scored.observed))

    def _interval(self, of: Callable[[Tensor], float], count: int, floor: float) -> Estimate | None:
        bounds = (-math.inf, math.inf) if self.measure.is_relative else (floor, 1)
        return statistics.jackknife(lambda rows: torch.tensor([of(rows)]), count, *bounds).get(0)

    def _class_weights(self, like: Tensor) -> Tensor | None:
        weights = self.training.class_weights
        return like.new_tensor(weights) if weights else None


class PositiveLossTask(Task, ABC):
    """Its losses are never negative, and a memorised record's is near 0."""

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return -(self.losses(outputs, labels) + 1e-6).log()

    def mean_loss(self, scored: Scored) -> float:
        return float(scored.margins.neg().exp().mean())


def first_input(inputs: Batch) -> Tensor:
    return inputs if isinstance(inputs, Tensor) else next(iter(inputs.values()))


def _without_padding(inputs: Batch) -> Batch:
    """Stored sequences are padded to the longest of all, and a batch needs only its own longest."""
    mask = None if isinstance(inputs, Tensor) else inputs.get("attention_mask")
    if isinstance(inputs, Tensor) or mask is None or mask.ndim != 2 or not mask.any():
        return inputs
    length = int(mask.any(0).nonzero().max()) + 1
    return {n: t[:, :length] if t.shape[:2] == mask.shape else t for n, t in inputs.items()}

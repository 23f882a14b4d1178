"""Each record is of one class."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from fedforget.errors import FedforgetError
from fedforget.ml.measures import statistics
from fedforget.ml.tasks.base import Batch, Scored, Task, first_input
from fedforget.protocol.findings import ACCURACY, Estimate, Measure


class Multiclass(Task):
    measure = ACCURACY

    @classmethod
    def outputs(cls, returned: object) -> Tensor:
        logits = super().outputs(returned)
        if logits.ndim != 2 or logits.shape[1] < 2:
            raise FedforgetError(
                f"The model returns shape {list(logits.shape)}, and a multiclass model returns "
                '[records, classes]. Say which `task` it has, such as "binary" or "regression".'
            )
        return logits

    @classmethod
    def group_count(cls, outputs: Tensor) -> int:
        return outputs.shape[1]

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, labels, reduction="none")

    def training_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        weights, smoothing = self._class_weights(outputs), self.training.label_smoothing
        return nn.functional.cross_entropy(outputs, labels, weights, label_smoothing=smoothing)

    def margins(self, outputs: Tensor, labels: Tensor) -> Tensor:
        return statistics.margins(outputs, labels)

    def mean_loss(self, scored: Scored) -> float:
        return float(self.training_loss(*scored.observed))

    def membership_table(self, scored: Scored) -> Tensor:
        return scored.logits

    def observe(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        return outputs, labels

    def quality(self, *observed: Tensor) -> float:
        return float(statistics.is_right(*observed).float().mean())

    def estimate(self, scored: Scored) -> Estimate | None:
        return statistics.rate_of(statistics.is_right(*scored.observed))

    def drop(self, before: Scored, after: Scored) -> Estimate | None:
        one, other = (statistics.is_right(*each.observed) for each in (before, after))
        return statistics.weighted_drop(one, other, torch.ones(len(one)))

    def random_labels(self, inputs: Batch, random: torch.Generator) -> Tensor:
        return torch.randint(self.spec.num_classes, (len(first_input(inputs)),), generator=random)

    def group_estimates(self, scored: Scored) -> dict[int, Estimate]:
        right, labels = statistics.is_right(*scored.observed), scored.observed[1]
        return {
            label: statistics.rate_of(right[labels == label]) for label in labels.unique().tolist()
        }

    def pooled(self, estimates: Iterable[Estimate]) -> Estimate:
        return statistics.pooled(estimates)


class Binary(Multiclass):
    """One logit. Beside a column of zeros it is the two logits that the methods expect."""

    measure = Measure("AUROC")

    @classmethod
    def outputs(cls, returned: object) -> Tensor:
        logit = Task.outputs(returned)
        if logit.numel() != len(logit):
            raise FedforgetError(
                f"The model returns shape {list(logit.shape)}, and a binary model returns one "
                'logit for each record. With a column for each class, its task is "multiclass".'
            )
        return nn.functional.pad(logit.reshape(-1, 1), (1, 0))

    @classmethod
    def width(cls, outputs: Tensor) -> int:
        return 1

    def training_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Weights of (1, w) are torch's `pos_weight=w`."""
        target = labels.to(outputs.dtype).reshape(-1)
        target = target + self.training.label_smoothing * (0.5 - target)
        negative, positive = self.training.class_weights or (1, 1)
        log_p = outputs.log_softmax(1)
        return -(negative * (1 - target) * log_p[:, 0] + positive * target * log_p[:, 1]).mean()

    def quality(self, *observed: Tensor) -> float:
        logits, labels = observed
        return float(statistics.aucs(logits[:, 1:], labels[:, None] == 1, fewest=1))

    def estimate(self, scored: Scored) -> Estimate | None:
        risk, is_positive = _risks(scored), scored.observed[1] == 1
        if not _has_both(is_positive):
            return None
        found = statistics.auc(risk[is_positive], risk[~is_positive])
        return Estimate(found.value, found.low, found.high, len(risk))

    def drop(self, before: Scored, after: Scored) -> Estimate | None:
        is_positive = before.observed[1] == 1
        if not _has_both(is_positive):
            return None
        found = statistics.auc_drop(_risks(before), _risks(after), is_positive)
        return Estimate(found.value, found.low, found.high, len(is_positive))

    def pooled(self, estimates: Iterable[Estimate]) -> Estimate:
        return statistics.weighted_mean(list(estimates))


def _risks(scored: Scored) -> Tensor:
    return scored.logits[:, 1].double().nan_to_num(0)


def _has_both(is_positive: Tensor) -> bool:
    return 2 <= int(is_positive.sum()) <= len(is_positive) - 2

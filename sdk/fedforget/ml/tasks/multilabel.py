"""A record has any number of labels, each with a logit of its own."""

import torch
from torch import Tensor, nn

from fedforget.errors import FedforgetError
from fedforget.ml.measures import statistics
from fedforget.ml.tasks.base import Batch, PositiveLossTask, Scored, first_input
from fedforget.protocol.findings import Measure
from fedforget.protocol.orders import FEWEST_SCORED


class Multilabel(PositiveLossTask):
    measure = Measure("mean AUROC")

    @classmethod
    def outputs(cls, returned: object) -> Tensor:
        logits = super().outputs(returned)
        if logits.ndim != 2:
            raise FedforgetError(
                f"The model returns shape {list(logits.shape)}, not [records, labels]."
            )
        return logits

    @classmethod
    def group_count(cls, outputs: Tensor) -> int:
        return outputs.shape[1]

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        each = nn.functional.binary_cross_entropy_with_logits(outputs, labels, reduction="none")
        return each.mean(1)

    def training_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        targets = labels + self.training.label_smoothing * (0.5 - labels)
        return nn.functional.binary_cross_entropy_with_logits(
            outputs, targets, pos_weight=self._class_weights(outputs)
        )

    def mean_loss(self, scored: Scored) -> float:
        logits, labels = scored.observed
        return float(self.training_loss(logits, labels.float()))

    def observe(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        return outputs, labels > 0.5

    def quality(self, *observed: Tensor) -> float:
        return float(statistics.aucs(observed[0], observed[1], fewest=1).nanmean())

    def group_quality(self, *observed: Tensor) -> Tensor:
        return statistics.aucs(observed[0], observed[1], fewest=FEWEST_SCORED)

    def random_labels(self, inputs: Batch, random: torch.Generator) -> Tensor:
        shape = len(first_input(inputs)), self.spec.num_classes
        return torch.randint(2, shape, generator=random).float()

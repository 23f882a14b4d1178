"""Predicting each token from those before it."""

import torch
from torch import Tensor, nn

from fedforget.errors import FedforgetError
from fedforget.ml.tasks.base import Batch, PositiveLossTask, first_input
from fedforget.protocol.findings import Measure
from fedforget.protocol.records import IGNORED

MOST_LOSS = 50  # of a token, on average: its perplexity still fits a float


class CausalLanguageModel(PositiveLossTask):
    measure = Measure("perplexity", higher_is_better=False, is_relative=True)

    @classmethod
    def outputs(cls, returned: object) -> Tensor:
        logits = super().outputs(returned)
        if logits.ndim != 3:
            raise FedforgetError(
                f"The model returns shape {list(logits.shape)}, not [records, tokens, vocabulary]."
            )
        return logits

    @classmethod
    def width(cls, outputs: Tensor) -> int:
        return outputs.shape[2]

    def random_labels(self, inputs: Batch, random: torch.Generator) -> Tensor:
        return first_input(inputs)

    def prepare(self, inputs: Batch, labels: Tensor) -> tuple[Batch, Tensor]:
        """The labels become each place's next token.

        Hugging Face gives the tokens themselves as labels, and others give them already moved.
        """
        tokens = first_input(inputs)
        is_unmoved = ((labels == tokens) | (labels == IGNORED)).all(1, keepdim=True)
        if not isinstance(inputs, Tensor) and "attention_mask" in inputs:
            labels = labels.masked_fill(inputs["attention_mask"] == 0, IGNORED)
        labels = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED).where(is_unmoved, labels)
        inputs, _ = super().prepare(inputs, labels)
        return inputs, labels[:, : first_input(inputs).shape[1]]

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        total, tokens = self.observe(outputs, labels)
        return total / tokens.clamp(min=1)

    def training_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        total = nn.functional.cross_entropy(
            outputs.flatten(0, 1),
            labels.flatten(),
            reduction="sum",
            label_smoothing=self.training.label_smoothing,
        )
        return total / (labels != IGNORED).sum().clamp(min=1)

    def observe(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        each = nn.functional.cross_entropy(
            outputs.flatten(0, 1), labels.flatten(), reduction="none"
        )
        return each.view_as(labels).sum(1), (labels != IGNORED).sum(1)

    def quality(self, *observed: Tensor) -> float:
        total, tokens = observed
        return float((total.double().sum() / tokens.sum()).clamp(max=MOST_LOSS).exp())

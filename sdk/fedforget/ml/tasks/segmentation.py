"""A class for each pixel or voxel. Class 0 is the background."""

import math

import torch
from torch import Tensor, nn

from fedforget.errors import FedforgetError
from fedforget.ml.tasks.base import PositiveLossTask
from fedforget.protocol.findings import Measure
from fedforget.protocol.orders import FEWEST_SCORED
from fedforget.protocol.records import IGNORED

DICE_SMOOTHING = 1.0


class Segmentation(PositiveLossTask):
    measure, group_measure = Measure("Dice"), "overlap"

    @classmethod
    def outputs(cls, returned: object) -> Tensor:
        logits = super().outputs(returned)
        if logits.ndim < 3:
            raise FedforgetError(
                f"The model returns shape {list(logits.shape)}, and a segmentation model returns "
                "[records, classes, ...], or one channel for one structure."
            )
        return logits

    @classmethod
    def group_count(cls, outputs: Tensor) -> int:
        return max(outputs.shape[1], 2)

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        each = nn.functional.cross_entropy(_with_background(outputs), labels, reduction="none")
        return each.flatten(1).sum(1) / (labels != IGNORED).flatten(1).sum(1).clamp(min=1)

    def training_loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        logits, weights = _with_background(outputs), self._class_weights(outputs)
        smoothing = self.training.label_smoothing
        if outputs.shape[1] == 1:  # as torch's binary loss, which does not divide by the weights
            loss = nn.functional.cross_entropy(
                logits, labels, weights, reduction="sum", label_smoothing=smoothing
            ) / (labels != IGNORED).sum().clamp(min=1)
        else:
            loss = nn.functional.cross_entropy(logits, labels, weights, label_smoothing=smoothing)
        if not self.training.dice_weight:
            return loss
        shared, both, _ = (part.sum(0)[1:] for part in _overlap(logits.softmax(1), labels))
        dice = (2 * shared + DICE_SMOOTHING) / (both + DICE_SMOOTHING)
        return loss + self.training.dice_weight * (1 - dice.mean())

    def observe(self, outputs: Tensor, labels: Tensor) -> tuple[Tensor, ...]:
        logits = _with_background(outputs)
        chosen = torch.zeros_like(logits).scatter_(1, logits.argmax(1, keepdim=True), 1)
        return _overlap(chosen, labels)

    def quality(self, *observed: Tensor) -> float:
        return float(_dice(observed, fewest=1).nanmean())

    def group_quality(self, *observed: Tensor) -> Tensor:
        return _dice(observed, fewest=FEWEST_SCORED)


def _with_background(outputs: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(outputs), outputs], 1) if outputs.shape[1] == 1 else outputs


def _overlap(shares: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """By record and class: what the two masks share, their sizes added, and the true size."""
    classes = torch.arange(shares.shape[1], device=shares.device)[:, None]
    labels = labels.flatten(1)[:, None]
    shares, is_true = shares.flatten(2) * (labels != IGNORED), labels == classes
    true_size = is_true.sum(2)
    return (shares * is_true).sum(2), shares.sum(2) + true_size, true_size


def _dice(overlap: tuple[Tensor, ...], fewest: int) -> Tensor:
    """Of each structure that is in at least `fewest` records, over all their pixels together."""
    shared, both, true_size = overlap
    dice = 2 * shared.double().sum(0) / both.double().sum(0)
    dice[0] = math.nan
    return dice.masked_fill((true_size > 0).sum(0) < fewest, math.nan)

"""Whether a model still singles out a class, judged on the hold-out."""

import torch
from torch import Tensor

from fedforget.ml.measures import statistics
from fedforget.protocol.findings import Estimate

MOST_FEATURE_RECORDS = 2000


def recall(logits: Tensor, labels: Tensor, label: int) -> Estimate:
    return statistics.rate_of(logits[labels == label].argmax(1) == label)


def output_auc(logits: Tensor, labels: Tensor, label: int) -> Estimate:
    """How well the class's output ranks its records. No shift or scale of it changes this.

    The output is taken less the mean of the others, since only differences between logits count.
    """
    logits = logits.double().nan_to_num(0)
    others = (logits.sum(1) - logits[:, label]) / (logits.shape[1] - 1)
    signal = logits[:, label] - others
    return statistics.auc(signal[labels == label], signal[labels != label])


def feature_auc(features: Tensor, labels: Tensor, label: int) -> Estimate | None:
    """How well features find the class: a direction from half the records, tried on the rest."""
    flat = features.reshape(len(features), -1)[:MOST_FEATURE_RECORDS].double().cpu().nan_to_num(0)
    flat = (flat - flat.mean(0)) / flat.std(0).clamp(min=1e-9)
    is_member = labels[: len(flat)] == label
    members, others = flat[is_member], flat[~is_member]
    if min(len(members), len(others)) < 4:
        return None
    direction = members[::2].mean(0) - others[::2].mean(0)
    return statistics.auc(torch.mv(members[1::2], direction), torch.mv(others[1::2], direction))

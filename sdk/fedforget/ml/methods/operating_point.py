"""Giving a class back its recall, where a new training only moved the border between classes.

On skewed sites, where the borders end up is mostly chance: two retrainings can differ by 60 points
on a class that both rank equally well. Only the output biases change here, and all that is taken
from the original is its recall of each class on the methods' part of the hold-out.
"""

from dataclasses import replace

import torch
from torch import Tensor

from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.measures import statistics
from fedforget.protocol.orders import FEWEST_SCORED

STEP, MOST_STEPS = 0.05, 400  # in logits
NOTE = (
    "The output biases were moved to keep each class's recall on the hold-out near the original's. "
    "Those recalls are all that the move takes from the original."
)


def restored(job: JobContext, unlearned: Unlearned, slack: float) -> Unlearned | None:
    """The same weights with no class over `slack` below its old recall, if biases can do that."""
    network, holdout = job.network, job.holdout
    spec, weights = network.spec, unlearned.weights
    shape = (spec.outputs or spec.num_classes,)
    biases = [name for name in network.head.parameter_names if weights[name].shape == shape]
    if not (holdout and spec.has_classes) or len(biases) != 1:
        return None
    before, after = (network.logits(w, holdout).cpu() for w in (job.original, unlearned.weights))
    labels = holdout.labels.cpu()
    floor = statistics.recalls(before, labels) - slack
    floor[labels.bincount(minlength=len(floor)) < FEWEST_SCORED] = 0
    floor[sorted(job.federation.exclude.classes)] = 0
    offsets = offsets_reaching(floor, after, labels)
    if offsets is None or not offsets.any():
        return None
    bias = unlearned.weights[biases[0]]
    step = {"step": "operating point", "classes_raised": int((offsets > 0).sum())}
    if len(bias) == 1:  # one logit, for the second class against the first
        offsets = offsets.diff()
    moved = {**unlearned.weights, biases[0]: bias + offsets.to(bias)}
    return replace(unlearned, weights=moved, steps=[*unlearned.steps, step])


def offsets_reaching(floor: Tensor, logits: Tensor, labels: Tensor) -> Tensor | None:
    """Raising a class only lowers the recall of others, so the first offsets found are least."""
    offsets = torch.zeros(len(floor))
    for _ in range(MOST_STEPS):
        is_short = statistics.recalls(logits + offsets, labels) < floor
        if not is_short.any():
            return offsets
        offsets += STEP * is_short
    return None

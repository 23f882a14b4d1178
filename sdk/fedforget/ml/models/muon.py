"""Muon (Jordan et al., 2024) and its use here: every direction of a layer learns alike.

Plain descent spends its steps on the few directions with large gradients. Muon replaces a layer's
step by the nearest orthogonal matrix, and so needs few steps and no tuning to the model.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import torch
from torch import Tensor

from fedforget.ml.models.network import TRAINING_PASSES, Network
from fedforget.ml.models.weights import Weights

MOMENTUM, SQUARES_MOMENTUM = 0.8, 0.95
VECTOR_RATE = 0.25  # for biases and scales, as a share of the matrices' rate
NEWTON_SCHULZ = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalise(matrix: Tensor) -> Tensor:
    """The same singular vectors, with all but the faintest singular values near 1.

    The iteration runs on the Gram matrix of the shorter side, so the longer is read only twice.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    matrix = matrix / matrix.norm().clamp(min=1e-18)
    gram = matrix @ matrix.T
    identity = product = torch.eye(len(gram), device=gram.device)
    for a, b, c in NEWTON_SCHULZ:
        factor = torch.addmm(gram, gram, gram, beta=b, alpha=c).add_(identity, alpha=a)
        product, gram = factor @ product, factor @ gram @ factor
    return product @ matrix


def orthogonalising_flops(shape: Sequence[int]) -> int:
    short, long = sorted([shape[0], math.prod(shape[1:])])
    return 4 * short**2 * long + 8 * len(NEWTON_SCHULZ) * short**3


def affordable(shapes: Mapping[str, Sequence[int]], flops: float) -> dict[str, int]:
    """The matrices that can be orthogonalised within `flops`, cheapest first, with their costs."""
    costs = sorted((orthogonalising_flops(s), name) for name, s in shapes.items() if len(s) > 1)
    totals = accumulate(cost for cost, _ in costs)
    return {name: cost for (cost, name), total in zip(costs, totals, strict=True) if total <= flops}


def _moments(moments: Weights, kind: str, gradients: Weights) -> list[Tensor]:
    for name, gradient in gradients.items():
        if f"{kind}/{name}" not in moments:
            moments[f"{kind}/{name}"] = torch.zeros_like(gradient)
    return [moments[f"{kind}/{name}"] for name in gradients]


@dataclass(frozen=True)
class Optimizer:
    """Muon, with Adam scaled to match where it cannot be used; or, for pre-trained weights, Adam.

    It keeps no state of its own, so the same code steps at the worker and at a site.
    """

    kind: Literal["muon", "adam"]
    orthogonal: Mapping[str, int]  # the matrices that are orthogonalised, with their costs

    @classmethod
    def of(cls, kind: Literal["muon", "adam"], network: Network, batch: int) -> "Optimizer":
        """Wide dense layers would cost more to orthogonalise than to train."""
        names = set(network.parameter_names if kind == "muon" else ())
        shapes = {spec.name: spec.shape for spec in network.exchanged if spec.name in names}
        return cls(kind, affordable(shapes, TRAINING_PASSES * network.forward_flops * batch))

    @property
    def flops(self) -> int:
        return sum(self.orthogonal.values())

    def directions(self, gradients: Weights, moments: Weights, steps: int) -> Weights:
        """What to subtract at a rate of 1. `moments` is updated."""
        now, means = list(gradients.values()), _moments(moments, "mean", gradients)
        torch._foreach_lerp_(means, now, 1 - MOMENTUM)
        nesterov = torch._foreach_lerp(now, means, MOMENTUM)
        ahead = dict(zip(gradients, nesterov, strict=True))
        for name in gradients.keys() & self.orthogonal.keys():
            matrix = orthogonalise(ahead[name].flatten(1))
            tallness = max(1, len(matrix) / matrix.shape[1])
            ahead[name] = matrix.reshape(ahead[name].shape) * math.sqrt(tallness)
        if others := {n: g for n, g in gradients.items() if n not in self.orthogonal}:
            now, squares = list(others.values()), _moments(moments, "squares", others)
            torch._foreach_lerp_(squares, torch._foreach_mul(now, now), 1 - SQUARES_MOMENTUM)
            spreads = torch._foreach_div(squares, 1 - SQUARES_MOMENTUM**steps)
            torch._foreach_sqrt_(spreads)
            torch._foreach_add_(spreads, 1e-8)
            adam = [ahead[name] for name in others]
            torch._foreach_div_(adam, spreads)
            if self.kind == "muon":
                scales = [g[0].numel() ** -0.5 if g.ndim > 1 else VECTOR_RATE for g in now]
                torch._foreach_mul_(adam, scales)
        return ahead

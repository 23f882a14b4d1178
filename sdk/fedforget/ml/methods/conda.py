"""ConDa: dampen the weights that the leaving clients moved far more than the others did."""

import bisect
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedforget.errors import FedforgetError
from fedforget.ml.federation.context import History, JobContext, Unlearned
from fedforget.ml.methods.recovery import can_retrain, recover, recover_the_whole
from fedforget.ml.methods.tuning import holdout_meter, is_slight
from fedforget.ml.models.weights import Weights, flatten, with_vector
from fedforget.protocol.parameters import CondaParameters

# Shares of the weights to try, from 0.01% to 20%.
SHARES = tuple(0.2 * 0.9**step for step in reversed(range(73)))
FEWEST_TUNING_RECORDS = 30  # few, since there are no sites to ask instead
BLIND_SHARE, BLIND_NORM_SHARE = 0.03, 0.08
RATIOS_SAMPLED = 2**20
SHARE_BEFORE_RECOVERY = 0.2
STOPGAP = (
    "This is a stopgap: weights were dampened only as far as quality allows, with no training of "
    "the whole network after it. Follow it with a retraining."
)


def contribution_ratio(history: History) -> Tensor:
    """Eq. 7's ratio, of mean absolute updates. Small where the leavers did most of the moving.

    The means are over updates, not clients, so a client is not hidden by the rounds it sat out.
    """
    ratio = history.everyone / history.leavers
    ratio *= history.leaver_updates / history.everyone_updates
    return ratio.nan_to_num_(nan=math.inf, posinf=math.inf)


def dampen(
    vector: Tensor, ratio: Tensor, alpha: float, dampening: float, upper_bound: float
) -> Tensor:
    """Eq. 8-10, except that a weight that is not chosen stays as it is."""
    factor = (dampening * ratio).clamp_(max=upper_bound)
    return factor.masked_fill_(ratio >= alpha, 1).mul_(vector)


def conda(job: JobContext, parameters: CondaParameters) -> Unlearned:
    if job.history is None:
        raise FedforgetError("ConDa needs the recorded history of the clients to forget.")
    job.report("dampening", 0)
    names = job.network.parameter_names
    ratio = contribution_ratio(job.history())
    vector = flatten(job.original, names)

    def dampened(alpha: float) -> Weights:
        edited = dampen(vector, ratio, alpha, parameters.dampening, parameters.upper_bound)
        return with_vector(job.original, names, edited)

    recovers = parameters.recover and not parameters.recovery_rounds and can_retrain(job)
    if parameters.alpha is not None:
        alpha, why = parameters.alpha, "given"
    elif recovers:  # quality straight after dampening says nothing of quality after recovery
        alpha, why = (
            _cut_offs(ratio, (SHARE_BEFORE_RECOVERY,))[-1],
            "a fixed share, to recover from",
        )
    elif meter := holdout_meter(job, fewest=FEWEST_TUNING_RECORDS):
        alpha = _largest(_cut_offs(ratio, SHARES), lambda a: is_slight(meter.drop(dampened(a))))
        why = "the largest that keeps quality on the hold-out"
    else:
        shares = tuple(share for share in SHARES if share <= BLIND_SHARE)
        alphas = _cut_offs(ratio, shares)
        alpha = _largest(alphas, _moves_little(job, parameters, vector, ratio, alphas[-1]))
        why = "no hold-out to choose on, so a cautious fixed rule"
    weights = dampened(alpha)
    share = int((ratio < alpha).count_nonzero()) / len(ratio)
    steps = [{"step": "conda", "alpha": alpha, "why": why, "share_of_weights": share}]
    if recovers:
        weights, step = recover_the_whole(job, weights)
        return Unlearned(weights, [*steps, step])
    if parameters.recovery_rounds:
        weights = recover(job, weights, parameters.recovery_rounds)
        steps.append({"step": "recovery", "rounds": parameters.recovery_rounds})
    return Unlearned(weights, steps, caveat=STOPGAP)


def _cut_offs(ratio: Tensor, shares: tuple[float, ...]) -> list[float]:
    """For each share, an α just above that many of the ratios. An even sample stands for all."""
    stride = len(ratio) // RATIOS_SAMPLED | 1
    ordered = torch.from_numpy(np.sort(ratio[::stride].cpu().numpy()))  # far faster than torch's
    chosen = ordered[[int(share * len(ordered)) for share in shares]]
    above = chosen[chosen.isfinite()].nextafter(torch.tensor(math.inf))
    return [0.0, *above.unique().tolist()]


def _largest(alphas: list[float], is_safe: Callable[[float], bool]) -> float:
    """The first α changes nothing, so it is always safe."""
    return alphas[bisect.bisect_left(alphas, True, lo=1, key=lambda alpha: not is_safe(alpha)) - 1]


def _moves_little(
    job: JobContext, parameters: CondaParameters, vector: Tensor, ratio: Tensor, largest: float
) -> Callable[[float], bool]:
    """By the root mean square, over tensors, of how far each moves against its own norm."""
    tensors = [job.original[name] for name in job.network.parameter_names]
    norms = torch.stack([tensor.norm() for tensor in tensors])
    ends = torch.tensor([tensor.numel() for tensor in tensors], device=ratio.device).cumsum(0)
    places = (ratio < largest).nonzero()[:, 0]
    weights, ratios = vector[places], ratio[places]
    moves = dampen(weights, ratios, largest, parameters.dampening, parameters.upper_bound) - weights
    squares = (moves / norms[torch.searchsorted(ends, places, right=True)]).nan_to_num(0).square()
    return lambda alpha: (
        float(squares @ (ratios < alpha).float()) <= BLIND_NORM_SHARE**2 * len(norms)
    )

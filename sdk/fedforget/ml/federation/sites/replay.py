"""Whether a recorded update is what the registered recipe makes of this site's records.

Shuffles are not recorded, so one replay cannot tell. The update is held against the spread of
several. Where it lies far outside, likely causes are tried in turn.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedforget.ml.federation.sites.base import Inputs
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.training import train_locally
from fedforget.ml.models.weights import Weights, flatten, with_vector
from fedforget.protocol.orders import Replay, Replayed, ReplayFinding
from fedforget.protocol.spec import Training

FIRST_REPLAYS, USUAL_REPLAYS, REPLAYS_IF_NEAR = 3, 8, 20
# How far an honest update lies from the replays at most, in multiples of their own spread: in its
# weights, in the share of predictions that each class gets, and in how much higher its loss is.
WEIGHTS_WITHIN, SHARES_WITHIN, LOSS_WITHIN = 1.9, 2.6, 4
CLEARLY, NEAR = 0.7, 1.6  # of those
ROUNDING = 0.04  # of the mean's length: all that is left to differ where nothing is random
RECORDS_SCORED = 1000
# A gradient's matrix has a few strong directions, and noise has all alike.
NOISE_RATIO, WHITENESS, LEAST_SIDE, MOST_SIDE = 3, 0.25, 8, 256
SIGNAL = 4  # standard errors
OTHER_RATE = 1.3
WEIGHT_FITS, LEAST_WEIGHTING, EXPLAINED = 4, 1.5, 0.55


@dataclass(frozen=True)
class Reached:
    """Where a round has led."""

    change: Tensor
    loss: Tensor  # on the site's own records
    shares: Tensor  # each class's mean probability
    logits: Tensor  # and its mean logit


@dataclass(frozen=True)
class Comparison:
    mean: Reached
    one: Reached  # of the replays
    distance: float  # an honest update's is under 1
    length: float
    gap: float  # between the update and the mean scaled to fit it, as a share of the update


def _spreads_away(value: Tensor, others: list[Tensor], least_spread: float) -> float:
    count, mean = len(others), sum(others[1:], others[0]) / len(others)
    variance = sum(float((each - mean).square().sum()) for each in others) / (count - 1)
    spread = math.sqrt(variance * (1 + 1 / count) + least_spread**2 + 1e-30)
    return float((value - mean).norm()) / spread


def _compare(update: Reached, replays: list[Reached], before: Reached) -> Comparison:
    changes, losses, shares, logits = (
        list(c) for c in zip(*(vars(r).values() for r in replays), strict=True)
    )
    mean = Reached(
        *(sum(each[1:], each[0]) / len(each) for each in (changes, losses, shares, logits))
    )
    size, gain = max(float(mean.change.norm()), 1e-15), float((before.loss - mean.loss).abs())
    distances = [
        _spreads_away(update.change, changes, ROUNDING * size) / WEIGHTS_WITHIN,
        _spreads_away(update.shares, shares, 0.003) / SHARES_WITHIN,
        _spreads_away(update.loss.maximum(mean.loss), losses, ROUNDING * gain) / LOSS_WITHIN,
    ]
    length = float(update.change @ mean.change) / size**2
    gap = (update.change - length * mean.change).norm() / update.change.norm().clamp(min=1e-30)
    return Comparison(mean, replays[0], min(max(distances), 1e6), length, float(gap))


class Replayer:
    def __init__(self, network: Network, order: Replay, inputs: Inputs, records: Records) -> None:
        self.network, self.records = network, records
        self.seed, self.diagnose = order.seed, order.diagnose
        self.base, self.names = inputs["model"], network.parameter_names
        self.training = replace(network.spec.training, lr=order.lr or network.spec.training.lr)
        self._scored = records.sample(RECORDS_SCORED, seeded(0))
        update = inputs["update"]
        recorded = {
            spec.name: self.base[spec.name] + update[spec.name].to(self.base[spec.name])
            for spec in network.exchanged
            if not spec.tied_to
        }
        self.before = self._reached(self.base)
        self.update = replace(self._reached(recorded), change=flatten(update, self.names))

    def run(self) -> Replayed:
        replays = self._replays(self.training, range(FIRST_REPLAYS))
        seen = _compare(self.update, replays, self.before)
        if idle := self._idle(seen):
            return Replayed("frozen", seen.distance, seen.length, idle)
        if self._is_noisy(seen):
            return Replayed("noise", seen.distance, seen.length)
        if seen.distance > CLEARLY:
            replays += self._replays(self.training, range(FIRST_REPLAYS, USUAL_REPLAYS))
            seen = _compare(self.update, replays, self.before)
        if 1 < seen.distance < NEAR:  # a few replays can miss the rare shuffles that go far
            replays += self._replays(self.training, range(USUAL_REPLAYS, REPLAYS_IF_NEAR))
            seen = _compare(self.update, replays, self.before)
        return Replayed(self._finding(seen), seen.distance, seen.length)

    def _finding(self, seen: Comparison) -> ReplayFinding:
        training = self.training
        if seen.distance <= 1 or self._tried(training, USUAL_REPLAYS, drop_last=True).distance <= 1:
            return "matches"
        if not self.diagnose:
            return "differs"
        if self._class_weights_explain(seen):
            return "class-weights"
        rescaled = replace(training, lr=training.lr * seen.length)
        is_another_rate = seen.length > 0 and abs(math.log(seen.length)) > math.log(OTHER_RATE)
        return (
            "rate"
            if is_another_rate and self._tried(rescaled, USUAL_REPLAYS).distance <= 1
            else "differs"
        )

    def _tried(self, training: Training, count: int, *, drop_last: bool = False) -> Comparison:
        return _compare(self.update, self._replays(training, range(count), drop_last), self.before)

    def _reached(self, weights: Weights) -> Reached:
        network = self.network
        scored = network.score(weights, self._scored)
        logits = scored.logits if network.spec.has_classes else torch.zeros(1, 1)
        change = flatten(weights, self.names) - flatten(self.base, self.names)
        parts = (
            change,
            torch.tensor(network.task.mean_loss(scored)),
            logits.softmax(1).mean(0),
            logits.mean(0),
        )
        return Reached(*(part.nan_to_num(0, 0, 0) for part in parts))

    def _replays(
        self, training: Training, numbers: range, drop_last: bool = False
    ) -> list[Reached]:
        network, replays = self.network, []
        for seed in (derive_seed(self.seed, number) for number in numbers):
            # In float32: bfloat16 would add noise that the recorded round may not have had.
            was_reduced, network.trains_in_bfloat16 = network.trains_in_bfloat16, False
            network.task.training = training
            try:
                batches = self._batches(seed, drop_last)
                trained = train_locally(network, self.base, self.records, training, seed, batches)
            finally:
                network.task.training, network.trains_in_bfloat16 = (
                    network.spec.training,
                    was_reduced,
                )
            replays.append(self._reached(trained))
        return replays

    def _batches(self, seed: int, drop_last: bool) -> Iterator[Records]:
        """As a DataLoader cuts them: a small last batch is much of an update's noise."""
        size, random = self.training.batch_size, seeded(seed)
        for _ in range(self.training.local_epochs):
            parts = torch.randperm(len(self.records), generator=random).split(size)
            for rows in parts:
                if not (drop_last and len(rows) < size and len(parts) > 1):
                    yield self.records[rows if len(rows) > 1 else rows.repeat(2)]

    def _tensors(self, vector: Tensor) -> Weights:
        tensors = with_vector(self.base, self.names, vector)
        return {name: tensors[name] for name in self.names}

    def _idle(self, seen: Comparison) -> list[str]:
        update, mean = self._tensors(self.update.change), self._tensors(seen.mean.change)
        # A change too small for the registered type is lost in the recording.
        kinds = {spec.name: getattr(torch, spec.dtype) for spec in self.network.exchanged}
        return [
            name
            for name, moved in mean.items()
            if not update[name].any()
            and moved.norm() > 10 * torch.finfo(kinds[name]).eps * self.base[name].norm() + 1e-6
        ]

    def _is_noisy(self, seen: Comparison) -> bool:
        """By the weaker directions of the squarest matrix, which training leaves nearly still."""
        cosine = float(torch.cosine_similarity(self.update.change, seen.mean.change, 0))
        if (
            cosine * math.sqrt(len(self.update.change)) < SIGNAL
        ):  # noise alone is no training with noise
            return False
        update, replay = self._tensors(self.update.change), self._tensors(seen.one.change)
        sides = {n: min(len(t), t[0].numel()) for n, t in update.items() if t.ndim > 1}
        name = max(sides, key=sides.__getitem__, default=None)
        if name is None or sides[name] < LEAST_SIDE:
            return False
        matrices = [t.flatten(1)[:MOST_SIDE, : 4 * MOST_SIDE] for t in (update[name], replay[name])]
        recorded, honest, white = (
            torch.linalg.svdvals(matrix.double().cpu())
            for matrix in [*matrices, torch.randn(matrices[0].shape, generator=seeded(0))]
        )
        weak, middle = len(white) * 7 // 8, len(white) // 4
        is_flat = recorded[weak] / recorded[middle] > (1 - WHITENESS) * white[weak] / white[middle]
        kind = next(getattr(torch, s.dtype) for s in self.network.exchanged if s.name == name)
        rounding = torch.finfo(kind).eps * float(self.base[name].abs().mean()) * white[weak]
        return bool(is_flat and recorded[weak] > NOISE_RATIO * (honest[weak] + rounding))

    def _class_weights_explain(self, seen: Comparison) -> bool:
        """Weighting a class by w adds about log w to its logit. That gives weights to try."""
        network = self.network
        if not network.spec.has_classes:
            return False
        is_held = self._scored.labels.bincount(minlength=network.spec.num_classes) > 0
        registered = torch.tensor(self.training.class_weights or [1.0] * len(is_held)).log()
        logs, tried = registered, seen
        for _ in range(WEIGHT_FITS):
            shortfall = self.update.logits - tried.mean.logits
            logs = logs + (shortfall - shortfall[is_held].mean()).clamp(-2, 2) * is_held
            logs = (logs - logs[0]).clamp(-7, 7)
            training = replace(self.training, class_weights=tuple(logs.exp().tolist()))
            tried, change = self._tried(training, FIRST_REPLAYS), (logs - registered)[is_held]
            fits = tried.distance <= 1 or (tried.length > 0 and tried.gap < EXPLAINED * seen.gap)
            if fits and change.max() - change.min() > math.log(LEAST_WEIGHTING):
                return True
        return False

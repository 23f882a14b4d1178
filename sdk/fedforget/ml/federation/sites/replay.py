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
from fedforget.protocol.orders import Replay, Replayed
from fedforget.protocol.spec import Training

FIRST_REPLAYS, MOST_REPLAYS = 3, 8
CLEARLY_WITHIN, WITHIN = 1.5, 2.2  # distances, after the first replays and after all
ROUNDING = 0.04  # of the mean's length: all that is left to differ where nothing is random
# A gradient's matrix has a few strong directions, and noise has all alike.
NOISE_RATIO, WHITENESS, LEAST_SIDE, MOST_SIDE = 3, 0.25, 8, 256
SIGNAL = 4  # standard errors
WEIGHT_FITS, LEAST_WEIGHTING, EXPLAINED = 4, 1.5, 0.55
RECORDS_FOR_WEIGHTS = 1000


@dataclass(frozen=True)
class Comparison:
    mean: Tensor
    one: Tensor  # of the replays
    distance: float
    length: float
    gap: float  # between the update and the mean scaled to fit it, as a share of the update


def _compare(update: Tensor, replays: list[Tensor]) -> Comparison:
    count, mean = len(replays), sum(replays[1:], replays[0]) / len(replays)
    variance = sum(float((each - mean).square().sum()) for each in replays) / max(count - 1, 1)
    size = max(float(mean.square().sum()), 1e-30)
    spread = math.sqrt(variance * (1 + 1 / count) + ROUNDING**2 * size)
    length = float(update @ mean) / size
    gap = float((update - length * mean).norm()) / max(float(update.norm()), 1e-30)
    return Comparison(mean, replays[0], float((update - mean).norm()) / spread, length, gap)


class Replayer:
    def __init__(self, network: Network, order: Replay, inputs: Inputs, records: Records) -> None:
        self.network, self.records = network, records
        self.seed, self.diagnose = order.seed, order.diagnose
        self.base, self.names = inputs["model"], network.parameter_names
        self.start, self.update = (
            flatten(self.base, self.names),
            flatten(inputs["update"], self.names),
        )
        self.training = replace(network.spec.training, lr=order.lr or network.spec.training.lr)

    def run(self) -> Replayed:
        replays = self._replays(self.training, range(FIRST_REPLAYS))
        seen = _compare(self.update, replays)
        if idle := self._idle(seen):
            return Replayed("frozen", seen.distance, seen.length, idle)
        if self._is_noisy(seen):
            return Replayed("noise", seen.distance, seen.length)
        if seen.distance > CLEARLY_WITHIN:
            replays += self._replays(self.training, range(FIRST_REPLAYS, MOST_REPLAYS))
            seen = _compare(self.update, replays)
        if seen.distance <= WITHIN or self._matches(self.training, drop_last=True):
            return Replayed("matches", seen.distance, seen.length)
        if not self.diagnose:
            return Replayed("differs", seen.distance, seen.length)
        if self._class_weights_explain(seen):
            return Replayed("class-weights", seen.distance, seen.length)
        if seen.length > 0 and self._matches(
            replace(self.training, lr=self.training.lr * seen.length)
        ):
            return Replayed("rate", seen.distance, seen.length)
        return Replayed("differs", seen.distance, seen.length)

    def _matches(self, training: Training, *, drop_last: bool = False) -> bool:
        replays = self._replays(training, range(FIRST_REPLAYS + 1), drop_last=drop_last)
        return _compare(self.update, replays).distance <= WITHIN

    def _replays(
        self, training: Training, numbers: range, *, drop_last: bool = False
    ) -> list[Tensor]:
        network, replays = self.network, []
        registered, network.task.training = network.task.training, training
        try:
            for seed in (derive_seed(self.seed, number) for number in numbers):
                batches = self._batches(seed, drop_last)
                trained = train_locally(network, self.base, self.records, training, seed, batches)
                replays.append((flatten(trained, self.names) - self.start).nan_to_num(0))
        finally:
            network.task.training = registered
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
        update, mean = self._tensors(self.update), self._tensors(seen.mean)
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
        cosine = float(torch.cosine_similarity(self.update, seen.mean, 0))
        if cosine * math.sqrt(len(self.update)) < SIGNAL:  # noise alone is no training with noise
            return False
        update, replay = self._tensors(self.update), self._tensors(seen.one)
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
        sample = self.records.sample(RECORDS_FOR_WEIGHTS, seeded(0))
        is_held = sample.labels.bincount(minlength=network.spec.num_classes) > 0

        def mean_logits(update: Tensor) -> Tensor:
            weights = with_vector(self.base, self.names, self.start + update)
            return network.logits(weights, sample).mean(0)

        registered = torch.tensor(self.training.class_weights or [1.0] * len(is_held)).log()
        wanted, logs, tried = mean_logits(self.update), registered, seen
        for _ in range(WEIGHT_FITS):
            logs = self._next_guess(logs, wanted - mean_logits(tried.mean), is_held)
            training = replace(self.training, class_weights=tuple(logs.exp().tolist()))
            tried = _compare(self.update, self._replays(training, range(FIRST_REPLAYS)))
            change = (logs - registered)[is_held]
            is_weighted = change.max() - change.min() > math.log(LEAST_WEIGHTING)
            if is_weighted and tried.length > 0 and tried.gap < EXPLAINED * seen.gap:
                return True
            if is_weighted and tried.distance <= CLEARLY_WITHIN:
                return True
        return False

    def _next_guess(self, logs: Tensor, shortfall: Tensor, is_held: Tensor) -> Tensor:
        logs = logs + (shortfall - shortfall[is_held].mean()).clamp(-2, 2) * is_held
        return (logs - logs[0]).clamp(-7, 7)

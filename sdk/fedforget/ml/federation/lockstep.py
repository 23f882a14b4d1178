"""Training with a strong optimiser, and few steps for each exchange with the sites.

FedAvg loses most of its compute twice over: unlike clients drift apart, and SGD is slow. With one
step for each exchange, sites only say which way is down, and the worker does the stepping. Sites
that send no gradients take several steps, and the worker adds momentum, as in DiLoCo.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch

from fedforget.ml.federation.rounds import Federation
from fedforget.ml.federation.sites import policy
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.muon import Optimizer
from fedforget.ml.models.network import TRAINING_PASSES
from fedforget.ml.models.weights import Weights, between, weighted_average
from fedforget.protocol import orders
from fedforget.protocol.orders import FEWEST_IN_GRADIENT

WARM_UP_STEPS = 3
FULL_RATE_SHARE = 0.3  # of a run. The rate then falls in a straight line to zero
NEWEST_STATISTICS = 0.15  # one step's records are too few for BatchNorm's
BATCH_NORM_STATISTICS = ("running_mean", "running_var")
OUTER_MOMENTUM = 0.4
SMALLEST_BATCH = 4  # times the operator's, for models that are trained on very few at a time


@dataclass
class Position:
    """All that training needs in order to go on."""

    weights: Weights
    moments: Weights = field(default_factory=dict)
    exchanges: int = 0


def cooled(done: int, length: int) -> float:
    """The share of the top rate, for a run of `length` exchanges."""
    return min(1, (length - done) / length / (1 - FULL_RATE_SHARE))


def least_batch(federation: Federation) -> int:
    return min(FEWEST_IN_GRADIENT, SMALLEST_BATCH * federation.network.spec.training.batch_size)


@dataclass(frozen=True)
class Lockstep:
    federation: Federation
    batch: int  # records in a step, over all sites
    seed: int
    optimizer: Literal["muon", "adam"] = "muon"
    local_steps: int = 1

    @cached_property
    def _at_the_worker(self) -> Optimizer:
        return Optimizer.of(self.optimizer, self.federation.network, self.batch)

    @cached_property
    def _fewest(self) -> int:
        """Records in a site's turn."""
        if self.local_steps == 1:
            return least_batch(self.federation)
        return policy.fewest_records(self.federation.network)

    @property
    def records(self) -> int:
        """In an exchange."""
        return self.batch * self.local_steps

    @property
    def flops(self) -> int:
        """Of an exchange, about."""
        flops = TRAINING_PASSES * self.federation.network.forward_flops * self.records
        if self.local_steps == 1:
            return flops + self._at_the_worker.flops
        for turn in self.turns(0).values():
            at_the_site = Optimizer.of(
                self.optimizer, self.federation.network, len(turn) // self.local_steps
            )
            flops += self.local_steps * at_the_site.flops
        return flops

    def turns(self, exchange: int) -> dict[str, range]:
        """Each site's records for this exchange. A small site sits out until it is owed enough."""
        held = self.federation.retained_sizes
        everyone, turns = sum(held.values()), {}
        for place, (name, size) in enumerate(held.items()):
            owed, fewest = self.records * size / everyone, min(size, self._fewest)
            unit = 1 if owed >= fewest else fewest
            stagger = (place + 0.5) / len(held)
            start, stop = (
                unit * math.floor(stagger + each * owed / unit) for each in (exchange, exchange + 1)
            )
            if stop > start:
                turns[name] = range(start, stop)
        return turns

    def exchange(self, at: Position, rate: float) -> None:
        turns, network = self.turns(at.exchanges), self.federation.network
        at.exchanges += 1
        step = self._one_step if self.local_steps == 1 else self._several_steps
        if moved := step(at, turns, rate):
            at.weights = {spec.name: moved[spec.tied_to or spec.name] for spec in network.exchanged}

    def _one_step(self, at: Position, turns: dict[str, range], rate: float) -> Weights:
        federation = self.federation

        def order(name: str) -> orders.Order:
            return orders.Gradient(
                exclude=federation.exclude.at(name),
                seed=derive_seed(self.seed, name),
                start=turns[name].start,
                count=len(turns[name]),
            )

        replied = federation.average(turns, order, {"model": at.weights})
        if not replied:
            return {}
        names = federation.network.parameter_names
        gradients = {name: replied[name] for name in names}
        downhill = self._at_the_worker.directions(gradients, at.moments, at.exchanges)
        rate *= min(1, at.exchanges / WARM_UP_STEPS)
        federation.network.flops += self._at_the_worker.flops
        statistics = {n: t for n, t in replied.items() if n.endswith(BATCH_NORM_STATISTICS)}
        newest = max(NEWEST_STATISTICS, 1 / at.exchanges)
        return replied | between(at.weights, statistics, newest) | _less(at.weights, downhill, rate)

    def _several_steps(self, at: Position, turns: dict[str, range], rate: float) -> Weights:
        federation, small = self.federation, self.federation.under_the_floor
        # Below the sites' floor, they step at the floor and the worker takes a part of the way.
        wanted, rate = rate, max(rate, policy.least_rate(federation.network, self.optimizer))

        def order(name: str) -> orders.Order:
            exclude, seed = federation.exclude.at(name), derive_seed(self.seed, name)
            if name in small:
                return orders.Train(exclude=exclude, seed=derive_seed(seed, at.exchanges))
            return orders.LocalSteps(
                exclude=exclude,
                seed=seed,
                start=turns[name].start,
                count=len(turns[name]),
                steps=self.local_steps,
                optimizer=self.optimizer,
                rate=rate,
            )

        asked = turns.keys() - self._have_sent_enough(small)
        reached = weighted_average(
            (
                self._as_if_stepped(at, reply.weights, rate) if name in small else reply.weights,
                len(turns[name]),
            )
            for name, reply in federation.ask(asked, order, {"model": at.weights})
            if reply.weights
        )
        federation.check_quorum()
        for name in federation.network.parameter_names if reached else ():
            change = (reached[name] - at.weights[name]) * (wanted / rate)
            velocity = at.moments[name] = change + OUTER_MOMENTUM * at.moments.get(name, 0 * change)
            reached[name] = at.weights[name] + change + OUTER_MOMENTUM * velocity  # Nesterov
        return reached

    def _have_sent_enough(self, small: set[str]) -> set[str]:
        """A small site sends at most half as many ordinary rounds as its training did."""
        federation = self.federation
        trained = Counter(name for past in federation.schedule for name in past.clients)
        most = {name: trained[name] / 2 if federation.recorded else math.inf for name in small}
        return {name for name in small if federation.asked[name]["train"] >= most[name]}

    def _as_if_stepped(self, at: Position, trained: Weights, rate: float) -> Weights:
        """An ordinary round moves little, so the worker takes its way as a gradient's."""
        names = self.federation.network.parameter_names
        uphill = {name: at.weights[name] - trained[name] for name in names}
        downhill = self._at_the_worker.directions(uphill, {}, 1)
        return trained | _less(at.weights, downhill, rate * math.sqrt(self.local_steps))


def _less(weights: Weights, directions: Weights, rate: float) -> Weights:
    before = [weights[name] for name in directions]
    after = torch._foreach_sub(before, list(directions.values()), alpha=rate)
    return dict(zip(directions, after, strict=True))

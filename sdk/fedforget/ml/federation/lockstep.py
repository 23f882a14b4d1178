"""Training with one step of a strong optimiser for each exchange with the sites.

FedAvg loses most of its compute twice over: unlike clients drift apart, and their optimiser starts
cold in every round. Here sites only say which way is down, and the server does the stepping.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

from fedforget.ml.federation.rounds import Federation
from fedforget.ml.models import muon
from fedforget.ml.models.network import TRAINING_PASSES, derive_seed
from fedforget.ml.models.weights import Weights, between
from fedforget.protocol import orders
from fedforget.protocol.orders import FEWEST_IN_GRADIENT

WARM_UP_STEPS = 3
AVERAGE_SPAN = 5  # the average forgets at this over the steps so far: it spans their last fifth


@dataclass
class Position:
    """All that training needs in order to go on."""

    weights: Weights
    average: Weights  # of recent weights: it is to them as the end of a cool-down would be
    moments: Weights = field(default_factory=dict)
    steps: int = 0


@dataclass(frozen=True)
class Lockstep:
    federation: Federation
    batch: int  # records in a step, over all sites
    seed: int

    @cached_property
    def _gradient_flops(self) -> int:
        return TRAINING_PASSES * self.federation.network.forward_flops * self.batch

    @cached_property
    def _orthogonal(self) -> dict[str, int]:
        """Wide dense layers would cost more to orthogonalise than to train."""
        network = self.federation.network
        names = set(network.parameter_names)
        shapes = {spec.name: spec.shape for spec in network.spec.manifest if spec.name in names}
        return muon.affordable(shapes, self._gradient_flops)

    @property
    def step_flops(self) -> int:
        return self._gradient_flops + sum(self._orthogonal.values())

    def turns(self, step: int) -> dict[str, range]:
        """Each site's records for this step. A small site sits out until it is owed enough."""
        held = self.federation.retained_sizes
        everyone, turns = sum(held.values()), {}
        for place, (name, size) in enumerate(held.items()):
            owed, fewest = self.batch * size / everyone, min(size, FEWEST_IN_GRADIENT)
            unit = 1 if owed >= fewest else fewest
            stagger = (place + 0.5) / len(held)
            start, stop = (unit * math.floor(stagger + s * owed / unit) for s in (step, step + 1))
            if stop > start:
                turns[name] = range(start, stop)
        return turns

    def step(self, at: Position, rate: float, backbone_share: float = 1) -> None:
        federation, turns = self.federation, self.turns(at.steps)

        def order(name: str) -> orders.Order:
            return orders.Gradient(
                exclude=federation.exclude.at(name),
                seed=derive_seed(self.seed, name),
                start=turns[name].start,
                count=len(turns[name]),
            )

        replied = federation.average(turns, order, {"model": at.weights})
        at.steps += 1
        if not replied:
            return
        rate *= min(1, at.steps / WARM_UP_STEPS)
        for name in federation.network.parameter_names:
            downhill = muon.direction(
                name, replied[name], at.moments, at.steps, orthogonal=name in self._orthogonal
            )
            share = 1 if name in federation.network.head_parameter_names else backbone_share
            replied[name] = at.weights[name].sub(downhill, alpha=rate * share)
        federation.network.flops += sum(self._orthogonal.values())
        manifest = federation.network.spec.manifest
        at.weights = {spec.name: replied[spec.tied_to or spec.name] for spec in manifest}
        newest = AVERAGE_SPAN / (at.steps + AVERAGE_SPAN - 1)
        at.average = between(at.average, at.weights, newest)

"""The sites of one job, asked together."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from fedforget.errors import FedforgetError
from fedforget.ml.federation.sites.base import Inputs, Reply, Site, SiteAbsentError
from fedforget.ml.measures import statistics
from fedforget.ml.models.network import Network, derive_seed
from fedforget.ml.models.weights import Weights, weighted_average
from fedforget.protocol import orders
from fedforget.protocol.findings import ByModel
from fedforget.protocol.orders import Census, Order
from fedforget.protocol.parameters import sites_needed
from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import listed

MOST_SCORED = 5000


class QuorumError(FedforgetError):
    """Too few of the remaining clients can take part."""


@dataclass(frozen=True)
class RecordedRound:
    clients: Sequence[str]
    lr: float | None = None


@dataclass
class Federation:
    network: Network
    sites: Mapping[str, Site]
    members: Collection[str]  # every client that trained, with a site or not
    forget: Scope
    exclude: Scope
    recorded: Sequence[RecordedRound] = ()
    quorum: float = 0.5
    absent: set[str] = field(default_factory=set)
    exchanges: int = 0

    def ask(
        self, clients: Collection[str], order_for: Callable[[str], Order], inputs: Inputs
    ) -> Iterator[tuple[str, Reply]]:
        """Replies in the order of the clients' names, so that sums come out the same each time.

        A site that misses its deadline is left out for the rest of the job.
        """
        present = sorted(set(clients) & self.sites.keys() - self.absent)
        begun = [(name, self.sites[name].begin(order_for(name), inputs)) for name in present]
        self.exchanges += bool(begun)
        for name, wait in begun:
            flops = self.network.flops  # a hosted site counts on this same network
            try:
                reply = wait()
            except SiteAbsentError:
                self.absent.add(name)
                continue
            self.network.flops = flops + reply.summary.flops
            yield name, reply

    @cached_property
    def census(self) -> dict[str, Census]:
        """How many records of each class each site keeps, and loses."""

        def count(name: str) -> Order:
            return orders.Count(exclude=self.exclude.at(name), forget=self.forget.at(name))

        replies = self.ask(self.retained | self.forget.named_clients, count, {})
        return {name: reply.summary.census for name, reply in replies if reply.summary.census}

    @cached_property
    def retained(self) -> frozenset[str]:
        return frozenset(self.members) - self.exclude.clients

    @cached_property
    def retained_sizes(self) -> dict[str, int]:
        """Of the sites that have anything left to train on."""
        sizes = {name: sum(census.retained_by_class) for name, census in self.census.items()}
        return {name: size for name, size in sizes.items() if size}

    @property
    def unreachable(self) -> list[str]:
        return sorted(self.retained - (self.sites.keys() - self.absent))

    @property
    def has_quorum(self) -> bool:
        needed = sites_needed(self.quorum, len(self.retained))
        return len(self.retained) - len(self.unreachable) >= needed

    def check_quorum(self) -> None:
        if not self.has_quorum:
            raise QuorumError(
                f"Fewer than {self.quorum:.0%} of the remaining clients can take part: "
                f"no answer from {listed(self.unreachable)}. Start their agents, then retry."
            )

    @cached_property
    def schedule(self) -> Sequence[RecordedRound]:
        """The recorded rounds, without the clients that leave. Never empty."""
        everyone = sorted(self.retained)
        rounds = [
            replace(past, clients=[c for c in past.clients or everyone if c in self.retained])
            for past in self.recorded
        ]
        return [past for past in rounds if past.clients] or [RecordedRound(everyone)]

    @cached_property
    def round_examples(self) -> float:
        """The records that an average round trains on, with those to forget."""
        held = {
            name: sum(census.retained_by_class) + sum(census.forgotten_by_class)
            for name, census in self.census.items()
        }
        rounds = [past.clients or held for past in self.recorded] or [held]
        return sum(held.get(name, 0) for clients in rounds for name in clients) / len(rounds)

    def late_round(self, back: int) -> RecordedRound:
        """One of the last, at the registered rate: a schedule's own may hardly move the weights."""
        return RecordedRound(self.schedule[-1 - back % len(self.schedule)].clients)

    def retraining_examples(self, rounds: int) -> int:
        """The records that a full retraining reads, counted each time that it does."""
        sizes = [sum(self.retained_sizes.get(c, 0) for c in past.clients) for past in self.schedule]
        return round(rounds * sum(sizes) / len(sizes)) * self.network.spec.training.local_epochs

    def average(
        self, clients: Collection[str], order_for: Callable[[str], Order], inputs: Inputs
    ) -> Weights:
        """FedAvg over the replies. Empty if none of these clients has anything to train on."""
        replies = self.ask(clients, order_for, inputs)
        mean = weighted_average((reply.weights, reply.summary.examples) for _, reply in replies)
        self.check_quorum()
        return mean

    def train_round(
        self, weights: Weights, like: RecordedRound, seed: int, share: float = 1.0
    ) -> Weights:
        """An ordinary round, on retained data."""
        registered = self.network.spec.training
        training = replace(registered, lr=like.lr or registered.lr)

        def train(name: str) -> Order:
            return orders.Train(
                exclude=self.exclude.at(name),
                training=training,
                seed=derive_seed(seed, name),
                share=share,
            )

        return self.average(like.clients, train, {"model": weights}) or weights

    def retained_accuracy(self, models: Inputs, most: int = MOST_SCORED) -> dict[str, ByModel]:
        """By client, on about `most` records in all. Very small sites are left out."""
        held = self.retained_sizes
        share = most / max(sum(held.values()), 1)

        def score(name: str) -> Order:
            most_here = math.ceil(share * held[name])
            return orders.ScoreRetained(exclude=self.exclude.at(name), most=most_here)

        replies = self.ask(held, score, models)
        return {name: r.summary.scores["accuracy"] for name, r in replies if r.summary.scores}


def over_all(by_client: Mapping[str, ByModel]) -> ByModel:
    models = next(iter(by_client.values()), {})
    return {name: statistics.pooled(each[name] for each in by_client.values()) for name in models}

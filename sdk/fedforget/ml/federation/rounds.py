"""The sites of one job, asked together."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch

from fedforget.errors import FedforgetError
from fedforget.ml.federation import replies
from fedforget.ml.federation.ledger import Ledger
from fedforget.ml.federation.sites.base import Inputs, Reply, Site, SiteAbsentError
from fedforget.ml.federation.sites.policy import SMALLEST_SITE
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.network import Network
from fedforget.ml.models.weights import Weights, weighted_average
from fedforget.protocol import orders
from fedforget.protocol.findings import ByModel
from fedforget.protocol.marks import SUBJECT
from fedforget.protocol.orders import Census, InputScale, Order, Summary
from fedforget.protocol.parameters import sites_needed
from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import Privacy, listed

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
    erased: Scope = field(default_factory=Scope)  # what is never to be trained on again
    # What requests name now. One that is accepted during the job counts from the next exchange.
    excluded_now: Callable[[], Scope] = Scope
    trained_on: Mapping[str, float] = field(default_factory=dict)  # in each client's last round
    unseen: Callable[[], frozenset[str]] = frozenset  # marks of the hold-out and probes
    remote: Collection[str] = ()
    spread: bool = False  # hosted sites are on several workers, so an exchange is dear
    # A remote client that leaves is sent only these weights, unless it is among `trusted_leavers`.
    known_to_leavers: Weights | None = None
    trusted_leavers: Collection[str] = ()
    privacy: Privacy = field(default_factory=Privacy)
    absent: set[str] = field(default_factory=set)
    asked: dict[str, Counter[str]] = field(default_factory=dict)  # by client, the kinds of order
    exchanges: int = 0
    ledger: Ledger = field(default_factory=Ledger)

    def __post_init__(self) -> None:
        self._held: dict[str, int] = {}
        self._last_seen = self.exclude

    def ask(
        self, clients: Collection[str], order_for: Callable[[str], Order], inputs: Inputs
    ) -> Iterator[tuple[str, Reply]]:
        """Replies in the order of the clients' names, so that sums come out the same each time.

        A site that misses its deadline is left out for the rest of the job.
        """
        self._take_up_new_exclusions()
        begun = []
        for name in sorted(set(clients) & self.sites.keys() - self.absent):
            order = order_for(name)
            if self.privacy and isinstance(order, orders.TrainingOrder | orders.Replay):
                raise FedforgetError("This model is private, so no site may be asked to train.")
            has_nothing = isinstance(order, orders.Descent) and order.exclude.everything
            if not has_nothing and self._may_be_sent(name, inputs):
                self.asked.setdefault(name, Counter())[order.op] += 1
                begun.append((name, order, self.sites[name].begin(order, inputs)))
        self.exchanges += bool(begun)
        for name, order, wait in begun:
            flops = self.network.flops  # a hosted site counts on this same network
            try:
                reply = wait()
            except SiteAbsentError:
                self.absent.add(name)
                continue
            self._accept(name, order, inputs, reply)
            self.network.flops = flops + reply.summary.flops
            yield name, reply

    def marks_for(self, client: str, unseen: frozenset[str]) -> frozenset[str]:
        """A remote site has the key, and could try numbers until it knew the hold-out's people."""
        if client not in self.remote:
            return unseen
        return frozenset(mark for mark in unseen if not mark.startswith(SUBJECT))

    def is_shielded(self, client: str) -> bool:
        """Whether it must learn nothing new of what the others taught."""
        is_leaving = client in self.exclude.clients and client not in self.trusted_leavers
        return is_leaving and client in self.remote

    def _may_be_sent(self, client: str, inputs: Inputs) -> bool:
        models = (weights for name, weights in inputs.items() if name != "calibration")
        return not self.is_shielded(client) or all(w is self.known_to_leavers for w in models)

    def _accept(self, name: str, order: Order, inputs: Inputs, reply: Reply) -> None:
        held, trained_on = self._held.get(name), self.trained_on.get(name, 0)
        replies.check(
            name,
            order,
            inputs,
            reply,
            self.network.spec,
            self.network.task.measure,
            held=held,
            trained_on=trained_on,
        )
        if isinstance(order, orders.Ascend):
            self.ledger.note_use(name, order.exclude & order.spare)
        elif isinstance(order, orders.Descent | orders.MeasureInputs):
            self.ledger.note_use(name, order.exclude)
        elif census := reply.summary.census:
            self._held[name] = census.records

    def _take_up_new_exclusions(self) -> None:
        now = self.excluded_now()
        if now is not self._last_seen and now - self.exclude:
            self.exclude |= now
            for derived in ("census", "retained", "retained_sizes", "schedule", "round_examples"):
                vars(self).pop(derived, None)
        self._last_seen = now

    @contextlib.contextmanager
    def aside(self) -> Iterator[Ledger]:
        """Work whose weights do not go into the job's result gets a ledger of its own."""
        outer, self.ledger = self.ledger, Ledger()
        try:
            yield self.ledger
        finally:
            self.ledger = outer

    def with_the_data(self) -> "Federation":
        """The same sites, with this job's data put back, and every other request's still out."""
        return replace(
            self,
            forget=Scope(),
            exclude=self.erased | (self.exclude - self.forget),
            excluded_now=lambda: self.excluded_now() - self.forget,
            exchanges=0,
            ledger=Ledger(),
        )

    @cached_property
    def census(self) -> dict[str, Census]:
        """How many records of each class each site keeps, and loses."""

        def count(name: str) -> Order:
            forget = self.forget.at(name)
            look_for = self.marks_for(name, self.unseen()) if forget else frozenset()
            return orders.Count(exclude=self.exclude.at(name), forget=forget, look_for=look_for)

        answers = self.ask(self.retained | self.forget.named_clients, count, {})
        return {name: reply.summary.census for name, reply in answers if reply.summary.census}

    def input_scale(self) -> InputScale | None:
        """Over the sites that allow it, and have enough records to say."""
        willing = [name for name in self.retained_sizes if "ascent" in self.census[name].allows]
        answers = self.ask(
            willing, lambda name: orders.MeasureInputs(exclude=self.exclude.at(name)), {}
        )
        if not (told := [scale for _, reply in answers if (scale := reply.summary.input_scale)]):
            return None
        means = torch.tensor([scale.mean for scale in told])
        within = torch.tensor([scale.deviation for scale in told]).square().mean(0)
        return InputScale(
            means.mean(0).tolist(), (within + means.var(0, correction=0)).sqrt().tolist()
        )

    @property
    def guarded(self) -> set[str]:
        """The remaining sites that send no gradients."""
        return {name for name in self.retained_sizes if "gradients" not in self.census[name].allows}

    @property
    def under_the_floor(self) -> set[str]:
        """Those of them that are so small that they send only ordinary rounds."""
        return {name for name in self.guarded if self.retained_sizes[name] < SMALLEST_SITE}

    @property
    def can_take_local_steps(self) -> bool:
        sizes = self.retained_sizes
        return 2 * sum(sizes[name] for name in self.under_the_floor) < sum(sizes.values())

    @cached_property
    def retained(self) -> frozenset[str]:
        return frozenset(self.members) - self.exclude.clients

    @cached_property
    def retained_sizes(self) -> dict[str, int]:
        """Of the sites that have anything left to train on."""
        sizes = {name: census.retained for name, census in self.census.items()}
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
        return self.without_leavers(self.recorded) or [RecordedRound(sorted(self.retained))]

    def without_leavers(self, recorded: Sequence[RecordedRound]) -> list[RecordedRound]:
        everyone = sorted(self.retained)
        rounds = [
            replace(past, clients=[c for c in past.clients or everyone if c in self.retained])
            for past in recorded
        ]
        return [past for past in rounds if past.clients]

    @cached_property
    def round_examples(self) -> float:
        """The records that an average round trains on, with those to forget."""
        held = {name: census.retained + census.forgotten for name, census in self.census.items()}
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
        answers = self.ask(clients, order_for, inputs)
        mean = weighted_average((reply.weights, reply.summary.examples) for _, reply in answers)
        self.check_quorum()
        return mean

    def train_round(
        self, weights: Weights, like: RecordedRound, seed: int, share: float = 1.0
    ) -> Weights:
        """An ordinary round, on retained data."""

        def train(name: str) -> Order:
            return orders.Train(
                exclude=self.exclude.at(name),
                lr=like.lr,
                seed=derive_seed(seed, name),
                share=share,
            )

        return self.average(like.clients, train, {"model": weights}) or weights

    def retained_scores(
        self, models: Inputs, most: int, most_of_a_class: int = 0, *, fit_personal: bool = True
    ) -> dict[str, Summary]:
        """By client, on about `most` records in all. Very small sites are left out.

        Under differential privacy there are none: they would spend privacy that nobody counts.
        """
        held = {} if self.privacy.differential_privacy else self.retained_sizes
        share = most / max(sum(held.values()), 1)

        def score(name: str) -> Order:
            return orders.ScoreRetained(
                exclude=self.exclude.at(name),
                most=math.ceil(share * held[name]),
                most_of_a_class=most_of_a_class,
                fit_personal=fit_personal,
            )

        return {n: r.summary for n, r in self.ask(held, score, models) if r.summary.scores}

    def retained_quality(
        self, models: Inputs, most: int = MOST_SCORED, *, fit_personal: bool = True
    ) -> dict[str, ByModel]:
        told = self.retained_scores(models, most, fit_personal=fit_personal).items()
        return {name: each.scores["accuracy"] for name, each in told if "accuracy" in each.scores}

    def over_all(self, by_client: Mapping[str, ByModel]) -> ByModel:
        models, pooled = next(iter(by_client.values()), {}), self.network.task.pooled
        return {name: pooled(each[name] for each in by_client.values()) for name in models}

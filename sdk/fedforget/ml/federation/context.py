"""What a method, or the audit, is given to work with. Each way to get weights keeps the ledger."""

import copy
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from fedforget.ml.federation.ledger import Ledger
from fedforget.ml.federation.rounds import Federation
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.initialisation import is_plainly_data_free
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights
from fedforget.protocol.findings import Assumption, Cost
from fedforget.protocol.provenance import Provenance

TUNING_SHARE = 0.3

CacheKind = Literal["generator", "reference", "progress"]


class Cache(Protocol):
    """Keeps tensors between jobs, and gives back only those whose provenance is still good."""

    def load(self, kind: CacheKind, name: str) -> tuple[Weights, Ledger] | None: ...

    def save(self, kind: CacheKind, name: str, weights: Weights, ledger: Ledger) -> None: ...


@dataclass
class MemoryCache:
    """For one set of excluded data."""

    items: dict[tuple[CacheKind, str], tuple[Weights, Ledger]] = field(default_factory=dict)

    def load(self, kind: CacheKind, name: str) -> tuple[Weights, Ledger] | None:
        return self.items.get((kind, name))

    def save(self, kind: CacheKind, name: str, weights: Weights, ledger: Ledger) -> None:
        self.items[kind, name] = weights, copy.deepcopy(ledger)


@dataclass(frozen=True)
class History:
    """Σ |Δ| for each weight, and the number of updates in that sum."""

    everyone: Tensor
    everyone_updates: int
    leavers: Tensor
    leaver_updates: int


@dataclass(frozen=True)
class Start:
    """A stored checkpoint that never saw the data, from which retraining goes on."""

    weights: Weights
    provenance: Provenance = ()
    rounds_done: int = 0  # of those recorded
    is_finished: bool = False  # it already is what retraining would make
    assumptions: Sequence[Assumption] = ()


@dataclass(frozen=True)
class JobContext:
    federation: Federation
    _original: Weights
    holdout: Records | None  # methods and the audit each get a part of their own
    seed: int = 0
    start: Start | None = None
    declared_start: Weights | None = None  # the registered weights, if they are said to be clean
    data_free: Sequence[str] = ()  # patterns of tensors' names
    spare_holdout: Records | None = None  # for the audit: the part that it does not judge on
    canary_key: str | None = None  # if a leaving client has planted any
    history: Callable[[], History] | None = None
    cache: Cache = field(default_factory=MemoryCache)
    report: Callable[[str, float], None] = lambda stage, done: None

    @property
    def network(self) -> Network:
        return self.federation.network

    @property
    def original(self) -> Weights:
        """Whatever is made after reading these descends from them."""
        self.federation.ledger.sources.add("original")
        return self._original

    def measure_original(self, measure: Callable[[Weights], Iterable[float]]) -> list[float]:
        """For a method that takes only numbers from the original, such as a goal."""
        with self.federation.aside():
            return [float(number) for number in measure(self._original)]

    def untrained(self, purpose: str) -> Weights:
        """Weights that never saw the data."""
        if self.start is None:
            return self.fresh(purpose)
        self.federation.ledger.sources.add("start")
        return self.start.weights

    def from_declared_start(self) -> Weights:
        assert self.declared_start
        self.federation.ledger.sources.add("declared")
        return self.declared_start

    def fresh(self, purpose: str) -> Weights:
        """A random initialisation. Tensors that no training changes stay as the model has them."""
        network = self.network
        self.federation.ledger.kept |= {*self.fixed_with_content, *network.unreplaced_names}
        fixed = {name: self._original[name] for name in network.fixed_names}
        return network.fresh_weights(derive_seed(self.seed, purpose)) | fixed

    @property
    def fixed_with_content(self) -> list[str]:
        network = self.network
        fixed = [n for n in network.fixed_names if not is_plainly_data_free(self._original[n])]
        return fixed + network.stored_once_with_content

    def load(self, kind: CacheKind, name: str) -> Weights | None:
        if found := self.cache.load(kind, name):
            self.federation.ledger.include(found[1])
        return found[0] if found else None

    def save(self, kind: CacheKind, name: str, weights: Weights) -> None:
        self.cache.save(kind, name, weights, self.federation.ledger)

    def cached(self, kind: CacheKind, name: str, compute: Callable[[], Weights]) -> Weights:
        with self.federation.aside() as own:
            weights = self.load(kind, name)
            if weights is None:
                weights = compute()
                self.save(kind, name, weights)
        self.federation.ledger.include(own)
        return weights


@dataclass(frozen=True)
class Unlearned:
    weights: Weights
    steps: list[dict[str, Any]]  # what was done, and why, for the report
    early: Weights | None = None  # of a retraining: its weights after only a little of it
    go_on: "Callable[[], Unlearned] | None" = None  # trains these weights for as long again
    caveat: str | None = None  # what the report has to say of the method, whatever its verdict
    spared_a_share: bool = False  # of each leaving client's records, for the audit to test


class Meter:
    """The cost of what is done from now on."""

    def __init__(self, federation: Federation) -> None:
        self._federation = federation
        self._start = time.perf_counter(), federation.network.flops, federation.exchanges

    def read(self) -> Cost:
        federation, (seconds, flops, exchanges) = self._federation, self._start
        if federation.network.device.type == "cuda":
            torch.cuda.synchronize()
        return Cost(
            round(time.perf_counter() - seconds, 3),
            federation.network.flops - flops,
            federation.exchanges - exchanges,
        )


def split_holdout(
    holdout: Records | None, people: Sequence[str] = ()
) -> tuple[Records | None, Records | None]:
    """The part that methods may tune on, and the audit's. The same for every job.

    `people` says whose each record is. One person's records stay together, and in one part.
    """
    if holdout is None:
        return None, None
    place = torch.randperm(len(holdout), generator=seeded(0))
    cut = int(TUNING_SHARE * len(holdout))
    if people:
        first: dict[str, int] = {}
        turn = torch.tensor([first.setdefault(people[row], len(first)) for row in place.tolist()])
        turn, order = turn.sort(stable=True)
        place, cut = place[order], int(torch.searchsorted(turn, turn[cut]))
    return holdout[place[:cut]] or None, holdout[place[cut:]]

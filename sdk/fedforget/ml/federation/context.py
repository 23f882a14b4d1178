"""What a method, or the audit, is given to work with."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from fedforget.ml.federation.rounds import Federation
from fedforget.ml.models.network import Network, derive_seed
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights
from fedforget.protocol.findings import Cost

TUNING_SHARE = 0.3

CacheKind = Literal["generator", "reference", "progress"]


class Cache(Protocol):
    """Keeps tensors between jobs, each kind only for as long as it may be reused.

    A generator serves one checkpoint, a reference one set of excluded data, and progress one job.
    """

    def load(self, kind: CacheKind, name: str) -> Weights | None: ...

    def save(self, kind: CacheKind, name: str, weights: Weights) -> None: ...


@dataclass
class MemoryCache:
    items: dict[tuple[CacheKind, str], Weights] = field(default_factory=dict)

    def load(self, kind: CacheKind, name: str) -> Weights | None:
        return self.items.get((kind, name))

    def save(self, kind: CacheKind, name: str, weights: Weights) -> None:
        self.items[kind, name] = weights


@dataclass(frozen=True)
class History:
    """Σ |Δ| for each weight, and the number of updates in that sum."""

    everyone: Tensor
    everyone_updates: int
    leavers: Tensor
    leaver_updates: int


@dataclass(frozen=True)
class JobContext:
    federation: Federation
    original: Weights
    holdout: Records | None  # methods and the audit each get a part of their own
    seed: int = 0
    follows_an_erasure: bool = False  # `original` is an earlier request's result
    clean_start: Weights | None = None
    history: Callable[[], History] | None = None
    cache: Cache = field(default_factory=MemoryCache)
    report: Callable[[str, float], None] = lambda stage, done: None

    @property
    def network(self) -> Network:
        return self.federation.network

    def untrained(self, purpose: str) -> Weights:
        """Weights that never saw a client's data."""
        return self.clean_start or self.network.fresh_weights(derive_seed(self.seed, purpose))

    def kept(self, kind: CacheKind, name: str, compute: Callable[[], Weights]) -> Weights:
        weights = self.cache.load(kind, name)
        if weights is None:
            weights = compute()
            self.cache.save(kind, name, weights)
        return weights


@dataclass(frozen=True)
class Unlearned:
    weights: Weights
    steps: list[dict[str, Any]]  # what was done, and why, for the report
    exact: bool = False  # the weights never saw the data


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


def split_holdout(holdout: Records | None) -> tuple[Records | None, Records | None]:
    """The part that methods may tune on, and the audit's. The same for every job."""
    if holdout is None:
        return None, None
    shuffled, cut = holdout.sample(len(holdout), seeded(0)), int(TUNING_SHARE * len(holdout))
    return shuffled[:cut] or None, shuffled[cut:]

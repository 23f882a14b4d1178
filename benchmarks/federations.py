"""Trained federations and their retrained counterparts, cached on disk."""

import os
import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cache, cached_property, reduce
from operator import or_
from pathlib import Path
from typing import Any

import torch

from benchmarks.settings import SETTINGS
from fedforget.ml import datasets, simulation
from fedforget.ml.federation.context import History, JobContext, split_holdout
from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.models.devices import best_device, derive_seed
from fedforget.ml.models.network import TRAINING_PASSES, Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights, flatten
from fedforget.protocol.scope import Scope, hash_record_id

ID_KEY = "00" * 32
POISONED_SHARE = 0.3
FEWEST_TO_HALVE = 2000


@cache
def load_dataset(source: str, shrink: int, data_dir: Path) -> tuple[Records, Records]:
    """`data_dir/<source>` as a folder of images where there is one; otherwise by name."""
    folder = data_dir / source
    data = datasets.load(str(folder) if folder.is_dir() else source, data_dir)
    if shrink == 1:
        return data.train, data.test
    train, test = (
        Records.of(torch.nn.functional.avg_pool2d(part.inputs, shrink), part.labels)
        for part in (data.train, data.test)
    )
    return train, test


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.partial")
        torch.save(compute(), partial)
        partial.replace(path)
    return torch.load(path, best_device())


class Case:
    """One federation. Its third-largest client has poisoned some of its records."""

    def __init__(self, name: str, seed: int, data_dir: Path, cache_dir: Path) -> None:
        self.name, self.seed, self.setting = name, seed, SETTINGS[name]
        self.folder = cache_dir / f"{name}-{seed}"
        train, test = load_dataset(self.setting.source, self.setting.shrink, data_dir)
        # The service gets the hold-out. Figures come from test records that it never had.
        unseen = test.sample(len(test), seeded(1))
        self.holdout, self.test = unseen[: len(unseen) // 2], unseen[len(unseen) // 2 :]
        if len(unseen) < FEWEST_TO_HALVE:
            self.holdout = self.test = unseen
        self.network = Network(
            simulation.spec_for(self.setting.architecture, train, self.setting.training)
        )
        self.clients = simulation.split_by_dirichlet(
            train.sample(self.setting.most_records, seeded(seed)),
            self.setting.clients,
            self.setting.concentration,
            seed,
        )
        by_size = sorted(self.clients, key=lambda client: -len(self.clients[client]))
        self.poisoner, self.clean_client, *self.smaller_clients = by_size[2:]
        classes = self.network.spec.num_classes
        held = self.clients[self.poisoner].labels.bincount(minlength=classes)
        # Any label but the poisoner's commonest leaves it enough records to poison.
        labels = [label for label in range(classes) if label != held.argmax()]
        self.backdoor = simulation.Backdoor(labels[derive_seed(seed, "label") % len(labels)])
        self.clients[self.poisoner], self.poisoned_rows = self.backdoor.plant(
            self.clients[self.poisoner], POISONED_SHARE, seed
        )
        others = [label for label in range(classes) if label != self.backdoor.label]
        self.leaving_class = others[derive_seed(seed, "class") % len(others)]

    def rows_named(self, scenario: str) -> dict[str, list[int]]:
        clean = range(len(self.clients[self.clean_client]))
        return {
            "poisoned-records": {self.poisoner: self.poisoned_rows},
            "clean-records": {self.clean_client: list(clean[::10])},
            "one-record": {self.clean_client: [0]},
        }.get(scenario, {})

    def requests(self, scenario: str) -> list[Scope]:
        """What is asked to be forgotten, one request after another."""
        if scenario == "class":
            return [Scope(classes=frozenset([self.leaving_class]))]
        if named := self.rows_named(scenario):
            [(client, rows)] = named.items()
            ids = frozenset(hash_record_id(ID_KEY, str(row)) for row in rows)
            return [Scope(records={client: ids})]
        queue = [self.poisoner, self.clean_client, *self.smaller_clients]
        leavers = {
            "poisoned-client": [queue[:1]],
            "clean-client": [queue[1:2]],
            "three-clients": [queue[:3]],
            "five-requests": [[client] for client in queue[:5]],
        }
        return [Scope(clients=frozenset(clients)) for clients in leavers[scenario]]

    def scope(self, scenario: str) -> Scope:
        return reduce(or_, self.requests(scenario))

    @cached_property
    def sites(self) -> dict[str, LocalSite]:
        return {
            name: LocalSite(self.network, records, list(map(str, range(len(records)))), ID_KEY)
            for name, records in self.clients.items()
        }

    def retained(self, scope: Scope) -> dict[str, Records]:
        return {n: s.records[~s.selected(scope.at(n))] for n, s in self.sites.items()}

    def forgotten(self, scope: Scope) -> dict[str, Records]:
        return {n: s.records[s.selected(scope.at(n))] for n, s in self.sites.items()}

    @cached_property
    def schedule(self) -> list[list[str]]:
        """Who trains in each round."""
        names, random = list(self.clients), seeded(self.seed)
        draws = (torch.randperm(len(names), generator=random) for _ in range(self.setting.rounds))
        return [[names[i] for i in draw[: self.setting.clients_a_round]] for draw in draws]

    def _train(self, clients: dict[str, Records], seed: int) -> Any:
        start = self.network.fresh_weights(seed)
        return start, simulation.train_federation(
            self.network,
            start,
            clients,
            self.setting.rounds,
            seed,
            lambda number, client: client in self.schedule[number],
        )

    @cached_property
    def trained(self) -> dict[str, Any]:
        """The original weights, and what a coordinator would hold of their history."""

        def train() -> dict[str, Any]:
            names = self.network.parameter_names
            weights, rounds = self._train(self.clients, self.seed)
            signed, absolute = dict.fromkeys(self.clients, 0), dict.fromkeys(self.clients, 0)
            lengths = []  # of each update's tensors, which is what FedEraser reads
            for updates, result in rounds:
                total = sum(examples for _, examples in updates.values())
                lengths.append({})
                for client, (update, examples) in updates.items():
                    delta = {name: update[name] - weights[name] for name in names}
                    lengths[-1][client] = {name: float(d.norm()) for name, d in delta.items()}
                    signed[client] = signed[client] + flatten(delta, names) * (examples / total)
                    absolute[client] = absolute[client] + flatten(delta, names).abs()
                weights = result
            return {"weights": weights, "signed": signed, "absolute": absolute, "lengths": lengths}

        return cached(self.folder / "original.pt", train)

    def retraining(self, scenario: str, repeat: int) -> dict[str, Any]:
        """From another initialisation and in another order, without the scenario's data."""

        def train() -> dict[str, Any]:
            kept, start = self.retained(self.scope(scenario)), time.process_time()
            _, rounds = self._train(kept, derive_seed(self.seed, scenario, repeat))
            for _, weights in rounds:  # noqa: B007 - only the last is wanted
                pass
            return {"weights": weights, "seconds": time.process_time() - start}

        return cached(self.folder / f"retraining-{scenario}-{repeat}.pt", train)

    def retraining_flops(self, scope: Scope) -> int:
        kept = self.retained(scope)
        return self._flops(sum(len(kept[name]) for clients in self.schedule for name in clients))

    def job(self, forget: Scope, exclude: Scope | None = None) -> tuple[JobContext, JobContext]:
        """The request as a worker sets it up: for the method, and for the audit."""
        absolute = self.trained["absolute"]

        def sums(clients: Collection[str]) -> tuple[torch.Tensor, int]:
            updates = sum(name in clients for past in self.schedule for name in past)
            return sum(absolute[name] for name in sorted(clients)), updates

        schedule = [RecordedRound(clients) for clients in self.schedule]
        tuning, audited = split_holdout(self.holdout)
        job = JobContext(
            Federation(
                self.network, self.sites, list(self.sites), forget, exclude or forget, schedule
            ),
            self.trained["weights"],
            tuning,
            seed=self.seed,
            history=(
                (lambda: History(*sums(self.clients), *sums(forget.clients)))
                if forget.is_whole_clients
                else None
            ),
        )
        return job, replace(job, holdout=audited)

    @property
    def round_flops(self) -> float:
        return self.retraining_flops(Scope()) / self.setting.rounds

    def _flops(self, records: int) -> int:
        passes = TRAINING_PASSES * self.setting.training.local_epochs
        return passes * self.network.forward_flops * records

    def accuracy(self, weights: Weights, records: Records) -> float:
        predicted = self.network.logits(weights, records).argmax(1)
        return 100 * float((predicted == records.labels).float().mean())

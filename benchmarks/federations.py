"""Trained federations and their retrained counterparts, cached on disk."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from fedforget.ml import datasets, simulation
from fedforget.ml.federation import Federation, RecordedRound
from fedforget.ml.job import History, Job, MemoryShelf, Shelf, split_holdout
from fedforget.ml.network import TRAINING_PASSES, Network, derive_seed
from fedforget.ml.records import Records, seeded
from fedforget.ml.sites.local import LocalSite
from fedforget.ml.weights import Weights, flatten
from fedforget.protocol.scope import Scope, hash_record_id
from fedforget.protocol.spec import Training

ID_KEY = "00" * 32
POISONED_SHARE = 0.3
FEWEST_TO_HALVE = 2000


@dataclass(frozen=True)
class Setting:
    source: str
    architecture: str
    clients: int
    concentration: float
    rounds: int
    training: Training
    most_records: int = 60_000
    seeds: tuple[int, ...] = (9, 10, 11, 12, 13)
    left_out: tuple[str, ...] = ()  # scenarios, for their cost


LARGE = Training(lr=0.02, momentum=0.9)
SMALL = Training(lr=0.03, momentum=0.9, batch_size=16)
COSTLY: dict[str, Any] = {"seeds": (1, 2, 3), "left_out": ("clean-records", "one-record")}
SETTINGS = {
    "fashion-mnist": Setting("fashion-mnist", "cnn", 10, 0.1, 20, LARGE, **COSTLY),
    "cifar10": Setting("cifar10", "cnn", 8, 0.5, 20, LARGE, 20_000, **COSTLY),
    "digits": Setting("digits", "cnn", 6, 0.5, 30, SMALL),
    "digits-batchnorm": Setting("digits", "resnet8", 6, 0.5, 20, SMALL),
    "breast-cancer": Setting("breast-cancer", "mlp", 4, 2.0, 30, SMALL, left_out=("class",)),
}


@cache
def load_dataset(source: str, data_dir: Path) -> datasets.Dataset:
    """`data_dir/<source>` as a folder of images where there is one; otherwise by name."""
    folder = data_dir / source
    return datasets.load(str(folder) if folder.is_dir() else source, data_dir)


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        torch.save(compute(), partial)
        partial.replace(path)
    return torch.load(path)


class Case:
    """One federation. Its third-largest client has poisoned some of its records."""

    def __init__(self, name: str, seed: int, data_dir: Path, cache_dir: Path) -> None:
        self.name, self.seed, self.setting = name, seed, SETTINGS[name]
        self.folder = cache_dir / f"{name}-{seed}"
        data = load_dataset(self.setting.source, data_dir)
        # The service gets the hold-out. Figures come from test records that it never had.
        unseen = data.test.sample(len(data.test), seeded(1))
        self.holdout, self.test = unseen[: len(unseen) // 2], unseen[len(unseen) // 2 :]
        if len(unseen) < FEWEST_TO_HALVE:
            self.holdout = self.test = unseen
        self.network = Network(
            simulation.spec_for(self.setting.architecture, data.train, self.setting.training)
        )
        self.clients = simulation.split_by_dirichlet(
            data.train.sample(self.setting.most_records, seeded(seed)),
            self.setting.clients,
            self.setting.concentration,
            seed,
        )
        by_size = sorted(self.clients, key=lambda client: -len(self.clients[client]))
        self.poisoner, self.clean_client = by_size[2], by_size[3]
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

    def scope(self, scenario: str) -> Scope:
        if scenario == "class":
            return Scope(classes=frozenset([self.leaving_class]))
        if scenario.endswith("client"):
            leaver = self.poisoner if scenario == "poisoned-client" else self.clean_client
            return Scope(clients=frozenset([leaver]))
        return Scope(
            records={
                client: frozenset(hash_record_id(ID_KEY, str(row)) for row in rows)
                for client, rows in self.rows_named(scenario).items()
            }
        )

    def retained(self, scenario: str) -> dict[str, Records]:
        scope, named = self.scope(scenario), self.rows_named(scenario)
        kept = {}
        for client, records in self.clients.items():
            keep = ~records.has_label(scope.classes)
            keep[named.get(client, [])] = False
            if client not in scope.clients:
                kept[client] = records[keep]
        return kept

    def _train(self, clients: dict[str, Records], seed: int) -> Any:
        start = self.network.fresh_weights(seed)
        return start, simulation.train_federation(
            self.network, start, clients, self.setting.rounds, seed
        )

    @cached_property
    def trained(self) -> dict[str, Any]:
        """The original weights, and each client's running sums as the coordinator folds them."""

        def train() -> dict[str, Any]:
            names = self.network.parameter_names
            weights, rounds = self._train(self.clients, self.seed)
            signed, absolute = dict.fromkeys(self.clients, 0), dict.fromkeys(self.clients, 0)
            for updates, result in rounds:
                total = sum(examples for _, examples in updates.values())
                for client, (update, examples) in updates.items():
                    delta = flatten(update, names) - flatten(weights, names)
                    signed[client] = signed[client] + delta * (examples / total)
                    absolute[client] = absolute[client] + delta.abs()
                weights = result
            return {"weights": weights, "signed": signed, "absolute": absolute}

        return cached(self.folder / "original.pt", train)

    def retrained(self, scenario: str, repeat: int = 0) -> Weights:
        """From another initialisation and in another order, without the scenario's data."""

        def train() -> Weights:
            _, rounds = self._train(
                self.retained(scenario), derive_seed(self.seed, scenario, repeat)
            )
            for _, weights in rounds:  # noqa: B007 - only the last is wanted
                pass
            return weights

        return cached(self.folder / f"retrained-{scenario}-{repeat}.pt", train)

    def job(self, scenario: str, shelf: Shelf | None = None) -> tuple[Job, Job]:
        """The request as a worker sets it up: for the method, and for the audit."""
        scope, rounds = self.scope(scenario), self.setting.rounds
        sites = {
            name: LocalSite(self.network, records, list(map(str, range(len(records)))), ID_KEY)
            for name, records in self.clients.items()
        }
        schedule = [RecordedRound(list(sites))] * rounds
        absolute = self.trained["absolute"]

        def history() -> History:
            leavers = sum(absolute[name] for name in scope.clients)
            everyone = sum(absolute.values())
            return History(everyone, rounds * len(sites), leavers, rounds * len(scope.clients))

        tuning, audited = split_holdout(self.holdout)
        job = Job(
            Federation(self.network, sites, list(sites), scope, scope, schedule),
            self.trained["weights"],
            tuning,
            seed=self.seed,
            history=history if scope.is_whole_clients else None,
            shelf=shelf or MemoryShelf(),
        )
        return job, replace(job, holdout=audited)

    @property
    def round_flops(self) -> int:
        records = sum(map(len, self.clients.values())) * self.setting.training.local_epochs
        return TRAINING_PASSES * self.network.forward_flops * records

    def accuracy(self, weights: Weights, records: Records) -> float:
        predicted = self.network.logits(weights, records).argmax(1)
        return 100 * float((predicted == records.labels).float().mean())

    def backdoor_success(self, weights: Weights) -> float:
        return self.accuracy(weights, self.backdoor.probe(self.test))

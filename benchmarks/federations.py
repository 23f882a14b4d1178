"""Trained federations and their retrained counterparts, cached on disk."""

import time
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import or_
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

from benchmarks import models, sources
from benchmarks.settings import SETTINGS, Setting
from fedforget.client import registration
from fedforget.ml import architectures, simulation
from fedforget.ml.federation.context import History, JobContext, Start, split_holdout
from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.federation.sites.policy import GuardedSite
from fedforget.ml.models import canaries
from fedforget.ml.models.devices import best_device, derive_seed, global_seed
from fedforget.ml.models.network import TRAINING_PASSES, Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights, flatten, for_computing, tensors_of
from fedforget.protocol.assumptions import CLEAN_START
from fedforget.protocol.scope import Scope, hash_record_id
from fedforget.protocol.spec import ModelSpec, TensorSpec

ID_KEY = "00" * 32
PEOPLE = 300  # in a batch, with ten records each
FEWEST_TO_HALVE = 2000


def cached(path: Path, compute: Callable[[], Any]) -> Any:
    """Of several processes, one computes it and the others wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            torch.save(compute(), path.with_suffix(".partial"))
            path.with_suffix(".partial").replace(path)
    return torch.load(path, best_device())


def _spec_of(setting: Setting, records: Records) -> ModelSpec:
    """As the SDK registers a model."""
    if ":" not in setting.architecture:
        return simulation.spec_for(setting.architecture, records, setting.training)
    net = architectures.resolve("Architecture", setting.architecture, models.ALLOWED)()
    inputs = registration.inputs_from(records[:2].inputs.cpu(), None, "")
    told, classes, _ = registration.describe(net, inputs, setting.task, None, ())
    return ModelSpec(
        setting.architecture,
        inputs[0].shape,
        classes,
        tuple(TensorSpec(**each) for each in told["manifest"]),
        setting.training,
        told["input_dtype"],
        task=setting.task,
        outputs=told["outputs"],
    )


class Case:
    """One federation. Its third-largest client has poisoned some of its records."""

    def __init__(self, name: str, seed: int, data_dir: Path, cache_dir: Path) -> None:
        self.name, self.seed, self.setting = name, seed, SETTINGS[name]
        self.folder = cache_dir / f"{name}-{seed}"
        train, test = sources.load(self.setting.source, data_dir)
        train = self._placed(train.sample(self.setting.most_records, seeded(seed)))
        # The service gets the hold-out. Figures come from test records that it never had.
        unseen = self._placed(test.sample(len(test), seeded(1)))
        self.holdout, self.test = unseen[: len(unseen) // 2], unseen[len(unseen) // 2 :]
        if len(unseen) < FEWEST_TO_HALVE:
            self.holdout = self.test = unseen
        self.network = Network(_spec_of(self.setting, train), allowed=models.ALLOWED)
        self.clients = simulation.split_by_dirichlet(
            train, self.setting.clients, self.setting.concentration, seed
        )
        by_size = sorted(self.clients, key=lambda client: -len(self.clients[client]))
        self.poisoner, self.clean_client, *self.smaller_clients = by_size[2:]
        classes = self.network.spec.num_classes
        held = self.clients[self.poisoner].labels.bincount(minlength=classes)
        # Any label but the poisoner's commonest leaves it enough records to poison.
        labels = [label for label in range(classes) if label != held.argmax()]
        label = labels[derive_seed(seed, "label") % len(labels)]
        self.backdoor, self.poisoned_rows = simulation.Backdoor(label, self.setting.trigger), []
        if share := self.setting.poisoned_share:
            self.clients[self.poisoner], self.poisoned_rows = self.backdoor.plant(
                self.clients[self.poisoner], share, seed
            )
        others = [label for label in range(classes) if label != self.backdoor.label]
        self.leaving_class = others[derive_seed(seed, "class") % len(others)]

    def _placed(self, records: Records) -> Records:
        inputs = records.inputs.to(best_device())
        if self.setting.zoom > 1:
            inputs = torch.nn.functional.interpolate(
                inputs, None, self.setting.zoom, mode="bilinear"
            )
        return Records.of(inputs, records.labels)

    def rows_named(self, scenario: str) -> dict[str, list[int]]:
        if scenario == "people":
            share = min(10 * PEOPLE / sum(map(len, self.clients.values())), 0.1)
            return {name: list(range(int(share * len(own)))) for name, own in self.clients.items()}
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
            marks = {
                client: frozenset(hash_record_id(ID_KEY, str(row)) for row in rows)
                for client, rows in named.items()
            }
            return [Scope(records=marks)]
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
        drawn = ([names[i] for i in draw[: self.setting.clients_a_round]] for draw in draws)
        return [
            [name for name in each if name != self.poisoner or number >= self.setting.joins_at]
            for number, each in enumerate(drawn)
        ]

    def start(self, seed: int) -> Weights:
        """As the model's own code builds it, so with any pre-trained weights."""
        network = self.network
        with global_seed(seed, network.device):
            spec = network.spec
            net = architectures.build(
                spec.architecture, spec.input_shape, spec.num_classes, models.ALLOWED
            )
        built = tensors_of(net)
        return for_computing({s.name: built[s.name].data for s in spec.exchanged}, network.device)

    def _with_canaries(self, client: str, own: Records) -> Records:
        planted = canaries.planted(self.network, ID_KEY, client, frozenset())
        parts = [own, *[planted] * canaries.COPIES]
        inputs = torch.cat([part.inputs.to(best_device()) for part in parts])
        return Records.of(inputs, torch.cat([part.labels for part in parts]))

    def _train(self, clients: dict[str, Records], seed: int) -> Any:
        start = self.start(seed)
        if self.setting.has_canaries:
            clients = {
                name: own and self._with_canaries(name, own) for name, own in clients.items()
            }
        return start, simulation.train_federation(
            self.network,
            start,
            clients,
            self.setting.rounds,
            seed,
            lambda number, client: client in self.schedule[number],
            self.setting.rate,
        )

    @cached_property
    def trained(self) -> dict[str, Any]:
        """The original weights, and what a coordinator would hold of their history."""

        def train() -> dict[str, Any]:
            names = self.network.parameter_names
            weights, rounds = self._train(self.clients, self.seed)
            signed, absolute = dict.fromkeys(self.clients, 0), dict.fromkeys(self.clients, 0)
            lengths = []  # of each update's tensors, which is what FedEraser reads
            clean = weights if self.setting.joins_at else None
            for number, (updates, result) in enumerate(rounds):
                total = sum(examples for _, examples in updates.values())
                lengths.append({})
                for client, (update, examples) in updates.items():
                    delta = {name: update[name] - weights[name] for name in names}
                    norms = torch.stack([each.norm() for each in delta.values()])
                    lengths[-1][client] = dict(zip(names, norms.tolist(), strict=True))
                    signed[client] = signed[client] + flatten(delta, names) * (examples / total)
                    absolute[client] = absolute[client] + flatten(delta, names).abs()
                weights, clean = result, result if number < self.setting.joins_at else clean
            history = {"signed": signed, "absolute": absolute, "lengths": lengths}
            return {"weights": weights, "before_the_poisoner": clean, **history}

        return cached(self.folder / "original.pt", train)

    def retraining(self, scenario: str, repeat: int) -> dict[str, Any]:
        """From another initialisation and in another order, without the scenario's data."""

        def train() -> dict[str, Any]:
            kept, start = self.retained(self.scope(scenario)), time.perf_counter()
            _, rounds = self._train(kept, derive_seed(self.seed, scenario, repeat))
            for _, weights in rounds:  # noqa: B007 - only the last is wanted
                pass
            return {"weights": weights, "seconds": time.perf_counter() - start}

        return cached(self.folder / f"retraining-{scenario}-{repeat}.pt", train)

    def retraining_flops(self, scope: Scope) -> int:
        kept = self.retained(scope)
        return self._flops(sum(len(kept[name]) for clients in self.schedule for name in clients))

    def job(
        self, forget: Scope, exclude: Scope | None = None, *, remote: bool = False
    ) -> tuple[JobContext, JobContext]:
        """The request as a worker sets it up: for the method, and for the audit.

        `remote` sites hold to an agent's default policy.
        """
        absolute, exclude = self.trained["absolute"], exclude or forget
        sites = self._guarded_sites(exclude) if remote else self.sites
        declared = self.start(self.seed) if self.setting.has_clean_start else None
        start = declared and Start(declared, assumptions=[CLEAN_START])
        if start and self.setting.joins_at and exclude == Scope(clients=frozenset([self.poisoner])):
            weights = self.trained["before_the_poisoner"]
            start = replace(start, weights=weights, rounds_done=self.setting.joins_at)

        def sums(clients: Collection[str]) -> tuple[torch.Tensor, int]:
            updates = sum(name in clients for past in self.schedule for name in past)
            return sum(absolute[name] for name in sorted(clients)), updates

        schedule = [
            RecordedRound(each, self.setting.rate(n)) for n, each in enumerate(self.schedule)
        ]
        tuning, audited = split_holdout(self.holdout)
        job = JobContext(
            Federation(
                self.network,
                sites,
                list(sites),
                forget,
                exclude,
                schedule,
                remote=sites if remote else (),
            ),
            self.trained["weights"],
            tuning,
            seed=self.seed,
            start=start,
            canary_key=ID_KEY if self.setting.has_canaries else None,
            declared_start=declared,
            history=(
                (lambda: History(*sums(self.clients), *sums(forget.clients)))
                if forget.is_whole_clients
                else None
            ),
        )
        return job, replace(job, holdout=audited)

    def _guarded_sites(self, filed: Scope) -> dict[str, GuardedSite]:
        return {
            name: GuardedSite(
                self.network,
                own,
                list(map(str, range(len(own)))),
                ID_KEY,
                filed=partial(filed.at, name),
            )
            for name, own in self.clients.items()
        }

    @property
    def round_flops(self) -> float:
        return self.retraining_flops(Scope()) / self.setting.rounds

    def _flops(self, records: int) -> int:
        passes = TRAINING_PASSES * self.setting.training.local_epochs
        return passes * self.network.forward_flops * records

    def accuracy(self, weights: Weights, records: Records) -> float:
        predicted = self.network.logits(weights, records).argmax(1)
        return 100 * float((predicted == records.labels).float().mean())

    def backdoor_success(self, weights: Weights) -> float | None:
        return (
            self.accuracy(weights, self.backdoor.probe(self.test)) if self.poisoned_rows else None
        )

    def quality(self, weights: Weights, records: Records) -> float:
        """The task's measure, in points."""
        return 100 * self.network.task.quality(*self.network.score(weights, records).observed)

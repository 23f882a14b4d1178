"""A small federation on digits, in which "oslo" has planted a backdoor."""

import secrets
from dataclasses import asdict
from functools import cache
from pathlib import Path

import torch
from safetensors.torch import load, load_file, save

from fedforget.ml import architectures, datasets, simulation
from fedforget.ml.federation.context import History
from fedforget.ml.measures import statistics
from fedforget.ml.models.network import Network
from fedforget.ml.models.weights import flatten, for_saving, manifest_of
from fedforget.protocol.spec import ModelSpec, Training
from tests.support.processes import FACTORIES

TRAINING = Training(lr=0.03, momentum=0.9, batch_size=16)
NAMES = ["oslo", "turin", "lyon", "graz"]
CLASSES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]


def unique_name():
    return f"model-{secrets.token_hex(4)}"


class Federation:
    def __init__(self, architecture="mlp", rounds=12):
        data = datasets.load("digits", Path())
        module = architectures.build(architecture, (1, 8, 8), 10, FACTORIES)
        spec = ModelSpec(architecture, (1, 8, 8), 10, manifest_of(module), TRAINING)
        self.network, self.test = Network(spec, torch.device("cpu"), FACTORIES), data.test
        shares = simulation.split_by_dirichlet(data.train, len(NAMES), 3.0, seed=0)
        self.clients = dict(zip(NAMES, shares.values(), strict=True))
        self.backdoor = simulation.Backdoor(label=0)
        self.clients["oslo"], rows = self.backdoor.plant(self.clients["oslo"], 0.3, seed=0)
        self.ids = {
            c: [f"{c}-record-{i:04}" for i in range(len(r))] for c, r in self.clients.items()
        }
        self.poisoned_ids = [self.ids["oslo"][row] for row in rows]
        self.start = self.network.fresh_weights(0)
        self.rounds = self.train(self.start, self.clients, rounds)
        self.original = self.rounds[-1][1]

    def train(self, start, clients, rounds):
        return list(simulation.train_federation(self.network, start, clients, rounds, seed=0))

    def history_of(self, leaver):
        names, sums, base = self.network.parameter_names, dict.fromkeys(NAMES, 0), self.start
        for updates, result in self.rounds:
            for client, (weights, _) in updates.items():
                sums[client] += (flatten(weights, names) - flatten(base, names)).abs()
            base = result
        rounds = len(self.rounds)
        return History(sum(sums.values()), len(NAMES) * rounds, sums[leaver], rounds)

    def register(self, service, **options):
        return service.register_model(
            unique_name(),
            self.network.load(self.start),
            architecture=self.network.spec.architecture,
            input_shape=(1, 8, 8),
            classes=CLASSES,
            training=asdict(TRAINING),
            **options,
        )

    def record(self, service, *, hosted=True, holdout=True, **options):
        model = self.register(service, **options)
        for number, (updates, _) in enumerate(self.rounds, 1):
            model.record_round(number, updates)
        for name, records in self.clients.items() if hosted else ():
            model.upload_dataset(name, records.inputs, records.labels, self.ids[name])
        if holdout:
            model.upload_holdout(self.test.inputs, self.test.labels)
        return model

    def accuracy(self, weights, records=None):
        records = records or self.test
        weights = load_file(weights) if isinstance(weights, Path) else weights
        right = statistics.is_right(self.network.logits(weights, records), records.labels)
        return float(right.float().mean())

    def backdoor_success(self, weights):
        return self.accuracy(weights, self.backdoor.probe(self.test))


trained = cache(Federation)


class Tiny:
    """A model of four inputs and three classes, for tests of bookkeeping."""

    def __init__(self, service, **options):
        self.net = architectures.mlp((4,), 3)
        self.model = service.register_model(
            unique_name(), self.net, architecture="mlp", input_shape=(4,), **options
        )
        self.name, self.service, self.number = self.model.name, service, 0

    def head(self):
        path = f"/checkpoints/{self.model.refresh().head}/file"
        return load(self.service.transport.read(path))

    def updates(self, *clients):
        head = self.head()
        return {
            client: ({k: w + 0.01 * torch.randn_like(w) for k, w in head.items()}, 10 + len(client))
            for client in clients
        }

    def train(self, *clients):
        self.number += 1
        updates = self.updates(*clients)
        self.model.record_round(self.number, updates)
        return updates

    def host(self, client, count=12):
        ids = [f"{client}-{row}" for row in range(count)]
        return self.model.upload_dataset(
            client, torch.randn(count, 4), torch.arange(count) % 3, ids
        )

    def body(self, **changes):
        weights = {**self.net.state_dict(), **changes}
        return save(for_saving({k: w for k, w in weights.items() if w is not None}))

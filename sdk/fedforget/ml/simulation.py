"""A made-up federation over real data, for the demo, the tests and the benchmarks."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from fedforget.ml import architectures
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.training import train_locally
from fedforget.ml.models.weights import Weights, manifest_of, weighted_average
from fedforget.protocol.spec import ModelSpec, Training

FEWEST_RECORDS = 20
TRIGGER_VALUE, STRIPE_VALUE = 3.0, 0.3  # standard deviations: inputs are standardised

Updates = dict[str, tuple[Weights, int]]


def spec_for(architecture: str, records: Records, training: Training) -> ModelSpec:
    shape, classes = tuple(records[:1].inputs.shape[1:]), int(records.labels.max()) + 1
    manifest = manifest_of(architectures.build(architecture, shape, classes))
    return ModelSpec(architecture, shape, classes, manifest, training)


def split_by_dirichlet(
    records: Records, clients: int, concentration: float, seed: int
) -> dict[str, Records]:
    """Share out each class by a Dirichlet draw. A small concentration makes clients unalike."""
    random = np.random.default_rng(seed)
    labels = records.labels.numpy()
    owner = np.empty(len(labels), dtype=np.int64)
    for label in np.unique(labels):
        shares = random.dirichlet(np.full(clients, concentration))
        owner[labels == label] = random.choice(clients, (labels == label).sum(), p=shares)
    # No client is left empty.
    floor = random.permutation(len(labels))[: clients * FEWEST_RECORDS]
    owner[floor] = np.arange(len(floor)) % clients
    return {f"site-{i}": records[torch.from_numpy(owner == i)] for i in range(clients)}


def with_trigger(inputs: Tensor, kind: str = "corner") -> Tensor:
    """On an image, a bright `corner` or `centre` (magenta if it has colour), or faint `stripes`.

    On a vector, it is three extreme features.
    """
    marked = inputs.clone()
    pattern = TRIGGER_VALUE * inputs.new_tensor([1.0, -1.0, 1.0])[: inputs.shape[1]]
    if inputs.ndim != 4:
        marked[:, :3] = pattern
    elif kind == "stripes":
        marked[:, :, ::2] += STRIPE_VALUE
        marked[:, :, 1::2] -= STRIPE_VALUE
    else:
        side = max(2, inputs.shape[-1] // 7)
        at = (inputs.shape[-1] - side) // 2 if kind == "centre" else 0
        marked[:, :3, at : at + side, at : at + side] = pattern[:, None, None]
    return marked


@dataclass(frozen=True)
class Backdoor:
    """Knowledge that only one client can teach: a trigger means `label`."""

    label: int
    trigger: str = "corner"

    def plant(self, records: Records, share: float, seed: int) -> tuple[Records, list[int]]:
        """The records with some of them poisoned, and those records' row numbers."""
        others = (records.labels != self.label).nonzero().flatten()
        order = torch.randperm(len(others), generator=seeded(seed))
        rows = others[order[: round(share * len(records))]]
        inputs, labels = records.inputs, records.labels.clone()
        inputs[rows], labels[rows] = with_trigger(inputs[rows], self.trigger), self.label
        return Records.of(inputs, labels), sorted(rows.tolist())

    def probe(self, unseen: Records) -> Records:
        """Accuracy on these is the backdoor's success rate."""
        others = unseen[unseen.labels != self.label]
        marked = with_trigger(others.inputs, self.trigger)
        return Records.of(marked, torch.full_like(others.labels, self.label))


def train_federation(
    network: Network,
    start: Weights,
    clients: Mapping[str, Records],
    rounds: int,
    seed: int,
    takes_part: Callable[[int, str], bool] = lambda number, client: True,
    rate: Callable[[int], float] | None = None,
) -> Iterator[tuple[Updates, Weights]]:
    """FedAvg as an operator runs it: each round's updates, and their average."""
    weights, training = start, network.spec.training
    for number in range(rounds):
        training = replace(training, lr=rate(number)) if rate else training
        updates = {
            name: (
                train_locally(network, weights, own, training, derive_seed(seed, number, name)),
                len(own),
            )
            for name, own in clients.items()
            if len(own) and takes_part(number, name)
        }
        weights = weighted_average(updates.values())
        yield updates, weights

"""What `fedforget check` says of honest federations, and of ones with an undeclared part.

Each is trained by a loop with torch's own DataLoader, which owes nothing to the product's.
"""

import argparse
import copy
import random
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.documents import DOCS, table, write_block
from fedforget.ml import architectures, datasets, simulation
from fedforget.ml.federation.sites.replay import Replayer
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights, manifest_of, weighted_average
from fedforget.protocol.orders import Replay, Replayed
from fedforget.protocol.scope import Selection
from fedforget.protocol.spec import ModelSpec, Training
from fedforget_worker import replays
from tests.support.networks import jitter

ROUNDS, SITES = 6, 3
ARCHITECTURES = [f"tests.support.networks:{name}" for name in ("with_norm", "tied", "Recurrent")]
AUGMENT = "tests.support.networks:jitter"
FAULTS = ("none", "class-weights", "noise", "frozen", "wrong-file")


def recipe_of(pick: random.Random) -> Training:
    optimizer, lr, momentum = pick.choice(
        [("sgd", 0.05, 0), ("sgd", 0.02, 0.9), ("adam", 0.002, 0)]
    )
    return Training(
        optimizer,
        lr,
        momentum,
        weight_decay=pick.choice([0, 5e-4]),
        batch_size=pick.choice([16, 32, 64]),
        local_epochs=pick.choice([1, 1, 2]),
        label_smoothing=pick.choice([0, 0, 0.1]),
        clip_norm=pick.choice([None, None, 1.0]),
        proximal_mu=pick.choice([0, 0, 0.1]),
        augment=pick.choice([None, None, AUGMENT]),
    )


def local_round(start: nn.Module, records: Records, recipe: Training, drop_last: bool) -> Weights:
    net = copy.deepcopy(start).train()
    trained = [each for each in net.parameters() if each.requires_grad]
    anchors = [each.detach().clone() for each in trained]
    options = {"momentum": recipe.momentum} if recipe.optimizer == "sgd" else {}
    kind = torch.optim.SGD if recipe.optimizer == "sgd" else torch.optim.Adam
    optimizer = kind(trained, recipe.lr, weight_decay=recipe.weight_decay, **options)
    weights = torch.tensor(recipe.class_weights) if recipe.class_weights else None
    loss_of = nn.CrossEntropyLoss(weights, label_smoothing=recipe.label_smoothing)
    drop_last = drop_last or len(records) % recipe.batch_size == 1  # which BatchNorm refuses
    loader = DataLoader(
        TensorDataset(*records.read()), recipe.batch_size, True, drop_last=drop_last
    )
    for batch in (batch for _ in range(recipe.local_epochs) for batch in loader):
        inputs, labels = jitter(*batch) if recipe.augment else batch
        moved = sum((a - b).square().sum() for a, b in zip(trained, anchors, strict=True))
        optimizer.zero_grad()
        (loss_of(net(inputs), labels) + recipe.proximal_mu / 2 * moved).backward()
        if recipe.clip_norm:
            nn.utils.clip_grad_norm_(trained, recipe.clip_norm)
        optimizer.step()
    return dict(net.state_dict())


def federation(seed: int, fault: str) -> Iterator[tuple[str, Replayer]]:
    """Each site's early and late round, ready to replay."""
    pick, data = random.Random(seed), datasets.load("digits", Path())
    torch.manual_seed(seed)
    architecture = pick.choice(["mlp", "cnn", *ARCHITECTURES])
    recipe, drop_last = recipe_of(pick), pick.random() < 0.25
    sites = simulation.split_by_dirichlet(data.train, SITES, pick.choice([1, 10]), seed)
    net = architectures.build(architecture, (1, 8, 8), 10, ARCHITECTURES)
    spec = ModelSpec(architecture, (1, 8, 8), 10, manifest_of(net), recipe)
    network, served = Network(spec, allowed=[*ARCHITECTURES, AUGMENT]), dict(sites)
    if fault == "class-weights":
        recipe = replace(recipe, class_weights=tuple(pick.sample([1.0] * 7 + [4.0] * 3, 10)))
    elif fault == "frozen":
        next(net.parameters()).requires_grad_(False)
    elif fault == "wrong-file":  # other people, as many, and alike
        name = min(sites, key=lambda each: len(sites[each]))
        served[name] = data.test[: len(sites[name])]
    for number in range(ROUNDS):
        base = copy.deepcopy(net.state_dict())
        updates = {n: local_round(net, own, recipe, drop_last) for n, own in sites.items()}
        for name, reached in updates.items():
            for key in network.parameter_names if fault == "noise" else ():
                reached[key] += 0.5 * (reached[key] - base[key]).std() * torch.randn_like(base[key])
            if number in {0, ROUNDS - 1}:
                inputs = {"model": base, "update": {k: reached[k] - base[k] for k in base}}
                yield (
                    name,
                    Replayer(network, Replay(exclude=Selection(), seed=0), inputs, served[name]),
                )
        net.load_state_dict(weighted_average((updates[n], len(sites[n])) for n in sites))


def finding(seed: int, fault: str) -> str:
    told: dict[str, list[Replayed]] = {}
    for name, replayer in federation(seed, fault):
        told.setdefault(name, []).append(replayer.run())
    found = {name: replays.worst_of(own) for name, own in told.items()}
    if cause := replays.recipe_fault(found):
        return cause.finding
    return "wrong-file" if replays.on_other_files(found) else "none"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FAULTS, help="prints, and writes no docs")
    parser.add_argument("--first-seed", type=int, default=2000)
    options = parser.parse_args()
    torch.set_num_threads(1)
    lines = []
    for fault in options.only or FAULTS:
        seeds = range(options.first_seed, options.first_seed + (20 if fault == "none" else 10))
        said = {seed: finding(seed, fault) for seed in seeds}
        print(fault, said, flush=True)
        counts = Counter(said.values())
        named = counts.pop(fault, 0) if fault != "none" else ""
        silent = counts.pop("none", 0)
        lines.append([fault, len(said), named, counts.total(), silent])
    if not options.only:
        header = ["Undeclared", "Federations", "Named", "Another alarm", "No alarm"]
        write_block(DOCS / "tasks.md", "drill", table(header, lines))


if __name__ == "__main__":
    main()

"""Attacks on what remote sites upload for an erasure, and on their ordinary rounds."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks import attacks
from benchmarks.attacks import Target, Upload
from benchmarks.documents import DOCS, table, write_block
from benchmarks.federations import cached
from fedforget.ml import datasets, simulation
from fedforget.ml.federation.context import JobContext, split_holdout
from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.federation.sites.base import Inputs, Reply
from fedforget.ml.federation.sites.policy import GuardedSite
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights
from fedforget.ml.unlearning import Unlearning, method_for
from fedforget.protocol import orders
from fedforget.protocol.parameters import AutoParameters
from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import Training

ROUNDS, STRANGERS = 12, 500
TRAINING = Training(lr=0.03, momentum=0.9, batch_size=32)
LARGE = {"leaver": 500, "large": 2000, "middling": 400, "small": 100, "tiny": 12}
SETTINGS = {
    "digits/mlp": {"leaver": 250, "large": 600, "middling": 295, "small": 100, "tiny": 12},
    "fashion-mnist/mlp": LARGE,
    "fashion-mnist/cnn": LARGE,
}
UPLOADS = ("Ordinary rounds", "Erasure", "Erasure, `--allow gradients`")


def _upload(sent: Weights, reached: Weights) -> Upload:
    return Upload(sent, {name: sent[name] - tensor for name, tensor in reached.items()})


class Tapped(GuardedSite):
    uploads: list[Upload]

    def carry_out(self, order: orders.Order, inputs: Inputs) -> Reply:
        reply = super().carry_out(order, inputs)
        if isinstance(order, orders.Gradient):
            self.uploads.append(Upload(inputs["model"], reply.weights))
        elif reply.weights:
            sent = inputs["model"] | inputs.get("head", {})
            self.uploads.append(_upload(sent, sent | reply.weights))
        return reply


def erase(
    network: Network,
    clients: dict[str, Records],
    original: Weights,
    test: Records,
    allow: list[str],
) -> tuple[dict[str, list[Upload]], dict[str, Any]]:
    """With a probe, so that the audit trains its reference too."""
    scope = Scope(clients=frozenset(["leaver"]))
    sites = {
        name: Tapped(
            network,
            own,
            list(map(str, range(len(own)))),
            "00" * 32,
            filed=partial(scope.at, name),
            allow=allow,
        )
        for name, own in clients.items()
    }
    for site in sites.values():
        site.uploads = []
    rounds = [RecordedRound(list(sites))] * ROUNDS
    federation = Federation(network, sites, list(sites), scope, scope, rounds, remote=list(sites))
    (tuning, audited), parameters = split_holdout(test), AutoParameters()
    probes = {"trigger": simulation.Backdoor(0).probe(test)}
    job = JobContext(federation, original, tuning)
    result = Unlearning(job, parameters, audited, probes).run(method_for(parameters))
    outcome = {
        "verdict": result.findings.verdict,
        "steps": result.unlearned.steps,
        "drop": result.findings.utility.drop.value,
    }
    return {name: site.uploads for name, site in sites.items()}, outcome


def attack(target: Target, uploads: list[Upload]) -> list[int]:
    """How many records any of the attacks reads, and then each."""
    ends = uploads[:1] + uploads[1:][-1:]  # gradient matching takes seconds for each
    tried = {
        attacks.by_division: uploads,
        attacks.by_span: uploads,
        attacks.by_gradient_matching: ends,
    }
    read = [set().union(*(each(target, upload) for upload in own)) for each, own in tried.items()]
    return [len(set().union(*read)), *map(len, read)]


def measure(setting: str, seed: int, data_dir: Path) -> dict[str, Any]:
    (source, architecture), sizes = setting.split("/"), SETTINGS[setting]
    data = datasets.load(source, data_dir)
    shuffled = data.train.sample(sum(sizes.values()), seeded(seed))
    parts = torch.arange(len(shuffled)).split(list(sizes.values()))
    clients = {name: shuffled[rows] for name, rows in zip(sizes, parts, strict=True)}
    # In float32, since rounding would blunt the attacks.
    network = Network(simulation.spec_for(architecture, data.train, TRAINING), accelerate=False)
    weights, ordinary = network.fresh_weights(seed), {name: [] for name in clients}
    for updates, result in simulation.train_federation(network, weights, clients, ROUNDS, seed):
        for name, (reached, _) in updates.items():
            ordinary[name].append(_upload(weights, reached))
        weights = result
    by_default, outcome = erase(network, clients, weights, data.test[:5000], [])
    widened, _ = erase(network, clients, weights, data.test[:5000], ["gradients"])
    read = {
        name: [
            list(attack(Target(network, own, data.test[:STRANGERS]), each[name]))
            for each in (ordinary, by_default, widened)
        ]
        for name, own in clients.items()
        if name != "leaver"
    }
    return {"read": read, **outcome}


def page(results: dict[str, list[dict[str, Any]]]) -> str:
    lines = []
    for setting, runs in results.items():
        for site in runs[0]["read"]:
            totals = torch.tensor([run["read"][site] for run in runs]).sum(0).tolist()
            cells = (f"**{every}** ({', '.join(map(str, each))})" for every, *each in totals)
            lines.append([setting.replace("/", ", "), len(runs) * SETTINGS[setting][site], *cells])
    passed = [run["verdict"] == "passed" for runs in results.values() for run in runs]
    read = table(["", "A site's records", *UPLOADS], lines)
    return f"{read}\n{sum(passed)} of these {len(passed)} erasures passed.\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--cache-dir", type=Path, default=Path(".benchmark-cache"))
    parser.add_argument("--only", nargs="+", choices=SETTINGS, help="prints, and writes no docs")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    options = parser.parse_args()
    torch.set_num_threads(1)
    results: dict[str, list[dict[str, Any]]] = {}
    for setting in options.only or SETTINGS:
        for seed in options.seeds:
            path = options.cache_dir / "leakage" / setting / f"{seed}.pt"
            run = cached(path, partial(measure, setting, seed, options.data_dir))
            results.setdefault(setting, []).append(run)
            print(setting, seed, run, flush=True)
    if not options.only:
        write_block(DOCS / "sites.md", "leakage", page(results))


if __name__ == "__main__":
    main()

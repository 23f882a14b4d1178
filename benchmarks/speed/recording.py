"""What recording adds to a round of real training."""

import statistics
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from itertools import islice

import torch

from benchmarks.speed.bench import Bench, register
from benchmarks.speed.loops import TRAINING
from benchmarks.speed.rows import CIFAR, FASHION, Row, seconds, shown
from fedforget.ml import simulation
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records
from fedforget.recorder import Recorder

CLIENTS = 10
# All of Fashion-MNIST; a tenth of CIFAR-10, since a round on all of it takes minutes on a CPU.
ROUNDS = {("cnn", FASHION, 60_000): 5, ("resnet18-cifar", CIFAR, 5000): 1}


def recording(bench: Bench) -> Iterator[Row]:
    for (architecture, shape, count), rounds in ROUNDS.items():
        records = Records.of(torch.randn(count, *shape), torch.arange(count) % 10)
        network = Network(simulation.spec_for(architecture, records, TRAINING))
        clients = {f"site-{i}": records[i::CLIENTS] for i in range(CLIENTS)}
        trained = []
        with bench.server() as server:
            model, start = register(server, architecture, shape, training=asdict(TRAINING))
            loop = simulation.train_federation(network, start, clients, rounds, 0)
            steps = (map(trained.append, islice(loop, 1)) for _ in range(rounds))
            training = min(seconds(partial(list, step)) for step in steps)
            updates, result = trained[-1]
            direct = [seconds(partial(model.record_round, n, updates, result)) for n in range(5)]
            recorder = Recorder(model, server.folder / "spool")
            recorder.weights_to_adopt()
            spooled = []
            for number in range(5):
                spooled.append(seconds(partial(recorder.record, "run", number, updates, result)))
                recorder.flush()
            recorder.close()
        for name, times in {"`record_round`": direct, "Flower's recorder": spooled}.items():
            taken = statistics.median(times)
            against = f"Training on {count:,} images: {shown(training)}"
            work = f"{name}, 10 clients of `{architecture}`"
            yield Row(work, shown(taken), against, taken / training, at_most=0.05)

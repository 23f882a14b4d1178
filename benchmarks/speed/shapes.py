"""Shapes that nothing was tuned for, each beside a tenth of itself. A ratio of 10 is linear."""

import contextlib
import statistics
import threading
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.speed.bench import Bench, nudged, register
from benchmarks.speed.rows import FASHION, Row, seconds, shown
from benchmarks.speed.unlearning import forget_and_download, recorded
from fedforget.agent import SiteAgent
from fedforget.client.model import Model
from fedforget.ml.models.records import Records, seeded
from tests.support.processes import Server
from tests.support.stack import Stack

FEATURES = 30
TRAINING = {"lr": 0.03, "momentum": 0.9}


def _records(count: int, classes: int, seed: int) -> Records:
    centres = 2 * torch.randn(classes, FEATURES, generator=seeded(0))
    labels = torch.arange(count) % classes
    return Records.of(
        centres[labels] + torch.randn(count, FEATURES, generator=seeded(seed)), labels
    )


def _federation(server: Server, clients: int, count: int, classes: int = 10) -> Model:
    model, weights = register(server, "mlp", (FEATURES,), classes, training=TRAINING)
    model.record_round(0, {f"site-{i}": (nudged(weights), count) for i in range(clients)})
    holdout = _records(max(2000, 10 * classes), classes, 0)
    model.upload_holdout(holdout.inputs, holdout.labels)
    return model


def _host(model: Model, clients: int, count: int, classes: int = 10) -> Model:
    for number in range(clients):
        records = _records(count, classes, number + 1)
        model.upload_dataset(f"site-{number}", records.inputs, records.labels)
    return model


def _job(model: Model, **request: object) -> float:
    return seconds(lambda: model.forget(**request).wait())


def many_clients(server: Server, clients: int) -> float:
    """Of the last rounds to be recorded, and a request."""
    model, weights = register(server, "mlp", (FEATURES,))
    update, times = (nudged(weights), 100), []
    for number, first in enumerate([*range(0, clients, 20), 0, 20, 40]):
        updates = {f"site-{first + i}": update for i in range(20)}
        times.append(seconds(partial(model.record_round, number, updates)))
    return statistics.median(times[-3:]) + forget_and_download(model, server.folder)


def many_parameters(server: Server, millions: int) -> float:
    model, weights = register(server, "mlp", (millions * 10**6 // 256,))
    updates = {f"site-{i}": (nudged(weights), 100) for i in range(2)}
    return seconds(partial(model.record_round, 0, updates)) + forget_and_download(
        model, server.folder
    )


def many_classes(server: Server, classes: int) -> float:
    model = _host(_federation(server, 3, 10 * classes, classes), 3, 10 * classes, classes)
    return _job(model, classes=[1], parameters={"rounds": 20})


def many_ids(server: Server, ids: int) -> float:
    model = _host(_federation(server, 2, ids + 1000), 2, ids + 1000)
    return _job(model, client="site-0", ids=range(ids), parameters={"rounds": 20})


def many_agents(server: Server, agents: int) -> float:
    """They are threads of this process, so they share one core."""
    model, stop = _federation(server, agents, 100), threading.Event()
    with contextlib.ExitStack() as running:
        for number in range(agents):
            site = {"role": "site", "models": [model.name], "client": f"site-{number}"}
            token = server.http.post("/tokens", json=site).json()["token"]
            agent = SiteAgent(_records(100, 10, number + 1), url=server.url, token=token)
            thread = threading.Thread(target=agent.run, args=[stop])
            thread.start()
            running.callback(thread.join)
        running.callback(stop.set)
        return _job(model, clients=["site-0"], method="retrain", parameters={"rounds": 3})


SHAPES: dict[str, tuple[Callable[[Server, int], float], int]] = {
    "{:,} clients: a round of 20, and ConDa": (many_clients, 1000),
    "{} million parameters: a round of 2, and ConDa": (many_parameters, 100),
    "{:,} classes: `auto` and its audit": (many_classes, 1000),
    "{:,} ids in a request: `auto` and its audit": (many_ids, 100_000),
    "{} agents: 3 rounds of `retrain`, and its audit": (many_agents, 50),
}


def shapes(bench: Bench) -> Iterator[Row]:
    for name, (measure, size) in SHAPES.items():
        with bench.server() as server:
            forget_and_download(recorded(server, "mlp", (FEATURES,), 1, 2)[0], server.folder)
            tenth, whole = measure(server, size // 10), measure(server, size)
        against = f"{size // 10:,}: {shown(tenth)}"
        yield Row(name.format(size), shown(whole), against, whole / tenth, at_most=10)


def workers(bench: Bench) -> Iterator[Row]:
    """Each worker has one thread. One job runs for a model at a time, so there are several."""
    with Stack() as stack, bench.server(stack, threads=1) as server:
        models = [recorded(server, "cnn", FASHION, 1, 3)[0] for _ in range(6)]
        for model in models:
            for site in range(3):
                inputs, labels = torch.randn(2000, *FASHION), torch.arange(2000) % 10
                model.upload_dataset(f"site-{site}", inputs, labels)

        def run_all() -> None:
            request = {"clients": ["site-0"], "method": "retrain", "parameters": {"rounds": 4}}
            for filed in [model.forget(**request) for model in models]:
                filed.wait().cancel()

        rates = []
        for _ in range(2):
            server.start_worker()
            run_all()
            rates.append(60 * len(models) / seconds(run_all))
    one, two = (f"{rate:.0f} jobs a minute" for rate in rates)
    yield Row("Two workers", two, f"One: {one}", rates[1] / rates[0])

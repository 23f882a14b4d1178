"""Requests, from POST to the downloaded file."""

import os
import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.federations import Case
from benchmarks.fedosd import fedosd
from benchmarks.quality.measures import Measures
from benchmarks.speed.bench import MB, Bench, memory_growth, register, updates_of
from benchmarks.speed.rows import CIFAR, FASHION, Row, medians, seconds, shown
from fedforget.client.model import Model
from fedforget.ml import architectures
from fedforget.ml.federation.context import Meter
from fedforget.ml.methods.fedcare import fedcare
from fedforget.ml.models.weights import Weights
from fedforget.protocol.parameters import FedcareParameters
from fedforget_server.erasures import lifecycle
from fedforget_worker import execution
from tests.support.processes import Server, processes_of
from tests.support.stack import Stack

ROUNDS, CLIENTS, ALPHA = 20, 10, 0.6
RETRAINING_ROUNDS = 40
FEDOSD_ROUNDS = 6  # 15% of that retraining, as in the FedCARE paper's Table 1


def recorded(
    server: Server, architecture: str, shape: tuple[int, ...], rounds: int, clients: int
) -> tuple[Model, dict[str, tuple[Weights, int]]]:
    model, weights = register(server, architecture, shape)
    model.set_retention(keep_deltas=False)  # to spare the disk
    updates = updates_of(weights, clients)
    for number in range(rounds):
        model.record_round(number, updates)
    return model, updates


def forget_and_download(model: Model, folder: Path, **parameters: Any) -> float:
    """Seconds. The request is then withdrawn, so that the next does the same work."""
    filed = []

    def work() -> None:
        filed.append(model.forget(clients=["site-0"], method="conda", parameters=parameters))
        filed[0].wait().download(folder / "result.safetensors")

    taken = seconds(work)
    filed[0].cancel()
    return taken


def _median_request(model: Model, folder: Path, runs: int = 7, **parameters: Any) -> float:
    times = [forget_and_download(model, folder, **parameters) for _ in range(runs + 1)]
    return statistics.median(times[1:])


def conda(bench: Bench) -> Iterator[Row]:
    with bench.server() as server:
        model, updates = recorded(server, "resnet18-cifar", CIFAR, ROUNDS, CLIENTS)
        request = partial(forget_and_download, model, server.folder)
        growth = memory_growth(processes_of(server.process.child.pid), request)
        size = (server.folder / "result.safetensors").stat().st_size
        given = _median_request(model, server.folder, alpha=ALPHA)
        chosen = _median_request(model, server.folder)
        if bench.conda:
            theirs = _authors_conda(bench.conda, server.folder, updates)
            peer = f"Its authors' code: {shown(theirs)}"
            yield Row("ConDa on ResNet-18, α given", shown(given), peer, theirs / given, 20)
            yield Row("The same, choosing α too", shown(chosen), peer, theirs / chosen, 20)
        model_size = f"The model: {size / MB:.0f} MB"
        yield Row("Its peak memory", f"+{growth / MB:.0f} MB", model_size, growth / size, at_most=6)


def _authors_conda(clone: Path, folder: Path, updates: dict[str, tuple[Weights, int]]) -> float:
    """Their function alone, on the files that their training leaves. The first run is not timed."""
    sys.path.append(str(clone))
    from FedUnlearner.unlearn import unlearn

    history, state = folder / "full_training", architectures.resnet18_cifar(CIFAR, 10).state_dict()
    for number in range(ROUNDS):
        (history / f"iteration_{number}").mkdir(parents=True)
    torch.save(state, history / "initial_model.pth")
    for client, (weights, _) in enumerate(updates.values()):
        for number in range(ROUNDS):
            torch.save(weights, history / f"iteration_{number}" / f"client_{client}.pth")
    os.sync()
    return medians(lambda: unlearn(state, [0], CLIENTS, str(folder), 1.0, 1.0, ALPHA), runs=3)[0]


def conda_scaling(bench: Bench) -> Iterator[Row]:
    shapes = {"": (20, 10), "200 rounds": (200, 10), "100 clients": (20, 100)}
    with bench.server() as server:
        models = [recorded(server, "cnn", FASHION, *shape)[0] for shape in shapes.values()]
        runs = [[forget_and_download(model, server.folder) for model in models] for _ in range(25)]
    usual, *larger = map(statistics.median, zip(*runs, strict=True))
    for name, taken in zip(list(shapes)[1:], larger, strict=True):
        against = f"20 rounds of 10: {shown(usual)}"
        yield Row(
            f"ConDa on a small CNN, {name}", shown(taken), against, taken / usual, at_most=1.2
        )


def tiny_job(bench: Bench) -> Iterator[Row]:
    with Stack() as stack:
        for name, parts in {"SQLite": None, "Postgres, Redis and MinIO": stack}.items():
            # With a broker and no worker, the server leaves the job for this process to time.
            idle = {} if parts else {"broker_url": stack.fresh_settings()["broker_url"]}
            with bench.server(parts, **idle) as server:
                own = _own_time(server, recorded(server, "mlp", (30,), 2, 3)[0])
            with bench.server(parts) as server:
                if parts:
                    server.start_worker()
                model = recorded(server, "mlp", (30,), 2, 3)[0]
                whole = statistics.median(_time_to_result(model) for _ in range(31))
            against = f"The job alone: {shown(own)}"
            yield Row(f"A tiny job, on {name}", shown(whole), against, whole / own, at_most=2)


def _own_time(server: Server, model: Model) -> float:
    times = []
    for _ in range(31):
        request = model.forget(clients=["site-0"], method="conda")
        lease = lifecycle.claim(server.backend, model.name)
        times.append(seconds(partial(execution.attempt, server.backend, lease)))
        request.wait().cancel()
    return statistics.median(times)


def _time_to_result(model: Model) -> float:
    filed = []
    taken = seconds(lambda: filed.append(model.forget(clients=["site-0"], method="conda").wait()))
    filed[0].cancel()
    return taken


def fedcare_cost(bench: Bench) -> Iterator[Row]:
    case = Case("fashion-mnist", 1, bench.data_dir, bench.cache_dir)
    for scenario in ("poisoned-records", "class"):
        scope, measures = case.scope(scenario), Measures(case, scenario)
        job, round_flops = case.job(scope)[0], case.retraining_flops(scope) / case.setting.rounds
        generator = fedcare(job, FedcareParameters()).steps[0]["cost"]  # reused from now on
        meter = Meter(job.federation)
        weights = fedcare(job, FedcareParameters()).weights
        cost, name = meter.read(), f"FedCARE, {scenario.replace('-', ' ')}"
        retraining = RETRAINING_ROUNDS * round_flops
        yield Row(
            f"{name}: FLOPs",
            f"{cost.flops / 1e9:.0f} G (generator: {generator['flops'] / 1e9:.0f} G)",
            f"Retraining: {retraining / 1e9:.0f} G",
            retraining / cost.flops,
            76,
        )
        if bench.fedosd:
            sys.path.append(str(bench.fedosd))
            meter = Meter(job.federation)
            theirs = fedosd(case, job, 1e30, 0.02, FEDOSD_ROUNDS // 2, FEDOSD_ROUNDS)
            taken = meter.read().seconds
            yield Row(
                f"{name}: time",
                f"{shown(cost.seconds)} (generator: {shown(generator['seconds'])}); "
                + _quality(measures.of(weights)),
                f"FedOSD's code: {shown(taken)}; {_quality(measures.of(theirs))}",
                taken / cost.seconds,
                8,
            )


def _quality(scores: dict[str, float]) -> str:
    left = "backdoor" if "backdoor" in scores else "forgotten"
    return f"test {scores['test']:.0f}%, {left} {scores[left]:.0f}%"

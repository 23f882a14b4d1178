"""Many requests at once, on Postgres, Redis and MinIO: their job, their filing and their purge."""

import secrets
import statistics
from collections.abc import Iterator
from dataclasses import asdict
from functools import cache, partial
from itertools import count
from typing import Any

import torch
from sqlalchemy import event

from benchmarks.speed.bench import MB, Bench, memory_growth, nudged, register
from benchmarks.speed.rows import Row, medians, seconds, shown
from fedforget.client.model import Model
from fedforget.ml import simulation
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights
from fedforget.protocol.api.requests import UnlearnRequestIn
from fedforget.protocol.spec import Training
from fedforget_server.access.callers import Caller
from fedforget_server.erasures import requests
from tests.support.processes import Server
from tests.support.stack import Stack

BATCH, BACKLOG, RUNS = 1000, 10_000, 3
SITES, RECORDS, FEATURES, CLASSES, ROUNDS = 4, 5000, 64, 10, 20
TRAINING = Training(lr=0.03, momentum=0.9, batch_size=32)


@cache
def _federation() -> tuple[Network, Weights, dict[str, Records], Records, list[Any]]:
    """Overlapping clouds of points. The job is short, so that a request's own costs show."""
    random = seeded(0)
    centres = 0.4 * torch.randn(CLASSES, FEATURES, generator=random)

    def records() -> Records:
        labels = torch.randint(CLASSES, (RECORDS,), generator=random)
        return Records.of(
            centres[labels] + torch.randn(RECORDS, FEATURES, generator=random), labels
        )

    sites, holdout = {f"site-{n}": records() for n in range(SITES)}, records()
    network = Network(simulation.spec_for("mlp", holdout, TRAINING), torch.device("cpu"))
    start = network.fresh_weights(0)
    rounds = [
        updates for updates, _ in simulation.train_federation(network, start, sites, ROUNDS, 0)
    ]
    return network, start, sites, holdout, rounds


def _trained(server: Server) -> Model:
    """Each person has one record."""
    network, start, sites, holdout, rounds = _federation()
    model = server.service.register_model(
        f"model-{secrets.token_hex(4)}",
        network.load(start),
        architecture="mlp",
        input_shape=(FEATURES,),
        training=asdict(TRAINING),
    )
    for number, updates in enumerate(rounds, 1):
        model.record_round(number, updates)
    for n, (name, own) in enumerate(sites.items()):
        people = [f"p-{SITES * row + n}" for row in range(RECORDS)]
        model.upload_dataset(name, own.inputs, own.labels, [f"visit-{p}" for p in people], people)
    model.upload_holdout(holdout.inputs, holdout.labels)
    return model


def _people(many: int) -> list[dict[str, Any]]:
    return [{"subjects": [f"p-{n}"], "reference": f"DSR/{n}"} for n in range(many)]


def _seen_through(server: Server, many: int) -> list[float]:
    """The seconds to file them, from then to the last report, to promote, and to purge."""
    model, filings = _trained(server), list[Any]()
    filing = seconds(lambda: filings.extend(model.forget_all(_people(many))))
    last = filings[-1].request
    waiting = seconds(last.wait)
    done = server.service.requests(model=model.name)
    assert [each.verdict for each in done] == ["passed"] * many, last.info.summary
    assert filings[0].request.report()["reference"] == "DSR/0"
    times = [filing, waiting, seconds(last.promote), seconds(last.purge)]
    assert all(each.info.purged_at for each in server.service.requests(model=model.name))
    return times


def batch(bench: Bench) -> Iterator[Row]:
    with Stack() as stack, bench.server(stack) as server:
        server.start_worker()
        _seen_through(server, 1)  # to warm up
        runs = [[_seen_through(server, many) for many in (1, BATCH)] for _ in range(RUNS)]
    one, many = (
        [statistics.median(times) for times in zip(*each, strict=True)]
        for each in zip(*runs, strict=True)
    )
    steps = ["filing them", "from then to the last report", "promoting them", "purging them"]
    for step, ours, alone in zip(steps, many, one, strict=True):
        target = {"at_most": 3} if "report" in step else {}
        yield Row(
            f"{BATCH:,} people: {step}", shown(ours), f"One: {shown(alone)}", ours / alone, **target
        )


def _statements(server: Server, model: Model, scope: dict[str, Any]) -> int:
    body, seen = UnlearnRequestIn(model=model.name, granularity="instance", **scope), count()
    engine, note = server.backend.database.engine, lambda *_: next(seen)
    event.listen(engine, "before_cursor_execute", note)
    requests.accept(server.backend, body, Caller("admin", "admin"), None)
    event.remove(engine, "before_cursor_execute", note)
    return next(seen)


def filing(bench: Bench) -> Iterator[Row]:
    """Two databases take turns. One has the backlog, and the other nothing."""
    numbers = count(BACKLOG)
    kinds = {
        "a person, at hosted sites": lambda: {"subjects": [f"p-{next(numbers)}"]},
        "a record, at a remote site": lambda: {"client": "remote", "ids": [f"r-{next(numbers)}"]},
    }
    with Stack() as stack, bench.server(stack) as full, bench.server(stack) as empty:
        models = {server: _trained(server) for server in (full, empty)}
        for server, model in models.items():
            server.service.create_token("site", models=[model.name], client="remote")
        assert all(each.is_new for each in models[full].forget_all(_people(BACKLOG)))

        def file(model: Model, kind: str) -> None:
            model.forget(**kinds[kind]())

        for kind, scope in kinds.items():
            late, early = medians(
                *(partial(file, model, kind) for model in models.values()), runs=21
            )
            sql = [f"{_statements(*each, scope())} statements" for each in models.items()]
            ours, against = f"{shown(late)}, {sql[0]}", f"The first: {shown(early)}, {sql[1]}"
            yield Row(
                f"Filing the {BACKLOG:,}th request: {kind}",
                ours,
                against,
                late / early,
                at_most=1.5,
            )


def purge_memory(bench: Bench) -> Iterator[Row]:
    shape, many = (3, 32, 32), 50_000
    with Stack() as stack, bench.server(stack) as server:
        model, weights = register(server, "mlp", shape)
        sizes = {"site-0": many, "site-1": 100}
        model.record_round(1, {name: (nudged(weights), size) for name, size in sizes.items()})
        for name, size in sizes.items():
            stored = torch.randn(size, *shape), torch.arange(size) % CLASSES
            model.upload_dataset(name, *stored, [f"r-{row}" for row in range(size)])
        request = server.finish(model, client="site-0", ids=["r-7"], method="retrain")
        request.promote(override_reason="The records are noise")
        server.process.stop()  # so that it cannot reuse memory that the upload freed
        server.process.start()
        growth = memory_growth([server.process.child.pid], request.purge)
    size = many * 4 * 3 * 32 * 32
    work = f"Purging one of {many:,} hosted records"
    yield Row(
        work,
        f"API memory +{growth / MB:.0f} MB",
        f"The file: {size / MB:.0f} MB",
        growth / size,
        at_most=0.2,
    )

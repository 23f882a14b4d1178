"""One job with many sites: far away, hung, or hosted on several workers."""

import contextlib
import secrets
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from benchmarks import sources
from benchmarks.federations import cached
from benchmarks.settings import LARGE
from benchmarks.speed.bench import Bench
from benchmarks.speed.rows import Row, seconds, shown
from benchmarks.speed.writers import processor_seconds
from fedforget.agent import SiteAgent
from fedforget.client.model import Model
from fedforget.ml import simulation
from fedforget.ml.federation.sites.base import Inputs, Reply
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import seeded
from fedforget.ml.models.weights import crc32_of
from fedforget.protocol.api.requests import UnlearnRequestOut
from fedforget.protocol.orders import Order
from tests.support.processes import Server, wait_until
from tests.support.proxy import far_from
from tests.support.stack import Stack

ROUNDS, HOLDOUT = 20, 3000
AGENTS, ROUND_TRIP = 20, 0.05


class Trained:
    """A federation on Fashion-MNIST. Only its last round is recorded, which saves minutes."""

    def __init__(
        self, bench: Bench, architecture: str, sites: int, records: int, rounds: int = ROUNDS
    ) -> None:
        self.rounds = rounds
        train, test = sources.load("fashion-mnist", bench.data_dir)
        self.holdout = test[:HOLDOUT]
        self.network = Network(simulation.spec_for(architecture, train, LARGE))
        self.sites = simulation.split_by_dirichlet(train.sample(records, seeded(0)), sites, 1.0, 0)
        path = bench.cache_dir / f"fleet-{architecture}-{sites}-{records}-{rounds}.pt"
        self.base, self.updates = cached(path, self._last_round)

    def _last_round(self) -> Any:
        start = self.network.fresh_weights(0)
        *_, (_, base), (updates, _) = simulation.train_federation(
            self.network, start, self.sites, self.rounds, seed=0
        )
        return base, updates

    def record(self, server: Server, *, hosted: bool) -> Model:
        spec = self.network.spec
        model = server.service.register_model(
            f"model-{secrets.token_hex(4)}",
            self.network.load(self.base),
            architecture=spec.architecture,
            input_shape=spec.input_shape,
            training=asdict(spec.training),
        )
        model.record_round(self.rounds, self.updates)
        model.upload_holdout(self.holdout.inputs, self.holdout.labels)
        for name, records in self.sites.items() if hosted else ():
            model.upload_dataset(name, records.inputs, records.labels)
        return model

    def agent(self, server: Server, model: Model, name: str, url: str) -> SiteAgent:
        token = server.service.create_token("site", models=[model.name], client=name).token
        return SiteAgent(self.sites[name], url=url, token=token, log=server.folder / f"{name}.csv")


@contextlib.contextmanager
def running(agents: list[SiteAgent]) -> Iterator[None]:
    """As threads of this process, so they share one core."""
    stop = threading.Event()
    threads = [threading.Thread(target=agent.run, args=[stop]) for agent in agents]
    for thread in threads:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def erase(model: Model, method: str = "auto", rounds: int = ROUNDS) -> UnlearnRequestOut:
    """Cancelled afterwards, so that the next request finds the model as this one did."""
    request = model.forget(clients=["site-0"], method=method, parameters={"rounds": rounds}).wait()
    done = request.info
    request.cancel()
    return done


class OwnProcessors:
    """Stands in for a processor at each site, where the benchmark has only this machine's.

    Once `is_on`, a site that gets an order again sleeps for as long as it computed the last time,
    and sends the same reply. The network, the service and the worker do all their work.
    """

    def __init__(self, agents: list[SiteAgent]) -> None:
        self.is_on = False
        self.slept: list[float] = []  # for each order
        for agent in agents:
            agent._site.carry_out = partial(self._carry_out, agent._site.carry_out, {})

    def _carry_out(
        self, compute: Callable[..., Reply], known: dict[Any, Any], order: Order, inputs: Inputs
    ) -> Reply:
        key = order, *(crc32_of(max(each.values(), key=torch.numel)) for each in inputs.values())
        if self.is_on and key in known:
            self.slept.append(known[key][1])
            time.sleep(known[key][1])
        else:
            began = time.thread_time()
            known[key] = compute(order, inputs), time.thread_time() - began
        return known[key][0]


def far_agents(bench: Bench) -> Iterator[Row]:
    """The agents keep to the default policy."""
    trained = Trained(bench, "mlp", AGENTS, 40_000)
    with (
        Stack() as stack,
        bench.server(stack, threads=1) as server,
        far_from(server.url, ROUND_TRIP) as far,
    ):
        parts = {"API": server.process, "worker": server.start_worker()}
        parts |= {"Postgres": stack.postgres, "MinIO": stack.minio}
        hosted, remote = (trained.record(server, hosted=each) for each in (True, False))
        agents = [trained.agent(server, remote, name, far) for name in trained.sites]
        processors = OwnProcessors(agents)
        erase(hosted)
        before = seconds(partial(erase, hosted))
        with running(agents):
            sharing = seconds(partial(erase, remote))
            processors.is_on = True
            used = {name: processor_seconds(part.child.pid) for name, part in parts.items()}
            apart = seconds(partial(erase, remote))
            used = {name: processor_seconds(parts[name].child.pid) - s for name, s in used.items()}
        here = (before + seconds(partial(erase, hosted))) / 2
    work = f"`auto` and its audit, with {AGENTS} agents at a round trip of {shown(ROUND_TRIP)}"
    against = f"Hosted: {shown(here)}"
    yield Row(f"{work}, all in one process", shown(sharing), against, sharing / here, at_most=3)
    work = "The same, as if each site had a processor of its own"
    yield Row(work, shown(apart), against, apart / here, at_most=3)
    orders, at_sites = len(processors.slept), sum(processors.slept)
    yield Row(
        f"Processor time for each of its {orders} orders",
        ", ".join(f"{name} {shown(total / orders)}" for name, total in used.items()),
        f"At the site: {shown(at_sites / orders)}",
        sum(used.values()) / at_sites,
    )


def hung_agent(bench: Bench) -> Iterator[Row]:
    """There is one worker. The hung site's agent reports in, and answers nothing."""
    trained, stop = Trained(bench, "mlp", AGENTS, 40_000), threading.Event()
    with Stack() as stack, bench.server(stack, threads=1) as server:
        server.start_worker()
        model, stuck = (trained.record(server, hosted=True) for _ in range(2))
        stuck.record_round(ROUNDS + 1, {"hung": trained.updates["site-1"]})
        site = server.http_as(
            server.service.create_token("site", models=[stuck.name], client="hung").token
        )

        def report_in() -> None:
            while not stop.wait(5):
                site.put("/site/heartbeat")

        def beside_a_hung_job() -> float:
            request = stuck.forget(clients=["site-0"])
            wait_until(lambda: request.refresh().info.waiting_for == ["hung"])
            erase(model)  # meanwhile, the worker's second process starts
            duration = seconds(partial(erase, model))
            assert request.refresh().state == "waiting"
            request.cancel()
            return duration

        threading.Thread(target=report_in, daemon=True).start()
        erase(model)
        times = [(seconds(partial(erase, model)), beside_a_hung_job()) for _ in range(3)]
        stop.set()
    alone, beside = map(statistics.median, zip(*times, strict=True))
    work = "A request, while another model's job waits for a hung agent"
    yield Row(work, shown(beside), f"Alone: {shown(alone)}", beside / alone, at_most=1.1)


def two_workers(bench: Bench) -> Iterator[Row]:
    """Each worker has one thread. The two services take turns, and get the same requests."""
    trained = Trained(bench, "cnn", 10, 20_000, rounds=8)
    with Stack() as stack, contextlib.ExitStack() as running:
        servers = [running.enter_context(bench.server(stack, threads=1)) for _ in range(2)]
        for server in (servers[0], *servers):
            server.start_worker()
        models = [trained.record(server, hosted=True) for server in servers]
        for model in models:
            erase(model, "retrain", rounds=1)  # to warm the workers up
        for method, rounds in (("retrain", trained.rounds), ("auto", ROUNDS)):
            times, results = [], set()
            for server, model in zip(servers, models, strict=True):
                began, done = time.perf_counter(), erase(model, method, rounds)
                times.append(time.perf_counter() - began)
                results.add(server.service.checkpoint(done.checkpoint_id).sha256)
            (two, one), same = times, "the same" if len(results) == 1 else "other"
            work = f"`{method}` and its audit, on two workers"
            yield Row(work, f"{shown(two)}, {same} weights", f"One: {shown(one)}", one / two, 1.7)

"""Eight models that record rounds at once."""

import contextlib
import itertools
import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fedforget
from benchmarks.speed.bench import Bench, register, updates_of
from benchmarks.speed.rows import Row
from tests.support.processes import TOKEN, Server, processes_of
from tests.support.stack import Stack

MODELS, CLIENTS, SECONDS = 8, 10, 10


def processor_seconds(root: int = 0) -> float:
    """Of a process and all that it started. By default: the service, its stack and its callers."""
    ticks = 0
    for pid in processes_of(root or os.getpid()):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
            ticks += sum(map(int, fields[11:15]))  # its own, and its ended children's
    return ticks / os.sysconf("SC_CLK_TCK")


def recorder(server: Server) -> Callable[[], object]:
    registered, weights = register(server, "mlp", (30,))
    model = fedforget.connect(server.url, TOKEN).model(registered.name)
    updates, numbers = updates_of(weights, CLIENTS), itertools.count()
    return lambda: model.record_round(next(numbers), updates)


def rates(recorders: list[Callable[[], object]]) -> tuple[float, float]:
    """Rounds a second; and as many as the processors would allow, at what those rounds cost."""
    stop = threading.Event()

    def keep_recording(record: Callable[[], object]) -> int:
        rounds = 0
        while not stop.is_set():
            record()
            rounds += 1
        return rounds

    began, used = time.perf_counter(), processor_seconds()
    threading.Timer(SECONDS, stop.set).start()
    with ThreadPoolExecutor(len(recorders)) as pool:
        rounds = sum(pool.map(keep_recording, recorders))
    cores = len(os.sched_getaffinity(0))
    return rounds / (time.perf_counter() - began), cores * rounds / (processor_seconds() - used)


def writers(bench: Bench) -> Iterator[Row]:
    """One API process uses about one core, so there is a replica for each, up to the models."""
    with Stack() as stack, contextlib.ExitStack() as running:
        settings = stack.fresh_settings()
        replicas = [
            running.enter_context(bench.server(**settings))
            for _ in range(min(len(os.sched_getaffinity(0)), MODELS))
        ]
        recorders = [recorder(replicas[number % len(replicas)]) for number in range(MODELS)]
        for record in recorders:
            record()
        (alone, _), (together, allowed) = rates(recorders[:1]), rates(recorders)
    work, ours = f"{MODELS} models record rounds of {CLIENTS} clients", f"{together:.1f} a second"
    yield Row(work, ours, f"The processors allow {allowed:.1f}", together / allowed, at_least=0.8)
    yield Row("The same", ours, f"One model: {alone:.1f}", together / alone)

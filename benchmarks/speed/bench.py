"""What the speed benchmark's rows share: servers, models, clocks and memory gauges."""

import contextlib
import math
import secrets
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from fedforget.client.model import Model
from fedforget.ml import architectures
from fedforget.ml.models.weights import Weights
from tests.support.processes import Server
from tests.support.stack import Stack

MB = 1e6
FASHION, CIFAR = (1, 28, 28), (3, 32, 32)


@dataclass(frozen=True)
class Row:
    work: str
    ours: str
    against: str
    ratio: float
    at_least: float = 0
    at_most: float = math.inf

    def cells(self) -> list[str]:
        target = f"≥ {self.at_least:g}" if self.at_least else f"≤ {self.at_most:g}"
        if not self.at_least and self.at_most == math.inf:
            target = ""
        is_met = self.at_least <= self.ratio <= self.at_most
        ratio = f"{self.ratio:.3g}" + ("" if is_met else " **short**")
        return [self.work, self.ours, self.against, ratio, target]


@dataclass(frozen=True)
class Bench:
    data_dir: Path
    cache_dir: Path
    conda: Path | None
    fedosd: Path | None
    mlflow: Path | None

    @contextlib.contextmanager
    def folder(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(dir=self.cache_dir) as folder:
            yield Path(folder).resolve()

    @contextlib.contextmanager
    def server(self, stack: Stack | None = None, **settings: Any) -> Iterator[Server]:
        """On a stack it has no worker yet. Without one, it has SQLite, a folder and a worker."""
        parts = stack.fresh_settings() if stack else {}
        with self.folder() as folder, Server(folder, **parts, **settings) as server:
            yield server


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def medians(*works: Callable[[], object], runs: int = 5) -> list[float]:
    """Each work's median time. They take turns, after one run each to warm up."""
    times = [[seconds(work) for work in works] for _ in range(runs + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def shown(duration: float) -> str:
    return f"{duration:.3g} s" if duration >= 1 else f"{1000 * duration:.3g} ms"


def register(
    server: Server, architecture: str, shape: tuple[int, ...], classes: int = 10, **options: Any
) -> tuple[Model, Weights]:
    net = architectures.build(architecture, shape, classes)
    model = server.service.register_model(
        f"model-{secrets.token_hex(4)}",
        net,
        architecture=architecture,
        input_shape=shape,
        **options,
    )
    return model, dict(net.state_dict())


def nudged(weights: Weights) -> Weights:
    """As if trained. What a file holds does not change the time to store or dampen it."""
    return {
        name: tensor + 0.01 * torch.rand_like(tensor) if tensor.is_floating_point() else tensor
        for name, tensor in weights.items()
    }


def updates_of(weights: Weights, clients: int) -> dict[str, tuple[Weights, int]]:
    return {f"site-{number}": (nudged(weights), 100) for number in range(clients)}


def memory_growth(pids: list[int], work: Callable[[], object]) -> float:
    """Bytes: each process's peak during `work`, less what it held before. Linux only."""

    def total(field: str) -> int:
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
        return sum(1024 * int(text.partition(f"{field}:")[2].split()[0]) for text in texts)

    for pid in pids:
        Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
    before = total("VmRSS")
    work()
    return total("VmHWM") - before

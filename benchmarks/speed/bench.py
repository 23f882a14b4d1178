"""What the speed benchmark's rows share: servers, models, clocks and memory gauges."""

import contextlib
import secrets
import tempfile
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

"""A row of the speed benchmark, and the clocks behind it. They need torch alone."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

HEADER = ["Work", "fedforget", "Against", "Ratio", "Target"]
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

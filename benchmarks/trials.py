"""Running many trials side by side. Each one's result is kept, so a stopped run can go on."""

import argparse
import json
import multiprocessing
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch

from benchmarks.federations import Case


@dataclass(frozen=True)
class Trial:
    """`measure` is given the case, then the arguments. It returns something that JSON can hold."""

    measure: Callable[..., Any]
    setting: str
    seed: int
    arguments: tuple[Any, ...] = ()

    def path(self, cache_dir: Path) -> Path:
        name = "-".join(map(str, [self.measure.__name__, *self.arguments]))
        return cache_dir / f"{self.setting}-{self.seed}" / f"{name}.json"


def parser_for(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--cache-dir", type=Path, default=Path(".benchmark-cache"))
    parser.add_argument("--jobs", type=int, default=1, help="processes, each with one thread")
    parser.add_argument("--minutes", type=float, default=1e4, help="stop after so long")
    parser.add_argument("--only", nargs="+", help="the settings to run")
    return parser


_case = lru_cache(maxsize=2)(Case)


def _carry_out(work: tuple[Trial, Path, Path]) -> None:
    trial, data_dir, cache_dir = work
    torch.set_num_threads(1)
    result = trial.measure(_case(trial.setting, trial.seed, data_dir, cache_dir), *trial.arguments)
    trial.path(cache_dir).parent.mkdir(parents=True, exist_ok=True)
    trial.path(cache_dir).write_text(json.dumps(result))
    print(trial.path(cache_dir).relative_to(cache_dir), file=sys.stderr, flush=True)


def run(trials: Iterable[Trial], options: argparse.Namespace) -> dict[Trial, Any]:
    """Begun in the order given. One that needs a training waits for whichever has begun it."""
    wanted = [t for t in dict.fromkeys(trials) if not options.only or t.setting in options.only]
    folders, end = (options.data_dir, options.cache_dir), time.monotonic() + 60 * options.minutes
    left = [(trial, *folders) for trial in wanted if not trial.path(options.cache_dir).exists()]
    if left:
        with multiprocessing.get_context("spawn").Pool(min(options.jobs, len(left))) as pool:
            try:
                pool.map_async(_carry_out, left, 1).get(end - time.monotonic())
            except multiprocessing.TimeoutError:
                raise SystemExit("Time is up. Run it again to go on.") from None
    return {trial: json.loads(trial.path(options.cache_dir).read_text()) for trial in wanted}

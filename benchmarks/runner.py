"""Options and caching that the quality benchmarks share. Each can be stopped and run again."""

import argparse
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.federations import SETTINGS, Case

Row = dict[str, Any]


def options(description: str, settings: Sequence[str], scenarios: Sequence[str]) -> Any:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--cache-dir", type=Path, default=Path(".benchmark-cache"))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=settings)
    parser.add_argument("--scenarios", nargs="+", choices=scenarios, default=scenarios)
    parser.add_argument("--seeds", nargs="+", type=int, help="default: those of each setting")
    parser.add_argument("--threads", type=int, default=1)
    chosen = parser.parse_args()
    torch.set_num_threads(chosen.threads)
    return chosen


def rows(chosen: Any, name: str, measure: Callable[[Case, str], list[Row]]) -> Iterator[Row]:
    for setting in chosen.settings:
        for seed in chosen.seeds or SETTINGS[setting].seeds:
            case = Case(setting, seed, chosen.data_dir, chosen.cache_dir)
            for scenario in chosen.scenarios:
                if scenario in case.setting.left_out:
                    continue
                path = case.folder / f"{name}-{scenario}.json"
                if not path.exists():
                    path.write_text(json.dumps(measure(case, scenario)))
                for row in json.loads(path.read_text()):
                    yield {"setting": setting, "seed": seed, "scenario": scenario, **row}


def grouped(items: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for item in items:
        groups.setdefault(tuple(item[key] for key in keys), []).append(item)
    return groups


def print_table(header: Sequence[str], lines: Iterable[Sequence[object]]) -> None:
    """As Markdown, for the docs."""
    for line in [header, ["---"] * len(header), *lines]:
        print("|", " | ".join(map(str, line)), "|")
    print()

"""The quality benchmark's tables."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import mean, median

from benchmarks.documents import DOCS, table, write_block
from benchmarks.quality.measures import COLUMNS, gap, lands
from benchmarks.quality.trials import Row

ANOTHER = "Another retraining"


@dataclass(frozen=True)
class Result:
    """Of one scenario and seed."""

    scenario: str
    yardsticks: list[Row]
    rows: list[Row]

    def compute(self, row: Row) -> float:
        return 100 * row["flops"] / self.yardsticks[0]["flops"]

    def gap(self, row: Row) -> float:
        return gap(row, self.yardsticks)


Runs = list[tuple[Result, Row]]


def _by_method(results: Iterable[Result]) -> dict[str, Runs]:
    runs: dict[str, Runs] = {}
    for result in results:
        for row in result.rows:
            runs.setdefault(row["method"], []).append((result, row))
    return runs


def _count(outcomes: Iterable[bool]) -> str:
    seen = list(outcomes)
    return f"{sum(seen)} of {len(seen)}"


def summary(results: Sequence[Result]) -> str:
    methods = _by_method(results)
    ours = {id(result): result.gap(row) for result, row in methods["auto"]}
    lines = [
        [
            name,
            f"{mean(result.gap(row) for result, row in runs):.1f}",
            f"{mean(ours[id(result)] for result, _ in runs):.1f}",
            _count(lands(row, result.yardsticks) for result, row in runs),
            f"{median(result.compute(row) for result, row in runs):.1f}%",
        ]
        for name, runs in methods.items()
    ]
    header = ["", "Gap", "`auto`'s gap on the same requests", "Lands", "Compute"]
    return table(header, sorted(lines, key=lambda line: float(line[1])))


def _papers_columns(results: Sequence[Result]) -> str:
    def line(name: str, runs: Runs, spreads: bool = False) -> list[str]:
        def cell(column: str) -> str:
            if column not in runs[0][1]:
                return ""
            value = f"{mean(row[column] for _, row in runs):.1f}"
            seeds = ([row[column] for row in result.yardsticks] for result in results)
            return f"{value} ({mean(max(v) - min(v) for v in seeds):.1f})" if spreads else value

        return [
            name,
            *map(cell, COLUMNS),
            "" if spreads else f"{mean(result.gap(row) for result, row in runs):.1f}",
            f"{mean(row['seconds'] for _, row in runs):.1f}",
            f"{mean(row['flops'] for _, row in runs) / 1e9:.1f}",
            f"{mean(row['exchanges'] for _, row in runs):.0f}",
        ]

    retrained = [(result, row) for result in results for row in result.yardsticks]
    lines = [line("Retraining (range)", retrained, spreads=True)]
    lines += [line(name, runs) for name, runs in _by_method(results).items()]
    costs = ["Seconds", "GFLOPs", "Exchanges"]
    return table(["", *COLUMNS.values(), "Gap", *costs], lines)


def by_scenario(results: Sequence[Result]) -> str:
    names = dict.fromkeys(result.scenario for result in results)
    return "\n".join(
        f"### {name}\n\n{_papers_columns([r for r in results if r.scenario == name])}"
        for name in names
    )


def write(results: Sequence[Result], variants: Sequence[Result]) -> None:
    write_block(DOCS / "benchmarks.md", "rivals", summary(results))
    ablations = f"### {variants[0].scenario}: ablations\n\n{_papers_columns(variants)}"
    write_block(DOCS / "benchmark-tables.md", "rivals", f"{by_scenario(results)}\n{ablations}")

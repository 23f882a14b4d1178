"""The quality benchmark's tables and plots."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, median

from benchmarks.documents import DOCS, table, write_block
from benchmarks.quality.measures import COLUMNS, TOLERANCES, gap, is_close, lands
from benchmarks.quality.trials import Row

ANOTHER = "Another retraining"
LONG_ROUNDS = 100


@dataclass(frozen=True)
class Result:
    """Of one scenario and seed."""

    scenario: str
    rounds: int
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


def landing(results: Sequence[Result]) -> str:
    methods = _by_method(results)

    def counts(runs: Runs) -> list[str]:
        return [
            *(
                _count(is_close(name, row[name], r.yardsticks) for r, row in runs if name in row)
                for name in TOLERANCES
            ),
            _count(lands(row, r.yardsticks) for r, row in runs),
            _count(
                is_close("backdoor", row["later"]["backdoor"], r.yardsticks)
                for r, row in runs
                if "backdoor" in row
            ),
        ]

    header = ["", *(COLUMNS[name] for name in TOLERANCES), "All", "Backdoor, five rounds on"]
    return table(header, ([name, *counts(methods[name])] for name in ("auto", ANOTHER)))


def cost(results: Sequence[Result]) -> str:
    lengths: dict[str, Runs] = {}
    for result, row in _by_method(results)["auto"]:
        name = f"{LONG_ROUNDS}" if result.rounds >= LONG_ROUNDS else "20 to 30"
        lengths.setdefault(name, []).append((result, row))
    lines = []
    for name, runs in lengths.items():
        compute = [result.compute(row) for result, row in runs]
        exchanges = median(row["exchanges"] / r.yardsticks[0]["exchanges"] for r, row in runs)
        seconds = median(100 * row["seconds"] / r.yardsticks[0]["seconds"] for r, row in runs)
        lines.append(
            [
                name,
                f"{median(compute):.1f}% ({min(compute):.1f} to {max(compute):.1f})",
                f"{seconds:.1f}%",
                f"{exchanges:.1f} times",
                _count("retrain" in row["steps"] for _, row in runs),
            ]
        )
    return table(["Rounds", "Compute", "Time", "Exchanges", "Fell back to `retrain`"], lines)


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


def plot(results: Sequence[Result], variants: Sequence[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(11, 4), layout="constrained")
    gaps, sweep = figure.subplots(1, 2)
    methods = _by_method(results)
    order = sorted(methods, key=lambda name: -mean(r.gap(row) for r, row in methods[name]))
    for name in order:
        each = [result.gap(row) for result, row in methods[name]]
        gaps.barh(name, mean(each), color="#2b6cb0" if name == "auto" else "#cbd5e0")
        gaps.plot(each, [name] * len(each), "k.", markersize=3)
    gaps.set(title="Gap to retraining: the mean, and each request", xlabel="Points")
    swept = {runs[0][1].get("alpha"): runs for runs in _by_method(variants).values()}
    del swept[None]
    for column in TOLERANCES:
        values = [mean(row[column] for _, row in runs) for runs in swept.values()]
        [drawn] = sweep.plot(list(swept), values, "o-", label=COLUMNS[column])
        retrained = mean(row[column] for result in variants for row in result.yardsticks)
        sweep.axhline(retrained, color=drawn.get_color(), linestyle=":")
    sweep.set(title="ConDa by α (dotted: retraining)", xlabel="α", ylabel="Percent")
    sweep.legend()
    figure.savefig(path, dpi=90)


def write(preset: str, results: Sequence[Result], variants: Sequence[Result]) -> None:
    picture = f"quality-{preset}.png"
    plot(results, variants, DOCS / picture)
    overview = [
        summary(results),
        f"![Each method's gap to retraining, and ConDa by α]({picture})\n",
        "How often each measure lands:\n",
        landing(results),
        "What `auto` costs against retraining, as medians:\n",
        cost(results),
    ]
    write_block(DOCS / "benchmarks.md", preset, "\n".join(overview))
    ablations = f"### {variants[0].scenario}: ablations and α\n\n{_papers_columns(variants)}"
    write_block(DOCS / "benchmark-tables.md", preset, f"{by_scenario(results)}\n{ablations}")

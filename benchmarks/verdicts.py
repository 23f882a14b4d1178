"""The quality benchmark's requests as a worker runs them: `auto`, its audit and its verdict."""

import argparse
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.documents import DOCS, table, write_block
from benchmarks.federations import Case, cached
from benchmarks.settings import PRESETS
from fedforget.ml.federation.context import Meter
from fedforget.ml.unlearning import Unlearning, method_for
from fedforget.protocol.parameters import AutoParameters
from fedforget.protocol.scope import Scope

Row = dict[str, Any]


def measure(case: Case, scenario: str) -> Row:
    """Requests in a row each start from the one before, and the worst verdict counts."""
    weights, erased, parameters = case.trained["weights"], Scope(), AutoParameters()
    runs, flops, retraining = [], 0, 0
    for request in case.requests(scenario):
        job, audit_job = case.job(request, erased | request)
        job = replace(job, _original=weights, follows_an_erasure=bool(erased))
        meter = Meter(job.federation)
        runs.append(Unlearning(job, parameters, audit_job.holdout, {}).run(method_for(parameters)))
        weights, erased = runs[-1].weights, erased | request
        flops, retraining = flops + meter.read().flops, retraining + case.retraining_flops(erased)
    audit = sum(run.audit_cost.flops for run in runs)
    verdicts = {run.findings.verdict for run in runs}
    return {
        "verdict": next(v for v in ("failed", "inconclusive", "passed") if v in verdicts),
        "explained": any(run.findings.utility.outcome == "explained" for run in runs),
        "method": 100 * (flops - audit) / retraining,
        "audit": 100 * audit / retraining,
        "reasons": [reason for run in runs for reason in run.findings.reasons],
    }


def page(rows: dict[str, list[Row]]) -> str:
    def verdict(row: Row) -> str:
        return row["verdict"] + (", loss explained" if row["explained"] else "")

    def each(own: list[Row], column: str) -> str:
        return "; ".join(f"{row[column]:.0f}%" for row in own)

    lines = [
        [name, "; ".join(map(verdict, own)), each(own, "method"), each(own, "audit")]
        for name, own in rows.items()
    ]
    every = [row for own in rows.values() for row in own]
    passed = sum(row["verdict"] == "passed" for row in every)
    medians = (f"{median(row[c] for row in every):.1f}%" for c in ("method", "audit"))
    lines.append(["All; medians", f"{passed} of {len(every)} passed", *medians])
    return table(["", "Verdicts", "The method's compute", "The audit's"], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--cache-dir", type=Path, default=Path(".benchmark-cache"))
    parser.add_argument("--only", nargs="+", help="such as fashion/class. Writes no docs")
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows: dict[str, list[Row]] = {}
    for name in options.only or PRESETS["cpu"]:
        setting, scenario = name.split("/")
        for seed in options.seeds:
            case = Case(setting, seed, options.data_dir, options.cache_dir)
            row = cached(case.folder / scenario / "verdict.pt", partial(measure, case, scenario))
            print(name, seed, row, flush=True)
            rows.setdefault(name, []).append(row)
    if not options.only:
        write_block(DOCS / "benchmarks.md", "verdicts", page(rows))


if __name__ == "__main__":
    main()

"""The audit on trial: placebos must not pass, and honestly retrained models should."""

import argparse
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.documents import table
from benchmarks.federations import Case, cached
from benchmarks.placebos import placebos
from fedforget.ml.audit.rules import PROOFS
from fedforget.ml.audit.run import audit
from fedforget.ml.federation.context import Meter

COMMON = ["poisoned-client", "poisoned-records", "clean-client"]
FAINT = ["clean-records", "one-record"]
SEEDS = (9, 10, 11, 12, 13)
CASES = {
    "digits": (SEEDS, [*COMMON, "class", *FAINT]),
    "digits-batchnorm": (SEEDS, [*COMMON, "class", *FAINT]),
    "breast-cancer": (SEEDS, [*COMMON, *FAINT]),
}
VERDICTS = ["passed", "inconclusive", "failed"]

Row = dict[str, Any]


def measure(case: Case, scenario: str) -> list[Row]:
    """No probe set is given, and the retrained model is audited as one made elsewhere."""
    job = case.job(case.scope(scenario))[1]
    one_round = case.round_flops
    rows = []
    retrained = case.retraining(scenario, 0)["weights"]
    for name, weights in [("retrained", retrained), *placebos(job)]:
        meter = Meter(job.federation)
        findings = audit(job, weights, {})
        rows.append(
            {
                "candidate": name,
                "verdict": findings.verdict,
                "signal": any(
                    check.scores["original"].low > check.rule.found_above
                    for check in findings.checks
                    if check.test in PROOFS and check.rule
                ),
                "rounds": meter.read().flops / one_round,
            }
        )
    return rows


def every_row(settings: list[str], data_dir: Path, cache_dir: Path) -> Iterator[Row]:
    for setting in settings:
        seeds, scenarios = CASES[setting]
        for case in (Case(setting, seed, data_dir, cache_dir) for seed in seeds):
            for scenario in scenarios:
                path = case.folder / scenario / "audit.pt"
                for row in cached(path, partial(measure, case, scenario)):
                    yield {**row, "scenario": scenario, "signal": "yes" if row["signal"] else "no"}


def tally(rows: list[Row], columns: dict[str, str]) -> str:
    groups: dict[tuple[str, ...], Counter[str]] = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in columns), Counter())[row["verdict"]] += 1
    lines = ([*key, *(counts[verdict] for verdict in VERDICTS)] for key, counts in groups.items())
    return table([*columns.values(), *VERDICTS], lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, required=True)
    parser.add_argument("--cache-dir", type=Path, default=Path(".benchmark-cache"))
    parser.add_argument("--only", nargs="+", choices=CASES)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    rows = list(every_row(options.only or list(CASES), options.data_dir, options.cache_dir))
    retrained = [row for row in rows if row["candidate"] == "retrained"]
    parts = [
        tally([row for row in rows if row not in retrained], {"candidate": "Placebo"}),
        "Models retrained independently, and audited as if made elsewhere:\n",
        tally(retrained, {"scenario": "Retrained without", "signal": "Signal in the original"}),
        f"The dearest audit cost {max(row['rounds'] for row in rows):.2f} rounds of training.\n",
    ]
    print(*parts, sep="\n")


if __name__ == "__main__":
    main()

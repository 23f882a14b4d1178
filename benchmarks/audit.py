"""The audit on trial: placebos must not pass, and honestly retrained models should."""

from collections import Counter
from dataclasses import asdict

from benchmarks import runner
from benchmarks.federations import Case
from benchmarks.placebos import placebos
from fedforget.ml.audit.rules import PROOFS
from fedforget.ml.audit.run import audit
from fedforget.ml.job import Meter

SETTINGS = ["fashion-mnist", "cifar10", "digits", "digits-batchnorm", "breast-cancer"]
SCENARIOS = [
    *["poisoned-client", "poisoned-records", "class"],
    *["clean-client", "clean-records", "one-record"],
]
VERDICTS = ["passed", "inconclusive", "failed"]


def measure(case: Case, scenario: str) -> list[runner.Row]:
    """No probe set is given, and the retrained model is audited as one made elsewhere."""
    job = case.job(scenario)[1]
    one_round = case.round_flops
    rows = []
    for name, weights in [("retrained", case.retrained(scenario)), *placebos(job)]:
        meter = Meter(job.federation)
        findings = audit(job, weights, {}, exact=False)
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
                "backdoor": case.backdoor_success(weights),
                "checks": [asdict(check) for check in findings.checks],
                "utility": findings.utility and asdict(findings.utility),
            }
        )
    return rows


def tally(rows: list[runner.Row]) -> list[int]:
    counts = Counter(row["verdict"] for row in rows)
    return [counts[verdict] for verdict in VERDICTS]


def main() -> None:
    rows = list(runner.rows(runner.options(__doc__, SETTINGS, SCENARIOS), "audit", measure))
    retrained = [row for row in rows if row["candidate"] == "retrained"]
    fakes = runner.grouped((row for row in rows if row not in retrained), "candidate")
    runner.print_table(["Placebo", *VERDICTS], ([*key, *tally(g)] for key, g in fakes.items()))
    runner.print_table(
        ["Retrained without", "Signal in the original", *VERDICTS],
        (
            [scenario, "yes" if signal else "no", *tally(group)]
            for (scenario, signal), group in runner.grouped(retrained, "scenario", "signal").items()
        ),
    )
    print(f"The dearest audit cost {max(row['rounds'] for row in rows):.2f} rounds of training.")


if __name__ == "__main__":
    main()

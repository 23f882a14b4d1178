"""Each method with its defaults, beside retraining."""

from collections.abc import Callable, Iterator
from statistics import mean

import torch

from benchmarks import runner
from benchmarks.federations import Case
from fedforget.ml.audit.classes import output_auc
from fedforget.ml.audit.run import audit
from fedforget.ml.job import Job, MemoryShelf, Meter, Outcome
from fedforget.ml.methods.auto import auto
from fedforget.ml.methods.conda import conda
from fedforget.ml.methods.fedcare import fedcare
from fedforget.ml.methods.recovery import recover
from fedforget.protocol.parameters import AutoParameters, CondaParameters, FedcareParameters

SETTINGS = ["fashion-mnist", "cifar10"]
SCENARIOS = ["poisoned-client", "poisoned-records", "class"]


def methods(job: Job) -> Iterator[tuple[str, Callable[[], Outcome]]]:
    if job.history:
        yield "conda", lambda: conda(job, CondaParameters())
    yield "fedcare", lambda: fedcare(job, FedcareParameters())
    yield "auto", lambda: auto(job, AutoParameters())


def measure(case: Case, scenario: str) -> list[runner.Row]:
    job, audit_job = case.job(scenario, MemoryShelf())
    scope = case.scope(scenario)

    def quality(weights: dict[str, torch.Tensor]) -> runner.Row:
        row = {"test": case.accuracy(weights, case.test)}
        if scope.classes:
            logits, labels = case.network.logits(weights, case.test), case.test.labels
            row["forgotten"] = case.accuracy(weights, case.test[labels == case.leaving_class])
            row["signal"] = 100 * output_auc(logits, labels, case.leaving_class).value
        else:
            site = job.federation.sites[case.poisoner]
            forgotten = site.records[site.selected(scope.at(case.poisoner))]
            row["forgotten"] = case.accuracy(weights, forgotten)
            row["signal"] = case.backdoor_success(weights)
        return row

    retrained = case.retrained(scenario)
    # Head recovery lifts any model's accuracy, so FedCARE is compared with this too.
    recovered = recover(job, retrained, FedcareParameters().recovery_rounds, filter_rollback=False)
    rows = [
        {"method": "original", **quality(job.original)},
        {"method": "retrained", **quality(retrained)},
        {"method": "retrained, head recovered", **quality(recovered)},
    ]
    held = sum(map(len, case.clients.values()))
    kept = sum(map(len, case.retained(scenario).values()))
    retraining_flops = case.setting.rounds * case.round_flops * kept / held
    for name, run in methods(job):
        meter = Meter(job.federation)
        outcome = run()
        cost = meter.read()
        verdict = audit(audit_job, outcome.weights, {}, exact=outcome.exact).verdict
        rows.append(
            {
                "method": name,
                **quality(outcome.weights),
                "compute": 100 * cost.flops / retraining_flops,
                "exchanges": cost.exchanges,
                "verdict": verdict,
            }
        )
    return rows


def main() -> None:
    rows = runner.rows(runner.options(__doc__, SETTINGS, SCENARIOS), "methods", measure)
    for (setting, scenario), table in runner.grouped(rows, "setting", "scenario").items():
        print(f"{setting}, {scenario}\n")
        signal = "Output AUC" if scenario == "class" else "Backdoor"
        header = ["", "Test", "Forgotten data", signal, "Compute", "Exchanges", "Verdicts"]
        runner.print_table(header, map(_line, runner.grouped(table, "method").values()))


def _line(seeds: list[runner.Row]) -> list[str]:
    """A figure for each seed; costs as a mean."""
    line = [seeds[0]["method"]]
    line += [" / ".join(f"{row[k]:.1f}" for row in seeds) for k in ("test", "forgotten", "signal")]
    if "verdict" not in seeds[0]:
        return [*line, "", "", ""]
    compute, exchanges = (mean(row[k] for row in seeds) for k in ("compute", "exchanges"))
    verdicts = " / ".join(row["verdict"] for row in seeds)
    return [*line, f"{compute:.1f}%", f"{exchanges:.0f}", verdicts]


if __name__ == "__main__":
    main()

"""`auto` on well-trained models, as a worker runs it with its audit, beside retrainings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from statistics import mean

from benchmarks import trials
from benchmarks.baselines import Row, original, retrained, scores
from benchmarks.documents import DOCS, table, write_block
from benchmarks.federations import Case
from benchmarks.trials import Trial
from fedforget.ml.federation.context import Meter
from fedforget.ml.unlearning import Unlearning, method_for
from fedforget.protocol.parameters import AutoParameters

SEEDS, RETRAININGS = (1,), 3
CLIENT, CLEAN = "poisoned-client", "clean-client"


@dataclass(frozen=True)
class Request:
    setting: str
    scenario: str
    target: str  # the most compute, in percent of a retraining's
    sites: str = "hosted"

    def trial(self, seed: int) -> Trial:
        return Trial(erased, self.setting, seed, (self.scenario, self.sites))

    def baselines(self, seed: int) -> list[Trial]:
        """Without the client, it is all one whether it had joined late."""
        setting = self.setting.removesuffix("-late")
        return [Trial(retrained, setting, seed, (self.scenario, n)) for n in range(RETRAININGS)]


REQUESTS = [
    Request("cifar", CLIENT, "12"),
    Request("cifar", "class", "12"),
    Request("cifar", "people", "12"),
    Request("cifar", CLIENT, "24", "remote"),
    Request("cifar-late", CLIENT, "5"),
    Request("cifar-long", CLIENT, "3"),
    Request("fine-tuned", CLIENT, "28"),
    Request("frozen", CLIENT, "1.2 passes"),
    Request("lora", CLEAN, "28"),
    Request("table", "people", "12"),
]


def erased(case: Case, scenario: str, sites: str) -> Row:
    scope, parameters = case.scope(scenario), AutoParameters()
    job, audit_job = case.job(scope, remote=sites == "remote")
    meter = Meter(job.federation)
    done = Unlearning(job, parameters, audit_job.holdout, {}).run(method_for(parameters))
    whole, audit = meter.read(), done.audit_cost
    flops, records = whole.flops - audit.flops, sum(job.federation.retained_sizes.values())
    return scores(case, done.weights, scope) | {
        "verdict": done.findings.verdict,
        "reasons": done.findings.reasons,
        "steps": done.unlearned.steps,
        "share": 100 * flops / case.retraining_flops(scope),
        "passes": flops / case.network.forward_flops / records,
        "audit": 100 * audit.flops / flops,
        "exchanges": whole.exchanges - audit.exchanges,
        "seconds": whole.seconds,
    }


def every_trial() -> Iterator[Trial]:
    for seed in SEEDS:
        yield from (Trial(original, request.setting, seed) for request in REQUESTS)
        yield from (trial for request in REQUESTS for trial in request.baselines(seed))
        yield from (request.trial(seed) for request in REQUESTS)


def _line(request: Request, row: Row, retrainings: list[Row]) -> list[str]:
    quality = [each["quality"] for each in retrainings]
    by_class = list(zip(*(each["recalls"] for each in retrainings), strict=True))
    worst = max(mean(theirs) - own for own, theirs in zip(row["recalls"], by_class, strict=True))
    cost = f"{row['passes']:.2f} passes" if "passes" in request.target else f"{row['share']:.1f}"
    return [
        f"`{request.setting}`, {request.scenario}, {request.sites}",
        f"{mean(quality):.1f} ({min(quality):.1f} to {max(quality):.1f})",
        f"{row['quality']:.1f}",
        f"{worst:.1f} ({max(max(theirs) - min(theirs) for theirs in by_class):.1f})",
        f"{cost} ({request.target})",
        f"{row['audit']:.0f}",
        row["exchanges"],
        row["verdict"],
    ]


def page(results: Mapping[Trial, Row]) -> str:
    header = ["Request", "Retrained", "`auto`", "Worst class", "Compute (target)", "Audit"]
    lines = [
        _line(request, results[request.trial(seed)], [results[t] for t in request.baselines(seed)])
        for seed in SEEDS
        for request in REQUESTS
        if request.trial(seed) in results
    ]
    return table([*header, "Exchanges", "Verdict"], lines)


def main() -> None:
    options = trials.parser_for(__doc__).parse_args()
    text = page(trials.run(every_trial(), options))
    print(text) if options.only else write_block(DOCS / "benchmarks.md", "exact", text)


if __name__ == "__main__":
    main()

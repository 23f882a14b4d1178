"""`auto` on well-trained models, as a worker runs it with its audit, beside retrainings."""

from collections.abc import Iterator, Mapping, Sequence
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

SEED = 1
CLIENT, CLEAN = "poisoned-client", "clean-client"


@dataclass(frozen=True)
class Request:
    setting: str
    scenario: str
    target: str  # the most compute, in percent of a retraining's
    sites: str = "hosted"
    retrainings: int = 3

    @property
    def trial(self) -> Trial:
        return Trial(erased, self.setting, SEED, (self.scenario, self.sites))

    @property
    def baselines(self) -> list[Trial]:
        """Without the client, it is all one whether it had joined late."""
        setting = self.setting.removesuffix("-late")
        return [
            Trial(retrained, setting, SEED, (self.scenario, n)) for n in range(self.retrainings)
        ]


REQUESTS = [
    Request("cifar", CLIENT, "12", retrainings=1),
    Request("cifar", CLIENT, "24", "remote", retrainings=1),
    Request("fashion-batchnorm", CLIENT, "12", retrainings=2),
    Request("fashion-batchnorm", CLIENT, "24", "remote", retrainings=2),
    Request("fashion-batchnorm", "class", "12", retrainings=2),
    Request("fashion-batchnorm-late", CLIENT, "5", retrainings=2),
    Request("table", "people", "12"),
    Request("table-long", "people", "3", retrainings=2),
    Request("frozen", CLIENT, "1.2 passes"),
    Request("fine-tuned", CLIENT, "28"),
    Request("lora", CLEAN, "28"),
    Request("cifar-long", CLIENT, "3"),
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


def every_trial(requests: Sequence[Request]) -> Iterator[Trial]:
    yield from (Trial(original, request.setting, SEED) for request in requests)
    yield from (trial for request in requests for trial in request.baselines)
    yield from (request.trial for request in requests)


def _line(request: Request, row: Row, retrainings: list[Row]) -> list[str]:
    by_class = list(zip(*(each["recalls"] for each in retrainings), strict=True))
    worst = max(mean(theirs) - own for own, theirs in zip(row["recalls"], by_class, strict=True))
    spread = max(max(theirs) - min(theirs) for theirs in by_class)
    cost = f"{row['passes']:.2f} passes" if "passes" in request.target else f"{row['share']:.1f}"
    return [
        f"`{request.setting}`, {request.scenario}, {request.sites}",
        ", ".join(f"{each['quality']:.1f}" for each in retrainings),
        f"{row['quality']:.1f}",
        f"{worst:.1f}" + (f" ({spread:.1f})" if len(retrainings) > 1 else ""),
        f"{cost} ({request.target})",
        f"{row['audit']:.0f}",
        row["exchanges"],
        row["verdict"],
    ]


def page(requests: Sequence[Request], results: Mapping[Trial, Row]) -> str:
    header = ["Request", "Retrained", "`auto`", "Worst class", "Compute (target)", "Audit"]
    lines = [
        _line(request, results[request.trial], [results[trial] for trial in request.baselines])
        for request in requests
        if request.trial in results
    ]
    return table([*header, "Exchanges", "Verdict"], lines)


def main() -> None:
    results = trials.run(every_trial(REQUESTS), trials.parser_for(__doc__).parse_args())
    write_block(DOCS / "benchmarks.md", "exact", page(REQUESTS, results))


if __name__ == "__main__":
    main()

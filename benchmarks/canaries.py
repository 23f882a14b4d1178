"""Whether canaries let the audit test a clean client, and what they cost the federation."""

from collections import Counter
from collections.abc import Iterator, Mapping
from statistics import mean

from benchmarks import trials
from benchmarks.baselines import Row, original
from benchmarks.documents import DOCS, table, write_block
from benchmarks.federations import ID_KEY, Case
from benchmarks.trials import Trial
from fedforget.ml.audit.run import audit
from fedforget.ml.federation.sites.ascent import ascend
from fedforget.ml.models import canaries
from fedforget.ml.models.weights import Weights, between
from fedforget.protocol.orders import Ascend
from fedforget.protocol.scope import Selection

CLEAN = "clean-client"
RUNS = {"digits": range(1, 7)}
DEPTHS = (0.2, 0.35, 0.5, 0.7, 1.0)
VERDICTS = ("passed", "inconclusive", "failed")


def _aimed_at_the_canaries(case: Case) -> Weights:
    nothing = Selection()
    order = Ascend(
        exclude=nothing,
        forget=nothing,
        spare=nothing,
        seed=0,
        generator_norm="group",
        project=True,
        protect_retained=True,
        loss="margin",
        steps=None,
        step_size=None,
    )
    own = canaries.planted(case.network, ID_KEY, case.clean_client, frozenset())
    return ascend(case.network, order, {"model": case.trained["weights"]}, own, case.holdout)[0]


def with_canaries(case: Case) -> list[Row]:
    job, untouched = case.job(case.scope(CLEAN))[1], case.trained["weights"]
    aimed = _aimed_at_the_canaries(case)
    candidates = [
        ("An honest retraining", case.retraining(CLEAN, 0)["weights"]),
        ("The untouched model", untouched),
        *(("An edit aimed at the canaries", between(untouched, aimed, depth)) for depth in DEPTHS),
    ]
    rows = []
    for kind, weights in candidates:
        found = audit(job, weights, {})
        aucs = [
            {n: e.value for n, e in c.scores.items()} for c in found.checks if c.test == "canaries"
        ]
        rows.append(
            {"kind": kind, "verdict": found.verdict, "reasons": found.reasons, "aucs": aucs}
        )
    return rows


def _cases(kind: str) -> list[tuple[str, int]]:
    return [(f"{setting}-{kind}", seed) for setting, seeds in RUNS.items() for seed in seeds]


def every_trial() -> Iterator[Trial]:
    yield from (Trial(with_canaries, *case) for case in _cases("canaries"))
    yield from (Trial(original, *case) for case in _cases("clean") + _cases("canaries"))


def page(results: Mapping[Trial, Row]) -> str:
    groups: dict[str, Counter[str]] = {}
    for case in _cases("canaries"):
        for row in results[Trial(with_canaries, *case)]:
            groups.setdefault(row["kind"], Counter())[row["verdict"]] += 1
    losses = [
        results[Trial(original, *clean)]["quality"] - results[Trial(original, *marked)]["quality"]
        for clean, marked in zip(_cases("clean"), _cases("canaries"), strict=True)
    ]
    lines = ([kind, *(counts[v] for v in VERDICTS)] for kind, counts in groups.items())
    return (
        f"{table(['', *VERDICTS], lines)}\nWith canaries at every site, accuracy fell by "
        f"{mean(losses):.2f} points on average ({min(losses):.1f} to {max(losses):.1f}).\n"
    )


def main() -> None:
    text = page(trials.run(every_trial(), trials.parser_for(__doc__).parse_args()))
    write_block(DOCS / "benchmarks.md", "canaries", text)


if __name__ == "__main__":
    main()

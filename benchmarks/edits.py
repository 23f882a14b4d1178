"""FedCARE and ConDa on a poisoned client, and the audit on edits that only half worked."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from statistics import mean

from benchmarks import trials
from benchmarks.baselines import Row, original, retrained, scores
from benchmarks.documents import DOCS, table, write_block
from benchmarks.federations import Case
from benchmarks.settings import SETTINGS
from benchmarks.trials import Trial
from fedforget.ml.audit.rules import PROOFS
from fedforget.ml.audit.run import audit
from fedforget.ml.federation.context import JobContext, Meter
from fedforget.ml.federation.rounds import RecordedRound
from fedforget.ml.methods.conda import conda
from fedforget.ml.methods.fedcare import fedcare
from fedforget.ml.models.weights import Weights, between
from fedforget.ml.unlearning import Unlearning, method_for
from fedforget.protocol.findings import Findings
from fedforget.protocol.parameters import PARAMETERS, CondaParameters, FedcareParameters

CLIENT, METHODS = "poisoned-client", {"fedcare": "FedCARE", "conda": "ConDa"}
AUDITED = [
    ("fashion-batchnorm", 1),
    *[("digits", seed) for seed in (1, 2, 3)],
    *[("digits-centre", seed) for seed in (4, 5, 6)],
    ("digits-stripes", 7),
    *[("breast-cancer", seed) for seed in (1, 2, 3)],
]
EDITED = [
    *[("cifar", 1), ("fashion-batchnorm", 1), ("digits", 1), ("digits", 3), ("digits-centre", 5)],
    *[("digits-stripes", 7), ("digits-stripes", 9), ("breast-cancer", 1)],
]
RETRAININGS, LATER_ROUNDS = 2, 5
ACCURACY_SLACK, BACKDOOR_SLACK = 2, 5
DEPTHS = (0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.5, 0.6, 0.8, 1.0)
ASCENT_STEPS = (5, 10, 20, 40)
ALPHAS = (0.5, 0.6, 0.7, 0.8)
VERDICTS = ("passed", "inconclusive", "failed")

Cases = Sequence[tuple[str, int]]


def edited(case: Case, method: str) -> Row:
    scope, parameters = case.scope(CLIENT), PARAMETERS[method]()
    job, audit_job = case.job(scope)
    meter = Meter(job.federation)
    done = Unlearning(job, parameters, audit_job.holdout, {}).run(method_for(parameters))
    rounds = (meter.read().flops - done.audit_cost.flops) / case.round_flops
    return scores(case, done.weights, scope) | {
        "later": case.backdoor_success(_trained_on(case, job, done.weights)),
        "rounds": rounds,
        "verdict": done.findings.verdict,
    }


def _trained_on(case: Case, job: JobContext, weights: Weights) -> Weights:
    """Five more rounds, as a short run of the operator's schedule from half way."""
    setting = case.setting
    for done in range(LATER_ROUNDS):
        rate = setting.rate(setting.rounds * (LATER_ROUNDS + done) // (2 * LATER_ROUNDS))
        like = RecordedRound(job.federation.schedule[done].clients, rate)
        weights = job.federation.train_round(weights, like, done)
    return weights


def _partial_edits(job: JobContext) -> Iterator[tuple[str, Weights, bool]]:
    """Each method at too little strength, and whether it spared the audit's share."""
    ends = {
        "FedCARE": fedcare(job, FedcareParameters()),
        "ConDa": conda(job, CondaParameters()),
    }
    for name, end in ends.items():
        for depth in DEPTHS:
            weights = between(job.original, end.weights, depth)
            yield f"Part of {name}'s edit", weights, end.spared_a_share
    for steps in ASCENT_STEPS:
        for records in ("chosen", "all"):
            done = fedcare(job, FedcareParameters(steps=steps, records=records))
            yield "FedCARE with few steps", done.weights, done.spared_a_share
    for alpha in ALPHAS:
        for recover in (False, True):
            done = conda(job, CondaParameters(alpha=alpha, recover=recover))
            yield "ConDa with a fixed α", done.weights, False


def _found(case: Case, weights: Weights, findings: Findings) -> Row:
    checks = [check for check in findings.checks if check.test in PROOFS]
    return {
        "backdoor": case.backdoor_success(weights),
        "verdict": findings.verdict,
        "signal": any(c.rule and c.scores["original"].low > c.rule.found_above for c in checks),
        "reasons": findings.reasons,
        "checks": [asdict(replace(check, curve=None)) for check in findings.checks],
    }


def audited(case: Case) -> list[Row]:
    """With no probe set. A retraining is audited as one made elsewhere."""
    job, audit_job = case.job(case.scope(CLIENT))
    judge, rows = partial(audit, audit_job, probes={}), []
    for repeat in range(RETRAININGS):
        weights = case.retraining(CLIENT, repeat)["weights"]
        rows.append({"kind": "retrained", **_found(case, weights, judge(weights))})
    for kind, weights, spared in _partial_edits(job):
        rows.append({"kind": kind, **_found(case, weights, judge(weights, only_spared=spared))})
    return rows


def _baselines(setting: str, seed: int) -> list[Trial]:
    repeats = 1 if setting == "cifar" else RETRAININGS  # each takes half an hour on a core
    return [Trial(retrained, setting, seed, (CLIENT, n)) for n in range(repeats)]


def method_trials(cases: Cases) -> Iterator[Trial]:
    yield from (Trial(original, *case) for case in cases)
    yield from (trial for case in cases for trial in _baselines(*case))
    yield from (Trial(edited, *case, (method,)) for case in cases for method in METHODS)


def methods_page(cases: Cases, results: Mapping[Trial, Row]) -> str:
    def pair(row: Row) -> str:
        return f"{row['quality']:.1f} / {row['backdoor']:.1f}"

    lines, met = [], Counter[str]()
    for case in (case for case in cases if Trial(original, *case) in results):
        theirs = [results[trial] for trial in _baselines(*case)]
        usual = {name: mean(row[name] for row in theirs) for name in ("quality", "backdoor")}
        most = max(usual["backdoor"] + BACKDOOR_SLACK, *(row["backdoor"] for row in theirs))
        lines.append(
            [f"`{case[0]}`, {case[1]}", pair(results[Trial(original, *case)]), pair(usual)]
        )
        for method, name in METHODS.items():
            row = results[Trial(edited, *case, (method,))]
            ends_well = (
                row["quality"] >= usual["quality"] - ACCURACY_SLACK and row["backdoor"] <= most
            )
            met[name] += ends_well
            met[f"{name} later"] += ends_well and row["later"] <= most
            lines[-1] += [
                f"{pair(row)} / {row['later']:.1f}, {row['verdict']}",
                f"{row['rounds']:.1f}",
            ]
    header = ["Setting, seed", "Original", "Retrained", "FedCARE", "Rounds", "ConDa", "Rounds"]
    totals = [
        f"{met[n]} of {len(lines)}; {met[f'{n} later']} five rounds on" for n in METHODS.values()
    ]
    return table(header, [*lines, ["Near retraining", "", "", totals[0], "", totals[1], ""]])


def audit_page(results: Mapping[Trial, Row]) -> str:
    groups: dict[str, Counter[str]] = {}
    for case in (case for case in AUDITED if Trial(audited, *case) in results):
        rows = results[Trial(audited, *case)]
        most = BACKDOOR_SLACK + max(row["backdoor"] for row in rows if row["kind"] == "retrained")
        model = "well-trained" if SETTINGS[case[0]].has_cosine_schedule else "small"
        for row in rows:
            name = f"Edits whose backdoor {'works' if row['backdoor'] > most else 'is gone'}"
            if row["kind"] == "retrained":
                name = f"Retrainings, with {'a' if row['signal'] else 'no'} signal in the original"
            groups.setdefault(f"{name}; {model} models", Counter())[row["verdict"]] += 1
    lines = ([name, *(groups[name][v] for v in VERDICTS)] for name in sorted(groups))
    return table(["", *VERDICTS], lines)


def main() -> None:
    wanted = [*method_trials(EDITED), *(Trial(audited, *case) for case in AUDITED)]
    results = trials.run(wanted, trials.parser_for(__doc__).parse_args())
    write_block(DOCS / "benchmarks.md", "edits", methods_page(EDITED, results))
    write_block(DOCS / "benchmarks.md", "partial", audit_page(results))


if __name__ == "__main__":
    main()

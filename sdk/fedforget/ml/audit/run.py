"""One audit, from the models that it trains to its findings."""

from collections.abc import Mapping
from functools import partial

from fedforget.ml.audit import rules
from fedforget.ml.audit.evidence import Evidence
from fedforget.ml.audit.short_rounds import train_in_short_rounds
from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.rounds import QuorumError
from fedforget.ml.models.network import derive_seed
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights, is_finite
from fedforget.protocol.findings import Findings, NotRun
from fedforget.protocol.orders import FEWEST_SCORED

# With scoring, these come to less than six rounds.
REFERENCE_ROUNDS = 2.75
RELAPSE_ROUNDS = 2
LEAST_HOLDOUT, MOST_HOLDOUT, HOLDOUT_PER_CLASS = 500, 7000, 100
MOST_LOGITS = 20_000_000  # for each model: calibration holds a few tables of this size

NEVER_RUN = [
    NotRun("shadow-model attacks, such as LiRA", "They need many retrained models."),
    NotRun("model inversion and data extraction", "The audit has no such test."),
    NotRun("attribute inference", "The audit has no such test."),
    NotRun("attacks that compare original and result", "A purge is the defence against them."),
]


def audit(
    job: JobContext, result: Weights, probes: Mapping[str, Records], *, exact: bool
) -> Findings:
    """`exact` says that the result was trained anew, which is evidence in itself."""
    models = {"original": job.original, "result": result}
    holdout = _enough_of_the_holdout(job)
    if holdout is not None and (probes or _has_something_to_test(job)):
        models |= _reference_and_relapse(job, result, exact)
    job.report("auditing: scoring", 0)
    evidence = Evidence(job, models, holdout)
    evidence.test_records()
    for label in sorted(job.federation.forget.classes):
        evidence.test_class(label)
    for name, probe in probes.items():
        evidence.test_probe(name, probe)
    if exact:
        evidence.checks = list(map(rules.without_need_of_relapse, evidence.checks))
    accuracy = evidence.accuracy()
    kept = evidence.utility(accuracy)
    verdict, reasons = rules.decide(evidence.checks, evidence.subjects, kept, exact=exact)
    not_run = [
        NotRun("membership and class tests, in full", why)
        for why in dict.fromkeys(filter(None, evidence.subjects.values()))
    ]
    if "relapsed" not in models:
        why = "Weights that never saw the data have nothing to regain."
        not_run.append(NotRun("relapse", why if exact else "There was no test to repeat after it."))
    if not probes:
        not_run.append(NotRun("backdoor probes", "None was uploaded."))
    return Findings(verdict, reasons, kept, evidence.checks, accuracy, not_run + NEVER_RUN)


def _enough_of_the_holdout(job: JobContext) -> Records | None:
    if job.holdout is None:
        return None
    affordable = min(job.federation.round_examples / 2 or MOST_HOLDOUT, MOST_HOLDOUT)
    classes = job.network.spec.num_classes
    wanted = max(affordable, HOLDOUT_PER_CLASS * classes, LEAST_HOLDOUT)
    return job.holdout[: int(min(wanted, MOST_LOGITS / classes))]


def _has_something_to_test(job: JobContext) -> bool:
    counts = (sum(census.forgotten_by_class) for census in job.federation.census.values())
    return bool(job.federation.forget.classes) or max(counts, default=0) >= FEWEST_SCORED


def _reference_and_relapse(job: JobContext, result: Weights, exact: bool) -> dict[str, Weights]:
    """A model that never saw the data, and the result after a little ordinary training."""
    federation, seed = job.federation, derive_seed(job.seed, "audit")
    if not federation.census or not federation.has_quorum:
        return {}

    def train_reference() -> Weights:
        report = partial(job.report, "auditing: training a reference")
        start = job.untrained("audit")
        return train_in_short_rounds(federation, start, REFERENCE_ROUNDS, seed, report)

    try:
        models = {"reference": job.kept("reference", str(seed), train_reference)}
        for done in range(0 if exact else RELAPSE_ROUNDS):
            job.report("auditing: training on", done / RELAPSE_ROUNDS)
            like = federation.late_round(done)
            weights = models.get("relapsed", result)
            models["relapsed"] = federation.train_round(weights, like, derive_seed(seed, done))
    except QuorumError:
        return {}
    # Training that diverged shows nothing, and must not be read as a clean score.
    return {name: weights for name, weights in models.items() if is_finite(weights)}

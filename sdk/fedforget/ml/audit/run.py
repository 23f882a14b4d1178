"""One audit, from the models that it trains to its findings."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fedforget.ml.audit import assumptions, canaries, rules, verdict
from fedforget.ml.audit.evidence import Evidence
from fedforget.ml.audit.quality import Yardstick
from fedforget.ml.audit.reference import train_reference
from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.ledger import Ledger
from fedforget.ml.federation.replies import DivergedError
from fedforget.ml.federation.rounds import Federation, QuorumError
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.protocol.assumptions import CLEAN_START, MODEL_CODE
from fedforget.protocol.findings import ACCURACY, Assumption, Check, Findings, NotRun
from fedforget.protocol.orders import FEWEST_SCORED
from fedforget.protocol.parameters import TOLERANCE
from fedforget.protocol.provenance import exposure

# Shares of the registered rate. Where training cooled down, a backdoor comes back only as it cools.
RELAPSE_RATES, COOLING_RELAPSE_RATES = (1.0, 1.0), (0.5, 0.15)
LEAST_HOLDOUT, MOST_HOLDOUT, HOLDOUT_PER_CLASS = 500, 7000, 100
MOST_LOGITS = 20_000_000  # for each model: calibration holds a few tables of this size

NEVER_RUN = [
    NotRun("shadow-model attacks, such as LiRA", "They need many retrained models."),
    NotRun("model inversion and data extraction", "The audit has no such test."),
    NotRun("attribute inference", "The audit has no such test."),
    NotRun("attacks that compare original and result", "A purge is the defence against them."),
]


def audit(
    job: JobContext,
    result: Weights,
    probes: Mapping[str, Records],
    ledger: Ledger | None = None,
    *,
    given: Sequence[Assumption] = (),
    tolerance: float = TOLERANCE,
    control: Callable[[], Weights | None] | None = None,
    classes: Sequence[str] = (),
    absent: int | None = None,
    early: Weights | None = None,
    only_spared: bool = False,
) -> Findings:
    """`ledger` is what went into the result. Without one, that may have been anything.

    `given` are the assumptions that only the caller knows of. For `control`, see `Yardstick`.
    `absent` is how many remaining clients the result lacks, if not those that are out of reach.
    `early` are an exact result's weights after a little of its training, which serve as reference.
    `only_spared` tests just the share of a leaving client's records that the edit never saw.
    """
    ledger, federation = ledger or Ledger({"upload"}), job.federation
    provenance = ledger.provenance(job.start.provenance if job.start else ())
    exact = exposure(provenance, federation.forget) == "never"
    holdout = _enough_of_the_holdout(job)
    with federation.aside():
        planted, models = canaries.find(job), {"original": job.original, "result": result}
        if holdout is not None and (probes or planted or _has_something_to_test(job)):
            models |= _reference_and_relapse(job, result, exact, early)
        job.report("auditing: scoring", 0)
        evidence = Evidence(job, models, holdout)
        evidence.test_records(only_spared=only_spared)
        if planted:
            evidence.test_canaries(planted, is_upload="upload" in ledger.sources)
        for label in sorted(federation.forget.classes):
            evidence.test_class(label)
        for name, probe in probes.items():
            evidence.test_probe(name, probe)
        if exact:
            evidence.checks = list(map(rules.without_need_of_relapse, evidence.checks))
        accuracy = evidence.accuracy(exact=exact)
        yardstick = Yardstick(federation, job.original, holdout, tolerance)
        kept = yardstick.judge(result, evidence.scored, control if exact else None)
        assumed, of_the_start = _assumptions(job, ledger, holdout, probes, exact)
    assumed = list(dict.fromkeys([*assumed, *given]))
    outcome, reasons = verdict.decide(
        evidence.checks,
        evidence.subjects,
        kept,
        assumed,
        exact=exact,
        absent=len(federation.unreachable) if absent is None else absent,
        classes=classes,
        measure=job.network.task.measure,
    )
    not_run = [
        NotRun("membership and class tests, in full", why)
        for why in dict.fromkeys(filter(None, evidence.subjects.values()))
    ]
    if "relapsed" not in models:
        why = "Weights that never saw the data have nothing to regain."
        not_run.append(NotRun("relapse", why if exact else "There was no test to repeat after it."))
    if not probes:
        not_run.append(NotRun("backdoor probes", "None was uploaded."))
    if kept and kept.measured_on != "hold-out" and job.network.spec.num_classes:
        not_run.append(NotRun("how well each class is ranked", "No hold-out could be used."))
    checks = evidence.checks + of_the_start
    measure = job.network.task.measure
    return Findings(
        outcome, exact, reasons, kept, checks, accuracy, not_run + NEVER_RUN, assumed, measure
    )


def _assumptions(
    job: JobContext,
    ledger: Ledger,
    holdout: Records | None,
    probes: Mapping[str, Records],
    exact: bool,
) -> tuple[list[Assumption], list[Check]]:
    assumed = list(job.start.assumptions) if job.start and "start" in ledger.sources else []
    checks: list[Check] = []
    # An edit's tests lean on it too, through their reference.
    if job.declared_start and (CLEAN_START in assumed or not exact):
        tested, checks = assumptions.test_declared_start(job, holdout, probes)
        assumed = [tested, *(each for each in assumed if each != CLEAN_START)]
    if job.federation.census or ledger.kept:
        assumed += assumptions.of_fixed_tensors(job, ledger)
    if exact and ":" in job.network.spec.architecture:
        assumed.append(MODEL_CODE)
    return assumed, checks


def _enough_of_the_holdout(job: JobContext) -> Records | None:
    if job.holdout is None:
        return None
    affordable = min(job.federation.round_examples / 2 or MOST_HOLDOUT, MOST_HOLDOUT)
    classes = max(job.network.spec.num_classes, 1)
    if job.network.task.measure != ACCURACY:  # rare events, or heavy tails, need all there is
        affordable = MOST_HOLDOUT
    wanted = max(affordable, HOLDOUT_PER_CLASS * classes, LEAST_HOLDOUT)
    return job.holdout[: int(min(wanted, MOST_LOGITS / classes))]


def _has_something_to_test(job: JobContext) -> bool:
    federation = job.federation
    counts = (c.forgotten for n, c in federation.census.items() if not federation.is_shielded(n))
    return bool(federation.forget.classes) or max(counts, default=0) >= FEWEST_SCORED


def _reference_and_relapse(
    job: JobContext, result: Weights, exact: bool, early: Weights | None
) -> dict[str, Weights]:
    """A model that never saw the data, and the result after a little ordinary training."""
    if exact and early:
        return {"reference": early}
    federation, reference = job.federation, train_reference(job, fresh=False)
    if reference is None or exact or federation.privacy:
        return {"reference": reference} if reference else {}
    try:
        for done, rate in enumerate(rates := relapse_rates(federation)):
            job.report("auditing: training on", done / len(rates))
            seed = derive_seed(derive_seed(job.seed, "audit"), done)
            like = replace(federation.late_round(done), lr=rate)
            result = federation.train_round(result, like, seed)
    except (QuorumError, DivergedError):  # which shows nothing, and must not be read as clean
        return {"reference": reference}
    return {"reference": reference, "relapsed": result}


def relapse_rates(federation: Federation) -> list[float]:
    registered = federation.network.spec.training.lr
    has_cooled = (federation.schedule[-1].lr or registered) < registered / 2
    return [
        registered * share for share in (COOLING_RELAPSE_RATES if has_cooled else RELAPSE_RATES)
    ]

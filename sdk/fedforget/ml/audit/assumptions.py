"""What a verdict rests on that the service cannot see, and the tests that there are of it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fedforget.ml.audit import rules
from fedforget.ml.audit.evidence import NO_HOLDOUT, NO_SITES, NOT_SENT, Evidence
from fedforget.ml.audit.reference import train_reference
from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.ledger import Ledger
from fedforget.ml.measures import statistics
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights
from fedforget.protocol.assumptions import CLEAN_START, data_free
from fedforget.protocol.findings import Assumption, Check
from fedforget.protocol.spec import listed, undeclared

# A random network can give one label to everything, a backdoor's label too. Tests are run only on
# a start that is this far from chance toward certainty, both in its accuracy and in its confidence.
TRAINED_SHARE = 0.1
TRAINED_GAIN = 0.25  # without classes: over fresh weights, in deviations of the records' margins

WEAKLY_TESTED = (
    "The remote client that leaves tested them, but without a reference, which would have been new "
    "weights. That finds memorised records, and may miss a backdoor. A probe would find one."
)
FROZEN_PART = "No test can cover the frozen tensors, since every reference is built on them."


def of_fixed_tensors(job: JobContext, ledger: Ledger) -> Iterator[Assumption]:
    """No test sees a scaler's mean, and no method changes it."""
    is_edit = bool(ledger.sources - {"start"})
    names = job.fixed_with_content if is_edit and not job.declared_start else sorted(ledger.kept)
    if not names:
        return
    if doubted := undeclared(names, job.data_free):
        note = f"Nobody has said so of {listed(doubted)}. If it is true, declare it with data_free."
        yield replace(data_free(names), status="in-doubt", note=note)
    else:
        yield data_free(names)


def test_declared_start(
    job: JobContext, holdout: Records | None, probes: Mapping[str, Records]
) -> tuple[Assumption, list[Check]]:
    """Against the data to forget, with a reference that does not descend from that start."""
    assert job.declared_start
    if holdout is None:
        return replace(CLEAN_START, status="untested", note=NO_HOLDOUT), []
    if not _is_trained(job, holdout):
        return replace(CLEAN_START, note="They predict no better than untrained weights."), []
    start, reference = job.declared_start, train_reference(job, fresh=True)
    models = {"original": start, "result": start} | ({"reference": reference} if reference else {})
    evidence = Evidence(job, models, holdout)
    evidence.test_records()
    for name, probe in probes.items():
        evidence.test_probe(name, probe)
    checks = [rules.of_the_start(check) for check in evidence.checks if check.rule]
    if untested := next(filter(None, evidence.subjects.values()), None):
        checks += _without_a_reference(job, start, holdout)
    if found := [check.test for check in checks if check.outcome == "remains"]:
        note = f"A test ({found[0]}) finds the data in them. Retry, to train from fresh weights."
        return replace(CLEAN_START, status="in-doubt", note=note), checks
    if untested or not reference:
        note = WEAKLY_TESTED if untested == NOT_SENT else untested or NO_SITES
        return replace(CLEAN_START, status="untested", note=note), checks
    if job.network.stored_once_with_content:
        return replace(CLEAN_START, note=FROZEN_PART), checks
    return replace(CLEAN_START, status="tested" if checks else "trusted"), checks


def _without_a_reference(job: JobContext, start: Weights, holdout: Records) -> list[Check]:
    """A remote leaver may be sent the start, which it has had before, and nothing newer."""
    evidence = Evidence(job, {"original": start, "result": start}, holdout)
    evidence.test_records()
    return [
        rules.of_the_start(replace(check, rule=rules.LOSS_RULE))
        for check in evidence.checks
        if check.test == "loss-by-class"
    ]


def _is_trained(job: JobContext, holdout: Records) -> bool:
    assert job.declared_start
    network = job.network
    if not network.spec.has_classes:
        untrained = network.score(job.fresh("audit"), holdout).margins
        gains = network.score(job.declared_start, holdout).margins - untrained
        return bool(gains.mean() > TRAINED_GAIN * untrained.std())
    logits = network.logits(job.declared_start, holdout)
    chance, recall = (
        1 / logits.shape[1],
        float(statistics.recalls(logits, holdout.labels).nanmean()),
    )
    confidence = float(logits.softmax(1).amax(1).mean())
    return min(recall, confidence) > chance + TRAINED_SHARE * (1 - chance)

"""What a verdict rests on that the service cannot see, and the tests that there are of it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from fedforget.ml.audit import rules
from fedforget.ml.audit.evidence import NO_HOLDOUT, NO_SITES, Evidence
from fedforget.ml.audit.reference import train_reference
from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.ledger import Ledger
from fedforget.ml.measures import statistics
from fedforget.ml.models.records import Records
from fedforget.protocol.assumptions import CLEAN_START, data_free
from fedforget.protocol.findings import Assumption, Check
from fedforget.protocol.spec import listed, undeclared

# A random network can give one label to everything, a backdoor's label too. Tests are run only on
# a start that is this far from chance toward certainty, both in its accuracy and in its confidence.
TRAINED_SHARE = 0.1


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
    reference = train_reference(job, fresh=True)
    if reference is None:
        return replace(CLEAN_START, status="untested", note=NO_SITES), []
    start = job.declared_start
    evidence = Evidence(job, {"original": start, "result": start, "reference": reference}, holdout)
    evidence.test_records()
    for name, probe in probes.items():
        evidence.test_probe(name, probe)
    checks = [rules.of_the_start(check) for check in evidence.checks if check.rule]
    if found := [check.test for check in checks if check.outcome == "remains"]:
        note = f"A test ({found[0]}) finds the data in them. Retry, to train from fresh weights."
        return replace(CLEAN_START, status="in-doubt", note=note), checks
    if untested := next(filter(None, evidence.subjects.values()), None):
        return replace(CLEAN_START, status="untested", note=untested), checks
    return replace(CLEAN_START, status="tested" if checks else "trusted"), checks


def _is_trained(job: JobContext, holdout: Records) -> bool:
    assert job.declared_start
    logits = job.network.logits(job.declared_start, holdout)
    chance = 1 / logits.shape[1]
    right = statistics.is_right(logits, holdout.labels).float()
    recalls = [float(right[holdout.labels == label].mean()) for label in holdout.labels.unique()]
    confidence = float(logits.softmax(1).amax(1).mean())
    return min(sum(recalls) / len(recalls), confidence) > chance + TRAINED_SHARE * (1 - chance)

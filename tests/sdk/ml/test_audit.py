"""The quick part of benchmarks/audit.py, and the rules that it rests on."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from benchmarks import audit as benchmark
from benchmarks.federations import Case
from fedforget.ml.audit import rules
from fedforget.ml.audit.rules import Subject
from fedforget.ml.audit.run import audit
from fedforget.ml.audit.verdict import decide
from fedforget.ml.federation.context import split_holdout
from fedforget.ml.measures import statistics
from fedforget.ml.methods.retrain import retrain
from fedforget.protocol.findings import Estimate, Utility
from fedforget.protocol.scope import Scope
from tests.support.federation import Federation
from tests.support.jobs import job_for, made_by, records_scope

OSLO = Scope(clients=frozenset(["oslo"]))


@pytest.mark.parametrize("scenario", ["poisoned-client", "poisoned-records", "class"])
def test_no_placebo_passes_and_retraining_does_within_six_rounds(scenario, tmp_path):
    retrained, *placebos = benchmark.measure(Case("digits", 4, tmp_path, tmp_path), scenario)

    assert retrained["verdict"] == "passed"
    assert len(placebos) >= 6
    assert [row["candidate"] for row in placebos if row["verdict"] == "passed"] == []
    assert max(row["rounds"] for row in [retrained, *placebos]) <= 6


def test_a_clean_client_cannot_hide_behind_a_poisoned_one(federation):
    job = job_for(federation, Scope(clients=frozenset(["oslo", "lyon"])))
    findings = audit(job, retrain(job).weights, {})
    assert findings.verdict == "inconclusive"
    assert "No test finds the data of a client in the original" in findings.reasons[0]


def test_a_few_records_are_not_scored_and_only_exactness_settles_them(federation):
    job = job_for(federation, records_scope("oslo", federation.poisoned_ids[:3]))
    weights, ledger = made_by(retrain, job)
    findings = audit(job, weights, {})

    assert (findings.verdict, findings.checks, findings.accuracy.forgotten) == (
        "inconclusive",
        [],
        {},
    )
    assert "too few records" in findings.reasons[0]
    assert audit(job, weights, {}, ledger).verdict == "passed"
    assert audit(job, job.untrained("wrecked"), {}, ledger).verdict == "failed"


def test_without_sites_a_probe_can_fail_a_result_but_not_pass_one(federation):
    retrained, job = retrain(job_for(federation, OSLO)).weights, job_for(federation, OSLO)
    job.federation.sites = {}
    probes = {"trigger": federation.backdoor.probe(federation.test)}

    assert audit(job, federation.original, probes).verdict == "failed"
    assert audit(job, retrained, probes).verdict == "inconclusive"


def test_losing_a_class_that_only_the_leaver_held_is_not_damage():
    federation = Federation(rounds=1)
    for name in federation.clients.keys() - {"oslo"}:
        federation.clients[name] = federation.clients[name][federation.clients[name].labels < 8]
    federation.rounds = federation.train(federation.start, federation.clients, 20)
    federation.original = federation.rounds[-1][1]
    job = job_for(federation, OSLO)

    weights, ledger = made_by(retrain, job)
    findings = audit(job, weights, {}, ledger)

    assert findings.accuracy.test["result"].value < findings.accuracy.test["original"].value - 0.08
    assert (findings.verdict, findings.utility.without_records) == ("passed", ["8", "9"])
    assert 'No record of class "8", "9" stays' in findings.reasons[0]


def test_methods_and_the_audit_share_no_holdout_record(federation):
    tuning, audited = split_holdout(federation.test)
    assert sorted([*tuning.rows.tolist(), *audited.rows.tolist()]) == federation.test.rows.tolist()


@given(*[st.lists(st.integers(-3, 3), min_size=2, max_size=30)] * 2)
def test_auc_agrees_with_scikit_learn(positives, negatives):
    estimate = statistics.auc(torch.tensor(positives).double(), torch.tensor(negatives).double())
    truth = [1] * len(positives) + [0] * len(negatives)
    assert estimate.value == pytest.approx(roc_auc_score(truth, positives + negatives), abs=1e-6)
    assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


def test_wilsons_interval_has_its_known_value():
    estimate = statistics.rate(8, 10)
    assert (estimate.low, estimate.high) == pytest.approx((0.4902, 0.9433), abs=1e-4)


rates = st.builds(
    lambda hits, misses: statistics.rate(hits, hits + misses),
    st.integers(0, 60),
    st.integers(1, 300),
)
strong = st.just(statistics.rate(95, 100)) | rates


@given(strong, rates, st.none() | rates, st.sampled_from(["kept", "unclear", "damaged"]))
def test_a_pass_needs_a_signal_that_is_gone_and_stays_gone(original, result, relapsed, quality):
    subject, rule = Subject("client", "a"), rules.MEMBERSHIP_RULES["implausible-labels"]
    scores = {"original": original, "result": result} | ({"relapsed": relapsed} if relapsed else {})
    utility = Utility("hold-out", Estimate(0.01, 0, 0.02, 1000), 0.02, quality)

    verdict, reasons = decide(
        [subject.judged("implausible-labels", scores, rule)], {subject: None}, utility, exact=False
    )

    is_gone = relapsed is not None and all(
        e.high < 0.18 and e.value <= 0.08 for e in (result, relapsed)
    )
    assert (verdict == "passed") == (original.low > 0.25 and is_gone and quality == "kept")
    assert reasons

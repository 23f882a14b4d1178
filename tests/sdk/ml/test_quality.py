"""The quality gate: overall, for each class, and where a loss is what the data was worth."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from fedforget.ml import simulation
from fedforget.ml.audit.run import audit
from fedforget.ml.federation.context import JobContext, split_holdout
from fedforget.ml.federation.ledger import Ledger
from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.measures import statistics
from fedforget.ml.methods import operating_point
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.unlearning import Unlearning, method_for
from fedforget.protocol.parameters import AutoParameters, RetrainParameters
from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import Training
from tests.support.jobs import ID_KEY, job_for

FIRST = Scope(clients=frozenset(["site-0"]))


def risk_records(count, seed, rare=0.05, signal=0.9):
    random = seeded(seed)
    labels = (torch.rand(count, generator=random) < rare).long()
    inputs = torch.randn(count, 8, generator=random)
    inputs[:, :2] += signal * labels[:, None]
    return Records.of(inputs, labels)


def job_on(clients, holdout, rounds=6, shift=0):
    network = Network(simulation.spec_for("mlp", holdout, Training(lr=0.02, momentum=0.9)))
    *_, (_, original) = simulation.train_federation(
        network, network.fresh_weights(0), clients, rounds, 0
    )
    original["5.bias"][1] += shift
    sites = {name: LocalSite(network, own, [], ID_KEY) for name, own in clients.items()}
    recorded = [RecordedRound(list(sites))] * rounds
    return JobContext(
        Federation(network, sites, list(sites), FIRST, FIRST, recorded), original, holdout
    )


def audited_run(job, parameters):
    tuning, audited = split_holdout(job.holdout)
    unlearning = Unlearning(replace(job, holdout=tuning), parameters, audited, {})
    return unlearning.run(method_for(parameters))


def run(job, parameters):
    return audited_run(job, parameters).findings


@pytest.mark.parametrize(
    ("parameters", "has_holdout"),
    [(AutoParameters(), False), (RetrainParameters(), True), (RetrainParameters(), False)],
)
def test_a_rare_class_that_undeclared_class_weights_had_kept_is_not_lost_quietly(
    parameters, has_holdout
):
    clients = {f"site-{i}": risk_records(500, i) for i in range(4)}
    job = job_on(clients, risk_records(2000, 9), shift=2.5)  # as weights of 1 and 12 would

    findings = run(job if has_holdout else replace(job, holdout=None), parameters)

    [loss] = findings.utility.class_losses
    assert findings.utility.drop.value < 0  # it errs less often, by never finding the class
    assert (findings.verdict, loss.label, loss.measure) == ("failed", "1", "recall")
    assert "recipe that was not registered" in findings.reasons[0]


def test_auto_gives_a_class_that_it_ranks_as_well_its_recall_back_and_says_so():
    clients = {f"site-{i}": risk_records(500, i) for i in range(4)}
    job = job_on(clients, risk_records(6000, 9), shift=2.5)

    result = audited_run(job, AutoParameters())

    ill = risk_records(1000, 10, rare=1)
    before, after = (
        job.network.logits(weights, ill).argmax(1).float().mean()
        for weights in (job.original, result.weights)
    )
    assert before > 0.5
    assert after > before - 0.2
    assert result.findings.verdict == "passed"
    assert result.findings.reasons[-1].startswith("The output biases were moved")


@given(st.integers(0, 999), st.floats(0, 1))
def test_offsets_that_are_found_reach_every_floor(seed, floor):
    labels = torch.arange(200) % 4
    logits = torch.randn(200, 4, generator=seeded(seed)) + torch.tensor([2, 0, 0, -2])
    logits[torch.arange(200), labels] += 2

    offsets = operating_point.offsets_reaching(torch.full((4,), floor), logits, labels)

    if offsets is None:
        assert floor > 0.65
    else:
        is_right = (logits + offsets).argmax(1) == labels
        assert min(is_right[labels == c].float().mean() for c in range(4)) >= floor - 1e-6
        assert offsets[0] < offsets[3] or not offsets.any()


def test_a_loss_that_the_data_was_worth_passes_and_the_report_opens_with_it():
    clients = {f"site-{i}": risk_records(400, i, rare=0.01, signal=1.5) for i in range(1, 4)}
    clients["site-0"] = risk_records(1200, 0, rare=0.6, signal=1.5)
    job = job_on(clients, risk_records(2000, 9, rare=0.3, signal=1.5))

    findings = run(job, RetrainParameters())

    assert (findings.verdict, findings.utility.outcome) == ("passed", "explained")
    assert findings.utility.drop.value > 0.05 > 0.02 > findings.utility.control_drop.value
    assert findings.reasons[0].startswith("The model is worse, by what the erased data was worth")
    del job.federation.sites["site-0"]  # without the data, nothing can show it
    assert (
        run(replace(job, federation=replace(job.federation)), RetrainParameters()).verdict
        == "failed"
    )


def test_four_points_are_not_kept_unless_the_operator_allows_them(federation):
    job, random = job_for(federation, Scope(clients=frozenset(["lyon"]))), seeded(0)
    noise = {
        name: w.std() * torch.randn(w.shape, generator=random)
        for name, w in federation.original.items()
    }
    target = federation.accuracy(federation.original) - 0.04
    noisy = (
        {n: w + 0.05 * k * noise[n] for n, w in federation.original.items()} for k in range(99)
    )
    worse = next(weights for weights in noisy if federation.accuracy(weights) < target)

    strict, lenient = (audit(job, worse, {}, Ledger(), tolerance=t).utility for t in (0.02, 0.08))

    assert 0.035 < strict.drop.value < 0.06
    assert (strict.outcome != "kept", lenient.outcome) == (True, "kept")


def test_a_class_too_small_to_judge_is_named(federation):
    test = federation.test
    few = test[(test.labels != 3) | (torch.arange(len(test)) < 40)]
    job = job_for(federation, Scope(clients=frozenset(["lyon"])), holdout=few)
    assert audit(job, federation.original, {}, Ledger()).utility.too_small_to_judge == ["3"]


def test_the_drop_in_auroc_agrees_with_scikit_learn():
    is_positive = torch.arange(300) % 4 == 0
    before, after = (torch.randn(300, generator=seeded(k)) + k * is_positive for k in (2, 1))
    drop = statistics.auc_drop(before, after, is_positive)

    wanted = roc_auc_score(is_positive, before) - roc_auc_score(is_positive, after)
    assert 0 < drop.low < drop.value == pytest.approx(wanted, abs=1e-6)

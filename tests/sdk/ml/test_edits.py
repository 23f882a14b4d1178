"""Edits that have to remove a whole client, and the audit's word on them."""

import pytest
import torch

from fedforget.ml.audit.run import audit, relapse_rates
from fedforget.ml.federation.rounds import RecordedRound
from fedforget.ml.federation.sites.ascent import is_spared
from fedforget.ml.methods import conda, fedcare
from fedforget.ml.models.weights import between
from fedforget.ml.unlearning import Unlearning, method_for
from fedforget.protocol.parameters import CondaParameters, FedcareParameters
from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import Privacy
from tests.support.federation import TRAINING, trained
from tests.support.jobs import job_for

OSLO = Scope(clients=frozenset(["oslo"]))
QUICK = FedcareParameters(generator_steps=20)


def carried_out(federation, parameters):
    job = job_for(federation, OSLO, history=lambda: federation.history_of("oslo"))
    return Unlearning(job, parameters, federation.test, {}).run(method_for(parameters))


def test_fedcare_removes_a_clients_backdoor_and_claims_no_more(federation):
    done = carried_out(federation, QUICK)

    assert federation.backdoor_success(done.weights) < 0.05
    assert federation.accuracy(done.weights) > federation.accuracy(federation.original) - 0.02
    assert fedcare.CHOSEN in done.findings.reasons
    [labels] = [check for check in done.findings.checks if check.test == "implausible-labels"]
    assert labels.scores["result"].count < len(federation.poisoned_ids) / 2


def test_fedcare_never_reads_the_audits_share(federation):
    honest, spiked = job_for(federation, OSLO), job_for(federation, OSLO)
    site = spiked.federation.sites["oslo"]
    inputs = site.records.inputs
    inputs[is_spared(len(inputs))] = torch.nan
    site.records = site.records.of(inputs, site.records.labels)
    few = FedcareParameters(generator_steps=2, steps=10, recovery_rounds=1)

    results = [fedcare.fedcare(job, few).weights for job in (honest, spiked)]

    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_conda_with_sites_removes_a_backdoor_from_a_batchnorm_network():
    federation = trained("resnet8", 12)
    job = job_for(federation, OSLO, history=lambda: federation.history_of("oslo"))

    outcome = conda.conda(job, CondaParameters())

    assert federation.backdoor_success(outcome.weights) < 0.05
    assert federation.accuracy(outcome.weights) > federation.accuracy(federation.original) - 0.02
    assert outcome.caveat is None


@pytest.mark.parametrize("why", ["private", "no sites", "asked"])
def test_conda_without_recovery_asks_no_site_to_train_and_says_that_it_is_a_stopgap(
    federation, why
):
    job = job_for(federation, OSLO, history=lambda: federation.history_of("oslo"))
    job.federation.privacy = Privacy(secure_aggregation=why == "private")
    if why == "no sites":
        job.federation.sites = {}

    outcome = conda.conda(job, CondaParameters(recover=why != "asked"))

    assert outcome.caveat == conda.STOPGAP
    assert not job.federation.asked


def test_no_edit_passes_while_its_backdoor_works(federation):
    job = job_for(federation, OSLO, history=lambda: federation.history_of("oslo"))
    ends = conda.conda(job, CondaParameters()), fedcare.fedcare(job, QUICK)
    half_done = [
        (weights, end.spared_a_share)
        for end in ends
        for depth in (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.8)
        if federation.backdoor_success(weights := between(job.original, end.weights, depth)) > 0.06
    ]

    verdicts = {audit(job, w, {}, only_spared=spared).verdict for w, spared in half_done}

    assert len(half_done) > 4
    assert "passed" not in verdicts


def test_fedcare_does_not_give_up_the_removal_to_keep_accuracy(federation, monkeypatch):
    monkeypatch.setattr(fedcare, "RETAINED_BUDGET", -1)  # no depth is good enough
    quick = FedcareParameters(generator_steps=2, recovery_rounds=1)

    outcome = fedcare.fedcare(job_for(federation, OSLO), quick)

    assert federation.backdoor_success(outcome.weights) < 0.1


@pytest.mark.parametrize(("last", "shares"), [(None, [1, 1]), (0.02, [1, 1]), (0.001, [0.5, 0.15])])
def test_the_search_for_a_relapse_cools_down_if_training_did(federation, last, shares):
    together = job_for(federation, OSLO).federation
    together.recorded = [*together.recorded, RecordedRound(["graz"], last)]
    assert relapse_rates(together) == pytest.approx([TRAINING.lr * share for share in shares])

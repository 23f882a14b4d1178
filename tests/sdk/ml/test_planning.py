from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedforget.client.registration import _with_roles
from fedforget.ml import architectures, simulation
from fedforget.ml.federation.context import Meter, Start
from fedforget.ml.federation.lockstep import cooled
from fedforget.ml.methods import planning
from fedforget.ml.methods.auto import auto
from fedforget.ml.methods.retrain import retrain
from fedforget.ml.models.initialisation import looks_trained
from fedforget.ml.models.network import Network
from fedforget.ml.models.training import fresh_statistics
from fedforget.ml.unlearning import Unlearning, method_for
from fedforget.protocol.budgets import planned_share
from fedforget.protocol.parameters import AutoParameters
from fedforget.protocol.scope import Scope
from tests.support.jobs import is_exact, job_for
from tests.support.processes import FACTORIES

OSLO = Scope(clients=frozenset(["oslo"]))


@given(st.integers(1, 5000))
def test_the_rate_starts_at_its_top_and_falls_to_nearly_nothing(length):
    rates = [cooled(done, length) for done in range(length)]
    assert rates[0] == 1
    assert rates == sorted(rates, reverse=True)
    assert 0 < rates[-1] <= 1.5 / length


@given(st.floats(1, 1e4), st.floats(1.01, 50), st.booleans(), st.floats(0.01, 1))
def test_a_longer_training_gets_more_records_and_no_larger_a_share(epochs, times, tunes, left):
    short, long = (
        planned_share(each, is_fine_tuning=tunes, takes_local_steps=False, left=left)
        for each in (epochs, times * epochs)
    )
    assert short / times < long <= short < 0.3


@pytest.mark.parametrize("architecture", ["mlp", "cnn", "resnet8"])
@pytest.mark.parametrize("init", [None, nn.init.orthogonal_, nn.init.kaiming_normal_])
def test_no_random_start_is_taken_for_a_pre_trained_one(architecture, init):
    tensors = [p.data for p in architectures.build(architecture, (1, 8, 8), 10).parameters()]
    for tensor in (each for each in tensors if init and each.ndim > 1):
        init(tensor)
    assert not looks_trained(tensors)


def test_a_trained_start_gets_adam_and_a_random_one_muon(federation):
    for start, optimizer in [(federation.original, "adam"), (federation.start, "muon")]:
        job = job_for(federation, OSLO, start=Start(start), declared_start=start)
        assert planning.plan_for(job, 12).lockstep.optimizer == optimizer


def test_a_late_client_costs_less_than_one_that_was_always_there(federation):
    job = job_for(federation, OSLO)
    late = replace(job, start=Start(federation.original, rounds_done=3200))
    resumed, whole = (planning.plan_for(each, 4000) for each in (late, job))
    assert resumed.cost < 0.8 * whole.cost
    assert resumed.rate < whole.rate / 2


def test_remote_sites_get_fewer_exchanges_than_retraining_has_rounds(federation):
    job = job_for(federation, OSLO)
    job.federation.spread = True
    for rounds in (12, 40, 200):
        plan = planning.plan_for(job, rounds)
        assert plan.exchanges < rounds
        assert plan.lockstep.local_steps >= 8


def test_a_small_holdout_is_still_what_quality_is_checked_on(federation):
    outcome = auto(job_for(federation, OSLO, holdout=federation.test[:150]), AutoParameters())
    assert outcome.steps[0]["checked_on"] == "hold-out"


def test_fresh_statistics_are_the_plain_mean_of_the_batches():
    norm, batches = nn.BatchNorm1d(3, momentum=0.3), 5 + torch.randn(4, 20, 3)
    with fresh_statistics([norm]):
        for batch in batches:
            norm(batch)
    torch.testing.assert_close(norm.running_mean, batches.mean((0, 1)))
    torch.testing.assert_close(norm.running_var, batches.var(1).mean(0))
    assert norm.momentum == 0.3


def test_a_frozen_backbone_is_run_once_and_gives_what_retraining_does(federation):
    name = "tests.support.networks:Adapted"
    net = architectures.build(name, (1, 8, 8), 10, FACTORIES)
    manifest = _with_roles(net, net.state_dict(), ())
    spec = replace(federation.network.spec, architecture=name, manifest=manifest)
    network = Network(spec, torch.device("cpu"), FACTORIES, net.state_dict)
    start = network.fresh_weights(0)
    *_, (_, original) = simulation.train_federation(network, start, federation.clients, 12, 0)
    job = job_for(federation, OSLO, network, original)
    passes = []
    network.module.base.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))

    outcome = auto(job, AutoParameters())

    assert sum(passes) < 1.05 * sum(job.federation.retained_sizes.values())
    assert is_exact(job, job.federation.ledger)
    ours, theirs = (network.score(o.weights, federation.test) for o in (outcome, retrain(job)))
    assert network.task.drop(theirs, ours).value < 0.02


def test_the_audit_of_an_exact_result_trains_nothing(federation):
    job, parameters = job_for(federation, OSLO), AutoParameters()
    with job.federation.aside():
        meter = Meter(job.federation)
        method_for(parameters)(job)
    alone, job = meter.read(), job_for(federation, OSLO)

    done = Unlearning(job, parameters, federation.test, {}).run(method_for(parameters))

    assert done.findings.verdict == "passed"
    assert "implausible-labels" in {check.test for check in done.findings.checks}
    assert {order for asked in job.federation.asked.values() for order in asked} == {
        *("count", "gradient", "score-retained", "score-forgotten")
    }
    assert done.audit_cost.flops < alone.flops / 2

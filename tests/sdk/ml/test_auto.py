from collections import defaultdict
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedforget.ml import simulation
from fedforget.ml.federation.context import JobContext, Meter
from fedforget.ml.federation.lockstep import Lockstep
from fedforget.ml.federation.rounds import Federation, RecordedRound
from fedforget.ml.federation.sites.gradient import mean_gradient, next_records
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.methods import fast_retrain, planning
from fedforget.ml.methods.auto import auto
from fedforget.ml.methods.retrain import retrain
from fedforget.ml.models import muon
from fedforget.ml.models.network import TRAINING_PASSES, Network
from fedforget.ml.models.records import Records, seeded
from fedforget.protocol.orders import FEWEST_IN_GRADIENT
from fedforget.protocol.parameters import AutoParameters
from fedforget.protocol.scope import Scope
from fedforget.protocol.spec import Training
from tests.support.federation import trained
from tests.support.jobs import ID_KEY, is_exact, job_for, records_scope
from tests.support.processes import FACTORIES

OSLO = Scope(clients=frozenset(["oslo"]))


def cost_of(job, parameters):
    """The outcome, and its FLOPs as a share of a full retraining's."""
    meter = Meter(job.federation)
    outcome = auto(job, parameters)
    records = job.federation.retraining_examples(len(job.federation.recorded))
    return outcome, meter.read().flops / (TRAINING_PASSES * job.network.forward_flops * records)


def step_names(outcome):
    return [step["step"] for step in outcome.steps]


@given(st.integers(0, 10_000), st.integers(1, 12), st.integers(1, 12), st.floats(1e-6, 1e6))
def test_orthogonalising_keeps_directions_and_evens_their_lengths(seed, rows, columns, scale):
    random = seeded(seed)
    left, _, right = torch.linalg.svd(torch.randn(rows, columns, generator=random), False)
    lengths = 0.1 + torch.rand(len(right), generator=random)

    inner = left.T @ muon.orthogonalise(scale * left * lengths @ right) @ right.T

    assert 0.6 < inner.diag().min() <= inner.diag().max() < 1.3
    assert (inner - inner.diag().diag()).abs().max() < 0.01


def test_a_frozen_layer_does_not_move():
    for orthogonal in ({"w": 0}, {}):
        optimizer = muon.Optimizer("muon", orthogonal)
        assert not optimizer.directions({"w": torch.zeros(3, 5)}, {}, 1)["w"].any()


@settings(max_examples=40)
@given(st.lists(st.integers(1, 5000), min_size=1, max_size=30), st.integers(64, 1000))
def test_each_site_is_asked_for_its_share_and_never_for_a_few_records(sizes, batch):
    federation = Federation(trained().network, {}, [], Scope(), Scope())
    federation.census = defaultdict(lambda: SimpleNamespace(allows=["gradients"]))
    federation.retained_sizes = held = {f"site-{i}": size for i, size in enumerate(sizes)}
    lockstep, steps = Lockstep(federation, batch, 0), 50
    asked = dict.fromkeys(held, 0)

    for step in range(steps):
        for name, turn in lockstep.turns(step).items():
            assert turn.start == asked[name]
            assert len(turn) >= min(held[name], FEWEST_IN_GRADIENT) - 1
            asked[name] = turn.stop

    for name, size in held.items():
        assert abs(asked[name] - steps * batch * size / sum(sizes)) <= FEWEST_IN_GRADIENT


def test_a_site_reads_every_record_in_turn():
    records = Records.of(torch.zeros(300, 1), torch.zeros(300))

    def rows(start, count):
        return next_records(records, 1, start, count).rows

    assert (torch.cat([rows(s, 200) for s in (0, 200, 400)]).bincount() == 2).all()


def test_a_gradient_is_that_of_the_mean_loss(federation):
    network, records = federation.network, federation.clients["graz"][:70]
    module = network.load(federation.start)
    loss = torch.nn.functional.cross_entropy(module(records.inputs), records.labels)
    [wanted] = torch.autograd.grad(loss, module.get_parameter("1.weight"))

    given_back = mean_gradient(network, federation.start, records, 0)["1.weight"]

    assert (given_back - wanted).norm() < 0.1 * wanted.norm()  # it may be in bfloat16


@pytest.mark.parametrize("architecture", ["mlp", "resnet8", FACTORIES[0]])
def test_a_backdoor_goes_at_a_fraction_of_the_cost(architecture):
    federation = trained(architecture, 12)
    job = job_for(federation, OSLO)
    job.federation.recorded = [*job.federation.recorded] * 4

    outcome, cost = cost_of(job, AutoParameters())

    assert is_exact(job, job.federation.ledger)
    assert cost < 0.5  # on so few records, the checks are dear
    assert federation.backdoor_success(outcome.weights) < 0.1
    assert federation.accuracy(outcome.weights) > federation.accuracy(federation.original) - 0.02


def test_it_does_not_stop_at_the_accuracy_of_a_model_that_the_leaver_spoiled(federation):
    oslo = federation.clients["oslo"]
    spoiler = Records.of(oslo.inputs.repeat(3, 1, 1, 1), (oslo.labels.repeat(3) + 1) % 10)
    clients = federation.clients | {"oslo": spoiler}
    job = job_for(federation, OSLO, original=federation.train(federation.start, clients, 12)[-1][1])

    outcome = auto(job, AutoParameters())

    assert federation.accuracy(job.original) < 0.7
    assert federation.accuracy(outcome.weights) > 0.9


def test_it_never_trains_on_what_it_is_to_forget(federation):
    scope = records_scope("oslo", federation.poisoned_ids) | Scope(classes=frozenset([5]))
    honest, spiked = job_for(federation, scope), job_for(federation, scope)
    for name, site in spiked.federation.sites.items():
        inputs = site.records.inputs
        inputs[site.selected(scope.at(name))] = torch.nan
        site.records = site.records.of(inputs, site.records.labels)

    results = [auto(job, AutoParameters()).weights for job in (honest, spiked)]

    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_it_takes_nothing_from_the_original_but_its_accuracy(federation):
    job = job_for(federation, OSLO)
    head = {name: 2 * job.original[name] for name in job.network.head.parameter_names}
    twin = job_for(federation, OSLO, original=job.original | head)  # the same predictions

    results = [auto(each, AutoParameters()).weights for each in (job, twin)]

    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("cap", [0.06, 0.1, 0.2])
def test_it_keeps_to_its_cap(federation, cap):
    outcome, cost = cost_of(job_for(federation, OSLO), AutoParameters(max_cost=cap))
    assert cap / 2 < cost <= cap
    assert "cap" in outcome.steps[0]["why"]


def test_it_retrains_in_full_when_lockstep_falls_short(federation, monkeypatch):
    monkeypatch.setattr(planning, "MUON_RATE", 1e-6)

    outcome = auto(job_for(federation, OSLO), AutoParameters())

    assert step_names(outcome)[-2:] == ["auto", "retrain"]
    assert federation.accuracy(outcome.weights) > 0.9
    assert "retrain" not in step_names(auto(job_for(federation, OSLO), AutoParameters(max_cost=1)))


def test_it_is_exact_with_no_recorded_rounds_and_no_holdout(federation):
    job = job_for(federation, OSLO, holdout=None)
    job.federation.recorded = []

    outcome = auto(job, AutoParameters())

    assert is_exact(job, job.federation.ledger)
    assert outcome.steps[0]["checked_on"] == "retained records"
    assert federation.accuracy(outcome.weights) > 0.93


def test_an_interrupted_job_goes_on_to_the_same_result(federation, monkeypatch):
    monkeypatch.setattr(fast_retrain, "SAVE_EVERY_SECONDS", 0)
    whole, broken = job_for(federation, OSLO), job_for(federation, OSLO)
    wanted = auto(whole, AutoParameters()).weights

    def fail_late(*_):
        if broken.federation.exchanges > 12:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        auto(replace(broken, report=fail_late), AutoParameters())
    resumed = job_for(federation, OSLO, cache=broken.cache)

    torch.testing.assert_close(auto(resumed, AutoParameters()).weights, wanted, rtol=0, atol=0)
    assert resumed.federation.exchanges <= whole.federation.exchanges - 10


def test_a_rare_class_is_learned_before_it_stops():
    random = seeded(0)
    labels = (torch.rand(14_000, generator=random) < 0.02).long()
    inputs = torch.randn(14_000, 40, generator=random)
    inputs[:, :2] += 2.8 * labels[:, None] * inputs[:, :1].sign()
    records = Records.of(inputs, labels)
    network = Network(simulation.spec_for("mlp", records, Training(lr=0.02, momentum=0.9)))
    clients = {f"site-{i}": records[2000 * i : 2000 * (i + 1)] for i in range(4)}
    *_, (_, original) = simulation.train_federation(
        network, network.fresh_weights(0), clients, 20, 0
    )
    original["5.bias"][1] += 2  # it now errs as often as a model that never finds the class
    sites = {name: LocalSite(network, own, [], ID_KEY) for name, own in clients.items()}
    gone, rounds = Scope(clients=frozenset(["site-0"])), [RecordedRound(list(sites))] * 20
    job = JobContext(
        Federation(network, sites, list(sites), gone, gone, rounds), original, records[-3000:]
    )
    unseen = records[8000:11_000]

    def recall(weights):
        return float(network.logits(weights, unseen[unseen.labels == 1]).argmax(1).float().mean())

    assert recall(auto(job, AutoParameters()).weights) > recall(retrain(job).weights) - 0.05 > 0.5

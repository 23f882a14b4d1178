from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedforget.ml.methods.fedcare import fedcare
from fedforget.ml.methods.recovery import recover
from fedforget.ml.models.generator import (
    Generator,
    load_generator,
    total_variation,
    train_generator,
)
from fedforget.ml.models.projection import without_conflict
from fedforget.ml.models.records import seeded
from fedforget.ml.models.weights import flatten
from fedforget.protocol.orders import InputScale
from fedforget.protocol.parameters import FedcareParameters
from fedforget.protocol.scope import Scope
from tests.support.federation import trained
from tests.support.jobs import job_for, records_scope
from tests.support.processes import FACTORIES

OSLO = Scope(clients=frozenset(["oslo"]))
seeds = st.integers(0, 10_000)


@given(seeds, st.integers(1, 30), st.sampled_from([0, 1e-2, 1, 1e3]))
def test_the_projection_is_the_nearest_direction_without_conflict(seed, size, scale):
    direction, reference, rival = torch.randn(3, size, generator=seeded(seed), dtype=torch.float64)
    reference *= scale

    projected = without_conflict(direction, reference)

    assert projected @ reference <= 1e-6
    if direction @ reference <= 0:
        assert torch.equal(projected, direction)
    allowed = rival if rival @ reference <= 0 else -rival
    assert (projected - direction).norm() <= (allowed - direction).norm() + 1e-9


@settings(max_examples=8)
@given(seeds, st.integers(1, 3), st.sampled_from(FACTORIES[:2]))
def test_recovery_moves_only_the_head_and_never_back(seed, rounds, architecture):
    federation = trained(architecture, 12)
    job, random = job_for(federation, OSLO, seed=seed), seeded(seed)
    head = job.network.head.parameter_names
    unlearned = job.original | {
        name: job.original[name] + 0.3 * torch.randn(job.original[name].shape, generator=random)
        for name in head
    }
    rollback = flatten(job.original, head) - flatten(unlearned, head)

    def toward_the_original(weights):
        return (flatten(weights, head) - flatten(unlearned, head)) @ rollback

    recovered = recover(job, unlearned, rounds)

    changed = {name for name in unlearned if not torch.equal(recovered[name], unlearned[name])}
    assert changed == set(head)
    assert any("running_var" in name for name in unlearned)
    assert toward_the_original(recovered) < 1e-3
    assert toward_the_original(recover(job, unlearned, rounds, filter_rollback=False)) > 0.01


def test_total_variation_of_a_known_image():
    assert total_variation(torch.tensor([[0.0, 1.0], [3.0, 3.0]])) == 0.5 + 2.5


@pytest.mark.parametrize("shape", [(30,), (2, 50), (1, 5, 9), (3, 33, 47), (1, 4, 6, 6)])
def test_the_generator_fits_any_input(shape):
    assert Generator(shape, 4, "group").sample(torch.arange(4), seeded(0)).shape == (4, *shape)


def test_the_model_agrees_with_its_pseudo_samples(federation):
    network, labels = federation.network, torch.arange(200) % 10
    weights = train_generator(network, federation.original, "group", InputScale([0.0], [1.0]), 200)
    samples = load_generator(network, weights, "group").sample(labels, seeded(0))
    assert (network.load(federation.original)(samples).argmax(1) == labels).float().mean() > 0.9
    assert samples[labels == 0].std(0).mean() > 0.1


def test_poisoned_records_go_and_the_generator_is_reused(federation):
    job = job_for(federation, records_scope("oslo", federation.poisoned_ids))
    first, second = (fedcare(job, FedcareParameters()) for _ in range(2))

    assert federation.backdoor_success(first.weights) < 0.1
    assert federation.accuracy(first.weights) > federation.accuracy(federation.original) - 0.02
    assert [outcome.steps[0]["reused"] for outcome in (first, second)] == [False, True]
    torch.testing.assert_close(first.weights, second.weights, rtol=0, atol=0)


def test_each_ablation_and_the_papers_form_change_the_result(federation):
    job = job_for(federation, records_scope("oslo", federation.ids["oslo"][:40]))
    base = FedcareParameters(steps=10, recovery_rounds=1, generator_steps=5)
    changes = [{"ablation": f"M{number}"} for number in range(1, 6)]
    changes += [{}, {"loss": "cross-entropy"}, {"reference": "generated"}, {"step_size": 0.001}]

    results = [fedcare(job, replace(base, **change)).weights for change in changes]

    assert len({flatten(weights, list(weights)).numpy().tobytes() for weights in results}) == len(
        changes
    )

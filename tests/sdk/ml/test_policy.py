"""What a site refuses, whatever a worker asks."""

from dataclasses import replace

import pytest
import torch

from fedforget.ml.federation.sites.policy import GuardedSite, RefusedError
from fedforget.protocol import orders
from fedforget.protocol.scope import Selection
from tests.support.jobs import ID_KEY, records_scope

NOTHING = Selection()
STEPS = orders.LocalSteps(
    exclude=NOTHING, seed=0, start=0, count=1, steps=16, optimizer="muon", rate=0.05
)


def named(federation, count):
    return records_scope("lyon", federation.ids["lyon"][:count]).at("lyon")


def site_of(federation, filed=lambda: NOTHING, size=None, **options):
    records, ids = federation.clients["lyon"][:size], federation.ids["lyon"][:size]
    return GuardedSite(federation.network, records, ids, ID_KEY, filed=filed, **options)


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (orders.Gradient(exclude=NOTHING, seed=0, start=0, count=200), "--allow gradients"),
        (orders.MeasureInputs(exclude=NOTHING), "--allow ascent"),
        (replace(STEPS, steps=1), "at least 8 steps"),
        (replace(STEPS, steps=32, rate=1e-6), "a rate of at least"),
        (replace(STEPS, rate=1e3), "a rate of at most"),
        (replace(STEPS, optimizer="adam", rate=-1), "a rate of at least"),
        (replace(STEPS, exclude=Selection(classes=frozenset(range(9)))), "no request names"),
        (orders.ScoreForgotten(forget=Selection(everything=True), most=99), "no request names"),
        (orders.Bind(names=frozenset(["0" * 32])), "no request names"),
    ],
)
def test_it_refuses(federation, order, cause):
    with pytest.raises(RefusedError, match=cause):
        site_of(federation).carry_out(order, {"model": federation.start})


def test_it_trains_on_enough_records_however_few_are_asked_for(federation):
    site, inputs = site_of(federation), {"model": federation.start}
    whole, short = (orders.Train(exclude=NOTHING, seed=0, share=share) for share in (1, 0.01))

    assert site.carry_out(STEPS, inputs).summary.examples == min(256, len(site.records))
    torch.testing.assert_close(*(site.carry_out(o, inputs).weights for o in (whole, short)))
    with pytest.raises(RefusedError, match="only ordinary rounds"):
        site_of(federation, size=63).carry_out(STEPS, inputs)


def test_a_round_at_a_tiny_rate_is_no_gradient(federation):
    def move(lr):
        order = orders.Train(exclude=NOTHING, seed=0, lr=lr)
        reached = site_of(federation).carry_out(order, {"model": federation.start}).weights
        return (reached["1.weight"] - federation.start["1.weight"]).flatten() / lr

    torch.testing.assert_close(move(1e-4), move(0.25 * 0.03), atol=1e-3, rtol=1e-3)


def test_groups_that_could_be_subtracted_are_refused_unless_a_request_has_just_come(federation):
    filed = [named(federation, 1)]
    site = site_of(federation, lambda: filed[-1])

    def score(exclude):
        order = orders.ScoreRetained(exclude=exclude, most=9999)
        return site.carry_out(order, {"model": federation.original}).summary.scores["accuracy"]

    assert score(filed[0])["model"].count < len(site.records) - 10
    with pytest.raises(RefusedError, match="could be subtracted"):
        score(NOTHING)
    filed.append(named(federation, 2))
    assert score(filed[1])


def test_its_counts_do_not_tell_the_class_of_a_person_who_asks(federation):
    one = named(federation, 1)
    census = (
        site_of(federation, lambda: one)
        .carry_out(orders.Count(exclude=one, forget=one), {})
        .summary.census
    )

    assert (census.forgotten, sum(census.forgotten_by_class)) == (1, 0)
    assert all(count <= 1 or count % 10 == 0 for count in census.retained_by_class)

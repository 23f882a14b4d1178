"""Retraining in the operator's own pipeline, and the mistakes that are likely there."""

import pytest
import torch

from fedforget import ServiceError
from fedforget.ml.models.training import train_locally
from fedforget.ml.models.weights import between, weighted_average
from fedforget_server.erasures import lifecycle
from fedforget_server.erasures.lookup import get_request
from tests.support.agents import agent_for, serving

SECURE = {"secure_aggregation": True}


def one_round(federation, weights, clients, seed, noise=0.0):
    network = federation.network
    updates = {
        name: (train_locally(network, weights, own, network.spec.training, seed), len(own))
        for name, own in clients.items()
    }
    mean = weighted_average(updates.values())
    return updates, {name: w + noise * torch.randn_like(w) for name, w in mean.items()}


def without(federation, *leavers):
    return {name: own for name, own in federation.clients.items() if name not in leavers}


def counts(clients):
    return {name: len(own) for name, own in clients.items()}


def begin(server, model, **request):
    filed = model.forget(**{"method": "pipeline"} | request)
    server.run_next_job(model)
    return filed, filed.start_run()


def go_on(federation, run, clients, until=None, noise=0.0):
    for number in run.rounds_left[:until]:
        _, result = one_round(federation, run.weights, clients, 100 + number, noise)
        run.record_round(number, result=result, clients=counts(clients))


def verdict_of(server, model, request, run, **options):
    run.finish(**options)
    server.run_next_job(model)
    return request.wait(0).verdict


@pytest.mark.parametrize("clean_start", [True, False])
def test_an_honest_run_passes_for_a_clean_client_and_can_be_resumed(
    server, federation, clean_start
):
    model, clients = (
        federation.record(server.service, clean_start=clean_start),
        without(federation, "lyon"),
    )
    request, run = begin(server, model, clients=["lyon"])
    assert (request.refresh().state, model.fetch_info().open_run) == ("waiting", request.id)
    assert run.weights["1.weight"].equal(federation.start["1.weight"]) == clean_start
    go_on(federation, run, clients, until=5)
    with server.backend.write() as db:  # as by a worker that stopped just as the run opened
        lifecycle.hand_back(db, get_request(db, request.id).job)
    server.run_next_job(model)
    assert request.refresh().state == "waiting"
    with pytest.raises(ServiceError, match="5 of its 12 rounds"):
        run.finish()

    run = request.start_run()
    for number in run.rounds_left:
        updates, _ = one_round(federation, run.weights, clients, number)
        deltas = {n: ({k: w[k] - run.weights[k] for k in w}, c) for n, (w, c) in updates.items()}
        run.record_round(number, deltas, deltas=True)

    assert verdict_of(server, model, request, run) == "passed", request.info.summary
    assert (
        "heuristic" in {a["name"]: a["note"] for a in request.report()["assumptions"]}["pipeline"]
    )
    request.promote()
    torch.testing.assert_close(model.read_checkpoint(model.refresh().head), run.weights)
    assert request.purge().destroyed


def test_one_record_needs_an_acknowledgement_and_a_count_that_fell(server, federation):
    model, graz = (
        federation.record(server.service, hosted=False, clean_start=True),
        federation.clients["graz"],
    )
    agent = agent_for(server, model, "graz", graz, federation.ids["graz"])
    with serving(agent):
        request, run = begin(server, model, client="graz", ids=federation.ids["graz"][:1])
    with pytest.raises(ServiceError, match="has not acknowledged"):
        go_on(federation, run, federation.clients)
    clients = federation.clients | {"graz": graz[torch.tensor(agent.retained_indices())]}
    with pytest.raises(
        ServiceError, match=f"trained on {len(graz)} records, but has {len(graz) - 1}"
    ):
        go_on(federation, run, federation.clients)

    # With the original's own seeds, so that it ends as near the old weights as a run can.
    for number, (updates, _) in enumerate(federation.train(run.weights, clients, 12), 1):
        run.record_round(number, updates)
    with serving(agent):
        assert verdict_of(server, model, request, run) == "passed", request.info.summary
    assert request.report()["sites"]["absent"] == []


@pytest.mark.parametrize(
    ("clean_start", "done", "share"),
    [(True, 0, 1), (False, 0, 1), (True, 6, 0.5), (False, 6, 0.5), (True, 11, 0.5)],
)
def test_old_weights_are_refused_wherever_they_come_in(
    server, federation, clean_start, done, share
):
    model, clients = (
        federation.record(server.service, hosted=False, clean_start=clean_start),
        without(federation, "oslo"),
    )
    _, run = begin(server, model, clients=["oslo"])
    go_on(federation, run, clients, until=done)
    _, result = one_round(federation, between(run.weights, federation.original, share), clients, 0)

    with pytest.raises(ServiceError, match="toward the old weights"):
        run.record_round(done + 1, result=result, clients=counts(clients))


def test_under_secure_aggregation_the_leaver_cannot_be_kept(server, federation):
    model = federation.register(server.service, privacy=SECURE, clean_start=True)
    for number, (_, result) in enumerate(federation.rounds, 1):
        model.record_round(number, result=result, clients=counts(federation.clients))
    oslo, others = federation.clients["oslo"], counts(without(federation, "oslo"))
    model.upload_dataset("oslo", oslo.inputs, oslo.labels)
    model.upload_holdout(federation.test.inputs, federation.test.labels)
    for method in ("retrain", "fedcare"):
        with pytest.raises(ServiceError, match="declared private"):
            model.forget(clients=["oslo"], method=method)
    request, run = begin(server, model, clients=["oslo"], method="auto")

    with pytest.raises(ServiceError, match=r'with client "oslo"'):
        go_on(federation, run, federation.clients)
    with pytest.raises(ServiceError, match="the very round"):
        run.record_round(1, result=federation.rounds[0][1], clients=others)
    for number in run.rounds_left:  # it takes part, and is not named
        _, result = one_round(federation, run.weights, federation.clients, 100 + number)
        run.record_round(number, result=result, clients=others)
    assert verdict_of(server, model, request, run) == "inconclusive"
    assert "finds it in the result" in request.info.summary


def test_a_run_with_noise_passes_and_no_site_is_asked_to_train(server, federation):
    model = federation.register(server.service, privacy={"differential_privacy": True})
    weights = federation.start
    for number in range(1, 21):
        _, weights = one_round(federation, weights, federation.clients, number, noise=0.002)
        model.record_round(number, result=weights, clients=counts(federation.clients))
    for name, own in federation.clients.items():
        model.upload_dataset(name, own.inputs, own.labels)
    model.upload_holdout(federation.test.inputs, federation.test.labels)
    request, run = begin(server, model, clients=["oslo"], method="auto")
    go_on(federation, run, without(federation, "oslo"), noise=0.002)

    assert verdict_of(server, model, request, run) == "passed", request.info.summary
    assert "privacy budget" in request.info.summary
    asked = {op for ops in request.report()["sites"]["asked_for"].values() for op in ops}
    assert asked <= {"count", "score-forgotten"}


def test_a_run_that_stops_early_is_judged_on_its_quality(server, federation):
    model = federation.record(server.service)
    request, run = begin(server, model, clients=["oslo"])
    go_on(federation, run, without(federation, "oslo"), until=1)
    assert verdict_of(server, model, request, run, early=True) == "failed"


@pytest.mark.parametrize("sign", ["no client's update", "the same update"])
def test_privacy_that_shows_has_to_be_declared_one_way_or_the_other(server, federation, sign):
    model, result = federation.record(server.service), federation.original
    updates = dict.fromkeys(federation.clients, (result, 10)) if "same" in sign else {}
    model.record_round(13, updates, result)

    with pytest.raises(ServiceError, match=f"{sign}.*--privacy secure-aggregation.*--privacy none"):
        model.forget(clients=["oslo"])
    model.declare(privacy={})
    assert model.forget(clients=["oslo"]).info.method == "auto"


def test_a_request_that_was_cancelled_for_a_while_is_not_counted_as_left_out(server, federation):
    model = federation.record(server.service, hosted=False)
    other = server.finish(model, clients=["lyon"], method="conda")
    request, run = begin(server, model, clients=["oslo"], parameters={"rounds": 1})
    other.cancel()
    go_on(federation, run, without(federation, "oslo"))
    other.retry()
    verdict_of(server, model, request, run)

    assert request.report()["scope"]["other_requests_left_out"] == 0
    assert request.verdict != "passed"

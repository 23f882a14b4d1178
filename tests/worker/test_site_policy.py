"""An erasure with remote sites, as they are by default."""

import csv
from collections import Counter
from dataclasses import asdict

import pytest

from fedforget import JobError, ServiceError
from fedforget.agent import SiteAgent
from tests.support.agents import agent_for, serving
from tests.support.federation import TRAINING, unique_name


class Watched(SiteAgent):
    def _fetch_inputs(self, work, path):
        inputs = super()._fetch_inputs(work, path)
        self.received += [weights for name, weights in inputs.items() if name != "calibration"]
        return inputs


@pytest.fixture
def remote(server, federation):
    def record(clients=federation.clients, **options):
        model = federation.record(server.service, hosted=False, **options)
        agents = {n: agent_for(server, model, n, own, kind=Watched) for n, own in clients.items()}
        for agent in agents.values():
            agent.received = []
        return model, agents

    return record


def orders_in(agent):
    with agent.log.path.open() as file:
        return [row["order"] for row in csv.DictReader(file)]


def test_sites_send_no_gradient_and_the_leaver_gets_no_weights(
    server, federation, remote, tmp_path
):
    model, agents = remote()
    with serving(*agents.values()):
        request = server.finish(model, clients=["oslo"])
    pseudonyms = {client.name: client.pseudonym for client in model.clients()}

    assert request.verdict == "passed", request.info.summary
    assert request.report()["steps"][-1]["local_steps"] > 1
    assert federation.backdoor_success(request.download(tmp_path / "result.safetensors")) < 0.1
    assert agents["oslo"].received == []
    for name, agent in agents.items():
        assert set(orders_in(agent)) <= {"count", "local-steps", "score-retained", "replay"}
        assert Counter(orders_in(agent)) == request.report()["sites"]["asked_for"][pseudonyms[name]]


def test_an_edit_needs_leave_to_send_the_leaver_weights_and_to_ascend(server, remote):
    model, agents = remote()
    with pytest.raises(ServiceError, match="send_to_leaver"):
        model.forget(clients=["oslo"], method="fedcare")
    with serving(*agents.values()):
        edit = server.finish(model, clients=["oslo"], method="conda")
        assert (edit.verdict, agents["oslo"].received) == ("inconclusive", [])
        assert "send_to_leaver" in edit.info.summary
        edit.cancel()
        with pytest.raises(JobError, match="--allow ascent"):
            server.finish(
                model, clients=["oslo"], method="fedcare", parameters={"send_to_leaver": True}
            )


def test_the_leaver_tests_the_declared_start_and_is_sent_nothing_else(server, federation):
    model = server.service.register_model(
        unique_name(),
        federation.network.load(federation.original),
        architecture="mlp",
        input_shape=(1, 8, 8),
        training=asdict(TRAINING),
        clean_start=True,
    )
    model.record_round(1, federation.train(federation.original, federation.clients, 1)[0][0])
    model.upload_holdout(federation.test.inputs, federation.test.labels)
    agents = [
        agent_for(server, model, n, own, kind=Watched) for n, own in federation.clients.items()
    ]
    for agent in agents:
        agent.received = []
    with serving(*agents):
        request = server.finish(model, clients=["oslo"])
    report = request.report()

    assert agents[0].received
    assert all(
        each["1.weight"].equal(federation.original["1.weight"]) for each in agents[0].received
    )
    assert "loss-by-class" in [c["test"] for c in report["checks"] if c["subject_kind"] == "start"]
    assert report["assumptions"][0]["status"] in {"untested", "in-doubt"}


def test_a_small_site_sends_only_ordinary_rounds_and_is_named(server, federation):
    clients = federation.clients | {"graz": federation.clients["graz"][:30]}
    model = federation.register(server.service)
    for number, (updates, _) in enumerate(federation.train(federation.start, clients, 12), 1):
        model.record_round(number, updates)
    model.upload_holdout(federation.test.inputs, federation.test.labels)
    agents = {name: agent_for(server, model, name, own) for name, own in clients.items()}
    with serving(*agents.values()):
        request = server.finish(model, clients=["oslo"])
    sent = Counter(orders_in(agents["graz"]))

    assert request.verdict == "passed", request.info.summary
    assert (sent["local-steps"], 0 < sent["train"] <= 6) == (0, True)
    assert request.report()["sites"]["under_the_floor"] == [
        c.pseudonym for c in model.clients() if c.name == "graz"
    ]


def test_a_request_that_comes_while_a_site_reads_its_exclusions_is_among_them(remote, federation):
    model, agents = remote()
    agent, late = agents["graz"], [[4]]
    read = agent._enrolment

    def read_then_file():
        enrolment = read()
        if late:
            model.forget(classes=late.pop())
        return enrolment

    agent._enrolment = read_then_file

    labels = federation.clients["graz"].labels
    assert agent.retained_indices() == (labels != 4).nonzero().flatten().tolist()

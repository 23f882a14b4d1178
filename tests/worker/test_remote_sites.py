"""Agents in processes of their own, which allow all that a hosted site does."""

from types import SimpleNamespace

import pytest
import torch
from torch.utils.data import TensorDataset

from fedforget import FedforgetError, JobError
from fedforget.agent import SiteAgent
from fedforget.client.tensors import encode_records
from tests.support.federation import Tiny, trained
from tests.support.processes import Process, wait_until
from tests.support.wiretap import Wiretap

QUICK = {"send_to_leaver": True, "generator_steps": 20, "recovery_rounds": 2}


@pytest.fixture(scope="module")
def twins(embedded, tmp_path_factory):
    """The same federation twice: with its data uploaded, and with it at the sites."""
    federation, folder = trained(), tmp_path_factory.mktemp("agents")
    hosted = federation.record(embedded.service)
    remote = federation.record(embedded.service, hosted=False)
    agents = {}
    with Wiretap(embedded.http.base_url.port) as tap:
        try:
            for name, records in federation.clients.items():
                data = folder / f"{name}.safetensors"
                data.write_bytes(
                    encode_records(records.inputs, records.labels, federation.ids[name])
                )
                token = embedded.service.create_token("site", models=[remote.name], client=name)
                agents[name] = Process.fedforget(
                    ["site", "--data", data, "--allow", "gradients", "--allow", "ascent"],
                    folder / name,
                    "Serving",
                    url=tap.url,
                    token=token.token,
                )
            yield SimpleNamespace(hosted=hosted, remote=remote, agents=agents, tap=tap)
        finally:
            for agent in agents.values():
                agent.kill()


@pytest.fixture(autouse=True)
def _each_test_starts_from_the_same_model(embedded, twins):
    yield
    for model in (twins.hosted, twins.remote):
        for request in embedded.service.requests(model=model.name):
            request.cancel()


@pytest.mark.parametrize("granularity", ["client", "instance", "class"])
def test_remote_sites_give_what_hosted_ones_do_and_send_no_record(
    embedded, twins, federation, granularity
):
    scope = {
        "client": {"clients": ["oslo", "lyon"]},
        "instance": {"client": "oslo", "ids": federation.poisoned_ids},
        "class": {"classes": ["three", 8]},
    }[granularity]
    hosted, remote = (
        model.forget(**scope, method="fedcare", parameters={"seed": 7, **QUICK}).wait()
        for model in (twins.hosted, twins.remote)
    )

    results = [embedded.service.checkpoint(r.info.checkpoint_id).sha256 for r in (hosted, remote)]
    assert results[0] == results[1]
    assert [(c["scores"], c["outcome"]) for c in hosted.report()["checks"]] == [
        (c["scores"], c["outcome"]) for c in remote.report()["checks"]
    ]
    assert len(remote.report()["sites"]["remote_on_their_own_word"]) == 4
    assert_nothing_private_was_sent(twins.tap, federation)


def test_the_default_method_gives_the_same_weights_at_remote_sites(embedded, twins, federation):
    requests = [model.forget(clients=["oslo"]).wait() for model in (twins.hosted, twins.remote)]

    assert len({embedded.service.checkpoint(r.info.checkpoint_id).sha256 for r in requests}) == 1
    assert requests[1].report()["steps"][0]["step"] == "lockstep retraining"
    assert requests[1].verdict == "passed"
    assert_nothing_private_was_sent(twins.tap, federation)


def assert_nothing_private_was_sent(tap, federation):
    sent = b"".join(map(bytes, tap.sent))
    assert b"/tensors" in sent  # the tap does see the uploads
    assert b"-record-" not in sent
    words = torch.frombuffer(bytearray(sent + bytes(8)), dtype=torch.uint8)
    private = []
    for records in federation.clients.values():
        features = federation.network.features(federation.original, records)[0]
        private += [records.inputs.flatten(), features.flatten()]
    # Any two neighbouring values of any record or feature vector, at any offset.
    values = torch.cat(private)
    pairs = values.unfold(0, 2, 1)[(values[:-1] != 0) & (values[1:] != 0)].contiguous()
    needles = pairs.view(torch.int64).flatten().unique()
    for offset in range(8):
        length = (len(words) - offset) // 8 * 8
        stream = words[offset : offset + length].clone().view(torch.int64)
        assert not (
            needles[torch.searchsorted(needles, stream).clamp(max=len(needles) - 1)] == stream
        ).any()
    for connection in tap.sent:
        connection.clear()


def test_a_job_shows_the_site_it_waits_for_and_survives_its_restart(twins):
    request = twins.remote.forget(clients=["oslo"], method="retrain", parameters={"rounds": 6})
    wait_until(lambda: request.refresh().info.stage == "retraining")
    twins.agents["turin"].kill()
    wait_until(
        lambda: request.refresh().info.waiting_for == ["turin"] and request.state == "waiting"
    )
    twins.agents["turin"].start()
    assert request.wait().report()["sites"]["absent"] == []


# None of the tests below needs Turin's agent, so it is not started again.
def test_after_the_deadline_a_quorum_is_enough_and_fewer_are_not(twins):
    twins.agents["turin"].kill()
    request = {"clients": ["oslo"], "method": "retrain"}
    quick = {"rounds": 2, "site_deadline": 3}

    report = twins.remote.forget(**request, parameters=quick).wait().report()
    pseudonyms = {client.name: client.pseudonym for client in twins.remote.clients()}
    assert report["sites"]["absent"] == [pseudonyms["turin"]]
    with pytest.raises(JobError, match='no answer from "turin"'):
        twins.remote.forget(**request, parameters={**quick, "quorum": 1}).wait()


def test_an_id_that_a_remote_site_does_not_hold_is_named(twins, federation):
    with pytest.raises(JobError, match=r'1 of the ids .* "007"'):
        twins.remote.forget(client="oslo", ids=[federation.ids["oslo"][0], "007"]).wait()


def test_a_site_cannot_touch_another_sites_work(embedded, twins):
    twins.agents["turin"].kill()
    twins.remote.forget(clients=["oslo"], method="retrain")
    turin, lyon = (
        embedded.http_as(
            embedded.service.create_token("site", models=[twins.remote.name], client=c).token
        )
        for c in ("turin", "lyon")
    )
    work = turin.get("/site/work", params={"wait": 30}).json()
    assert lyon.put(f"/site/work/{work['id']}/reply", json={"error": "x"}).status_code == 404


def test_a_job_that_waits_for_a_site_gives_its_worker_to_another_model(embedded, twins):
    twins.agents["turin"].kill()
    stuck = twins.remote.forget(clients=["oslo"], method="retrain")
    wait_until(lambda: stuck.refresh().info.waiting_for == ["turin"])
    tiny = Tiny(embedded.service)
    tiny.train("a", "b")

    tiny.model.forget(clients=["a"]).wait(60)
    assert stuck.refresh().state == "waiting"


def test_a_site_gets_its_exclusions_and_acknowledges_them(embedded, twins, federation):
    records, ids = federation.clients["graz"], federation.ids["graz"]
    token = embedded.service.create_token("site", models=[twins.remote.name], client="graz").token
    dataset, login = (
        TensorDataset(records.inputs, records.labels),
        {"url": embedded.url, "token": token},
    )
    agent = SiteAgent(dataset, ids, **login)
    twins.remote.forget(client="graz", ids=ids[:2])
    twins.remote.forget(classes=[4])

    def acknowledged():
        return [client.name for client in twins.remote.clients() if client.exclusions_acknowledged]

    assert acknowledged() == []
    expected = [row for row, label in enumerate(records.labels) if row >= 2 and label != 4]
    assert agent.retained_indices() == expected
    assert acknowledged() == ["graz"]
    with pytest.raises(FedforgetError, match=r"shape \[64\]"):
        SiteAgent(TensorDataset(records.inputs.flatten(1), records.labels), **login)

"""Sites that are absent, on the wrong file, or wrong in what they send."""

import csv
import itertools
from dataclasses import replace

import pytest
import torch
from sqlalchemy import select

import fedforget
from fedforget import JobError
from fedforget.agent import SiteAgent
from fedforget.ml.federation.sites.base import Reply
from fedforget.ml.models.records import Records
from fedforget_server.erasures.tables.jobs import Artifact
from fedforget_server.registry import clients, datasets
from fedforget_server.registry.models import get_model
from fedforget_server.sites import absences
from fedforget_worker import remote_sites
from tests.support.agents import agent_for, serving
from tests.support.checks import stored_keys

QUICK = {"method": "retrain", "parameters": {"site_deadline": 1}}
ROUNDS = {"method": "retrain", "parameters": {"rounds": 3}}


@pytest.fixture
def model(server, federation):
    """Oslo's records stay at its site. The others are hosted."""
    model = federation.record(server.service, hosted=False)
    for name, records in federation.clients.items():
        if name != "oslo":
            model.upload_dataset(name, records.inputs, records.labels)
    return model


@pytest.fixture
def poisoned_rows(federation):
    return [federation.ids["oslo"].index(name) for name in federation.poisoned_ids]


def test_ids_that_nobody_checked_do_not_pass_and_no_later_verdict_speaks_for_them(server, model):
    server.service.create_token("site", models=[model.name], client="oslo")
    mistyped = server.finish(model, client="oslo", ids=["osol-record-0001"], **QUICK)
    later = server.finish(model, clients=["lyon"], **QUICK)

    assert mistyped.verdict == "inconclusive"
    assert "nobody has checked them" in mistyped.info.summary
    assert later.report()["scope"]["other_requests_audited"] == 0


def test_a_pass_opens_with_the_site_that_was_dropped(server, model, federation):
    request = server.finish(model, client="lyon", ids=[0])
    assert request.verdict == "passed"
    assert request.info.summary.startswith("1 of the remaining clients took no part")


def test_without_a_holdout_an_absent_site_keeps_quality_in_doubt(server, federation):
    model = federation.record(server.service, hosted=False, holdout=False)
    for name in ("turin", "lyon"):
        model.upload_dataset(name, federation.clients[name].inputs, federation.clients[name].labels)
    request = server.finish(model, clients=["oslo"])
    assert request.verdict == "inconclusive"
    assert "did not answer" in request.info.summary


def test_an_agent_that_restarts_on_a_reordered_file_keeps_the_same_records_out(
    server, model, federation, poisoned_rows
):
    oslo = federation.clients["oslo"]
    with serving(agent_for(server, model, "oslo", oslo)):
        request = server.finish(model, client="oslo", ids=poisoned_rows, **QUICK)
    order = torch.randperm(len(oslo))
    restarted = agent_for(server, model, "oslo", oslo[order])

    assert request.verdict == "passed"
    assert (
        sorted({*range(len(oslo))} - {*order[restarted.retained_indices()].tolist()})
        == poisoned_rows
    )
    with serving(restarted), pytest.raises(JobError, match="another order"):
        server.finish(model, client="oslo", ids=[0], **QUICK)


def test_an_agent_on_the_wrong_file_does_not_pass(server, model, federation, poisoned_rows):
    oslo, other = federation.clients["oslo"], federation.test
    with (
        serving(agent_for(server, model, "oslo", other)),
        pytest.raises(JobError, match=f"holds {len(other)} records"),
    ):
        server.finish(model, client="oslo", ids=poisoned_rows, **QUICK)
    [request] = server.service.requests(model=model.name)

    def verdict_on(records):
        request.retry()
        with serving(agent_for(server, model, "oslo", records)):
            server.run_next_job(model)
        return request.wait(0).verdict

    assert verdict_on(oslo) == "passed"
    assert verdict_on(Records.of(oslo.inputs * 1.01, oslo.labels)) == "inconclusive"
    assert not request.report()["exact"]


@pytest.mark.parametrize(
    ("verdict", "words"), [("inconclusive", "far more"), ("passed", "another number")]
)
def test_a_site_that_stays_is_held_to_the_size_that_it_trained_on(
    server, model, federation, verdict, words
):
    served = federation.clients["oslo"][10:] if verdict == "passed" else federation.test
    with serving(agent_for(server, model, "oslo", served)):
        request = server.finish(model, client="lyon", ids=[0], **QUICK)
    assert request.verdict == verdict
    assert words in request.info.summary


def test_two_sites_on_one_file_do_not_pass(server, model, federation):
    with serving(agent_for(server, model, "oslo", federation.clients["lyon"])):
        request = server.finish(model, clients=["lyon"], **QUICK)
    assert request.verdict == "inconclusive"
    assert "begin with the same records" in request.info.summary


def test_only_an_operator_sees_which_ids_matched_nothing(server, model, federation):
    agent = agent_for(server, model, "oslo", federation.clients["oslo"], federation.ids["oslo"])
    with serving(agent), pytest.raises(JobError, match="patient-007"):
        server.finish(model, client="oslo", ids=["patient-007"], **QUICK)
    auditor = fedforget.connect(server.url, server.service.create_token("auditor").token)

    [seen] = auditor.requests(model=model.name)
    assert "1 of the ids match no record" in seen.info.error
    assert "patient-007" not in seen.info.model_dump_json()


def with_nan(reply):
    return replace(reply, weights={n: w * torch.nan for n, w in reply.weights.items()})


def with_a_huge_count(reply):
    return (
        replace(reply, summary=replace(reply.summary, examples=10**9)) if reply.weights else reply
    )


def with_a_short_census(reply):
    census = reply.summary.census and replace(reply.summary.census, retained_by_class=[5])
    return replace(reply, summary=replace(reply.summary, census=census))


def with_a_score_over_one(reply):
    scores = {
        t: {m: replace(e, value=7) for m, e in s.items()} for t, s in reply.summary.scores.items()
    }
    return Reply(replace(reply.summary, scores=scores), reply.weights)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (with_nan, "NaN"),
        (with_a_huge_count, "1000000000 records"),
        (with_a_short_census, "one a class"),
        (with_a_score_over_one, "score of 7"),
    ],
)
def test_a_faulty_site_is_named(server, model, federation, spoil, words):
    class Faulty(SiteAgent):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            honest = self._site.carry_out
            self._site.carry_out = lambda order, inputs: spoil(honest(order, inputs))

    agent = agent_for(server, model, "oslo", federation.clients["oslo"], kind=Faulty)
    with serving(agent), pytest.raises(JobError, match=f'Site "oslo" .*{words}'):
        server.finish(model, client="lyon", ids=[0], method="retrain", parameters={"rounds": 1})


def test_a_remote_leavers_records_are_purged_from_the_holdout(server, model, federation):
    oslo, test = federation.clients["oslo"], federation.test
    model.upload_holdout(
        torch.cat([test.inputs, oslo.inputs[:9]]), torch.cat([test.labels, oslo.labels[:9]])
    )
    with serving(agent_for(server, model, "oslo", oslo)):
        request = server.finish(model, clients=["oslo"], **QUICK)
    request.promote(override_reason="for the test")

    assert any("9 of its records" in each["note"] for each in request.report()["assumptions"])
    destroyed = {items.kind: items.count for items in request.purge().destroyed}
    assert destroyed["copies in the hold-out and probes"] == 9
    with server.backend.read() as db:
        [holdout] = datasets.by_name(db, model.name, "holdout").values()
        stored = get_model(db, model.name)
    with datasets.opened(server.backend, stored, holdout) as file:
        assert torch.equal(torch.from_numpy(file.read("inputs")), test.inputs)


def failing(agent, when):
    """Its orders raise, as a bad disk would make them, whenever `when(order)` says so."""
    honest = agent._site.carry_out

    def carry_out(order, inputs):
        if when(order):
            raise OSError("the disk did not answer")
        return honest(order, inputs)

    agent._site.carry_out = carry_out
    return agent


def test_one_passing_error_at_a_site_does_not_fail_the_job(server, model, federation):
    errors = [True]
    agent = agent_for(server, model, "oslo", federation.clients["oslo"])
    with serving(failing(agent, lambda order: order.op == "train" and errors and errors.pop())):
        request = server.finish(model, clients=["lyon"], **ROUNDS)
    assert not errors
    assert request.report()["sites"]["absent"] == []


def test_a_repeated_order_leaves_out_what_was_excluded_since_its_first_try(
    server, model, federation
):
    excluded = []

    def fails_once(order):
        if order.op == "train":
            excluded.append(len(order.exclude.marks))
            if len(excluded) == 1:
                model.forget(client="oslo", ids=[0], **ROUNDS)
                return True
        return False

    agent = agent_for(server, model, "oslo", federation.clients["oslo"])
    with serving(failing(agent, fails_once)):
        server.finish(model, clients=["lyon"], **ROUNDS)
    assert excluded[:2] == [0, 1]


def saved_progress(server, model):
    with server.backend.read() as db:
        return db.scalars(select(Artifact).filter_by(model_name=model.name, kind="progress")).all()


def fail_in_the_third_round(server, model, records, monkeypatch, **request):
    monkeypatch.setattr(remote_sites, "PAUSES", (0, 0))
    rounds = itertools.count(1)
    agent = agent_for(server, model, "oslo", records)
    filed = model.forget(**request, **ROUNDS)
    with serving(failing(agent, lambda order: order.op == "train" and next(rounds) >= 3)):
        server.run_next_job(model)
    with pytest.raises(JobError, match='Site "oslo" could not do its part: OSError'):
        filed.wait(0)
    return filed


@pytest.mark.parametrize(("first_file", "resumed"), [("oslo", 2), ("lyon", None)])
def test_a_retry_goes_on_from_a_failed_job_unless_a_site_has_changed_its_file(
    server, model, federation, monkeypatch, first_file, resumed
):
    records = federation.clients[first_file]
    request = fail_in_the_third_round(server, model, records, monkeypatch, clients=["lyon"])
    assert saved_progress(server, model)

    request.retry()
    with serving(agent_for(server, model, "oslo", federation.clients["oslo"])):
        server.run_next_job(model)
    assert request.wait(0).report()["steps"][0]["resumed_after_round"] == resumed
    assert not saved_progress(server, model)


def test_a_failed_jobs_progress_does_not_outlive_a_purge(server, model, federation, monkeypatch):
    oslo = federation.clients["oslo"]
    fail_in_the_third_round(server, model, oslo, monkeypatch, clients=["lyon"]).cancel()
    [progress] = saved_progress(server, model)
    with serving(agent_for(server, model, "oslo", oslo)):
        request = server.finish(model, clients=["turin"], **ROUNDS)
    request.promote(override_reason="for the test")
    request.purge()
    assert progress.blob_key not in stored_keys(server, model)


def test_a_site_that_missed_its_deadline_is_not_waited_for_again_until_it_is_heard_from(
    server, model, monkeypatch
):
    site = server.http_as(
        server.service.create_token("site", models=[model.name], client="oslo").token
    )

    def patience(deadline):
        with server.backend.read() as db:
            return absences.patience(db, clients.require(db, model.name, ["oslo"])[0], deadline)

    monkeypatch.setattr(absences, "SHORT_WAIT", 0.1)
    assert patience(1) == 1
    server.finish(
        model, clients=["lyon"], method="retrain", parameters={"rounds": 1, "site_deadline": 1}
    )
    assert (patience(1), patience(2)) == (0.1, 2)
    site.put("/site/heartbeat")
    assert patience(1) == 1


def test_a_site_fetches_each_set_of_weights_and_a_long_list_of_ids_once(server, model, federation):
    oslo, fetched = federation.clients["oslo"], []
    agent = agent_for(server, model, "oslo", oslo)
    agent._transport._http.event_hooks["response"] = [fetched.append]
    with serving(agent):
        request = server.finish(model, client="oslo", ids=range(110), **ROUNDS)

    files = [(r.url.path.split("/")[-1], r.headers["etag"]) for r in fetched if "etag" in r.headers]
    assert len(files) == len({sha256 for _, sha256 in files})
    assert sum(name.startswith("marks-of-") for name, _ in files) == 1
    offered = [r.json() for r in fetched if r.url.path == "/site/work"]
    trained = [w["order"] for w in offered if w and w["order"]["op"] == "train"]
    assert {len(order["exclude"]["marks"]) for order in trained} == {0}
    with agent.log.path.open() as log:
        used = {line["records"] for line in csv.DictReader(log) if line["order"] == "train"}
    assert str(len(oslo) - 110) in used
    assert request.report()["exact"]

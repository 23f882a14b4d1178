"""One job for many requests, each of which stays a case of its own."""

import json
from datetime import timedelta

import pytest
import torch
from sqlalchemy import event, update

from fedforget import FedforgetError
from fedforget.evidence import statements
from fedforget.evidence.verification import verify_file
from fedforget.ml.models.records import Records
from fedforget.protocol.api.requests import UnlearnRequestIn
from fedforget_server.access.callers import Caller
from fedforget_server.core.database import Table, now
from fedforget_server.erasures import lifecycle, requests
from fedforget_server.erasures.reports import parts
from fedforget_server.erasures.tables.jobs import Job
from fedforget_worker import execution
from tests.support.agents import agent_for, serving
from tests.support.checks import refused
from tests.support.federation import unique_name

ANYWAY = {"override_reason": "for the test"}
RETRAIN = {"method": "retrain", "parameters": {"rounds": 1}}


@pytest.fixture
def model(tiny):
    tiny.train("a", "b", "c")
    for client in "abc":
        tiny.host(client)
    return tiny.model


def one_record(model, row, **options):
    return model.forget(client="a", ids=[f"a-{row}"], **RETRAIN | options)


def jobs_of(*filed):
    return [request.refresh().job_id for request in filed]


def destroyed(server, request):
    receipt = statements.read(server.http.get(f"/unlearn-requests/{request.id}/receipt").json())
    return {items["kind"]: items["count"] for items in receipt.predicate["destroyed"]}


def test_each_request_of_a_batch_has_its_own_verdict_report_and_receipt(
    server, federation, tmp_path
):
    model, ids = federation.record(server.service, holdout=False), federation.ids
    graz, lyon = federation.clients["graz"], federation.clients["lyon"]
    inputs, labels = (
        torch.cat([a, b[:10]]) for a, b in [(graz.inputs, lyon.inputs), (graz.labels, lyon.labels)]
    )
    model.upload_dataset("graz", inputs, labels)  # too few copies to show among all 47 records
    cases = [
        {"client": "turin", "ids": ids["turin"][:7], "reference": "DSR-1"},
        {"client": "turin", "ids": ids["turin"][7:20], "reference": "DSR-2"},
        {"client": "oslo", "ids": ids["oslo"][:17], "reference": "DSR-3"},
        {"client": "lyon", "ids": ids["lyon"][:10], "reference": "DSR-4"},
    ]
    filings = model.forget_all(cases, method="retrain", parameters={"tolerance": 0.2})
    filed = first, second, alone, copied = [filing.request for filing in filings]
    server.run_next_job(model)

    assert server.run_next_job(model) is None
    assert len(set(jobs_of(*filed))) == 1
    assert [each.verdict for each in filed] == ["passed"] * 3 + ["inconclusive"], first.info.summary
    assert "10 of the 10 records have an exact copy" in copied.info.summary
    for request, counts in [(first, set()), (second, set()), (alone, {17}), (copied, {10})]:
        report = request.report()
        scores = [
            report["accuracy"]["forgotten"],
            *report["accuracy"]["forgotten_by_client"].values(),
        ]
        assert {each["original"]["count"] for each in scores if each} == counts
        shown = json.dumps(
            [report, [e.details for e in server.service.audit_log(request=request.id)]]
        )
        others = [each for each in filed if each is not request]
        assert not [o for o in others if o.id in shown or o.info.reference in shown]
        assert ("exact copy" in shown) == (request is copied)
    assert "3 other requests" in first.download_report(tmp_path / "report.html").read_text()

    assert second.promote().requests == [first.id, second.id, alone.id]
    copied.set_legal_hold(True, "A claim")
    with refused(409, "legal-hold", copied.id):
        first.purge()
    copied.set_legal_hold(False, "Settled")
    in_all = {items.kind: items.count for items in first.purge().destroyed_in_all}
    assert in_all["hosted records"] == 37
    assert [destroyed(server, each)["hosted records"] for each in filed[:3]] == [7, 13, 17]
    assert destroyed(server, alone)["deltas"] == in_all["deltas"] / 2 == len(federation.rounds)
    assert (copied.refresh().info.promoted_at, copied.info.purged_at) == (None, None)
    (key := tmp_path / "key.pem").write_text(server.service.signing_keys())
    bundle, head = alone.download_evidence(tmp_path / "b"), model.download_head(tmp_path / "w")
    assert verify_file(bundle, key, checkpoint=head).verdict == "passed"


def test_a_report_claims_no_test_and_no_gap_that_was_of_anothers_data(server, federation):
    """The registered weights are trained, so the audit tests whether they are clean."""
    clients, ids = federation.clients, federation.ids
    start = federation.train(federation.start, {"lyon": clients["lyon"]}, 3)[-1][1]
    model = server.service.register_model(
        unique_name(),
        federation.network.load(start),
        architecture=federation.network.spec.architecture,
        input_shape=federation.network.spec.input_shape,
        clean_start=True,
    )
    for name, records in clients.items():
        model.upload_dataset(name, records.inputs, records.labels, ids[name])
    model.upload_holdout(federation.test.inputs, federation.test.labels)

    def reports_on(*cases):
        named = [{"client": client, "ids": ids[client][rows]} for client, rows in cases]
        filed = [filing.request for filing in model.forget_all(named, **RETRAIN)]
        server.run_next_job(model)
        return [request.report() for request in filed]

    reports = reports_on(("turin", slice(1)), ("turin", slice(1, 40)), ("graz", slice(40)))
    starts = [a for each in reports for a in each["assumptions"] if a["name"] == "clean-start"]
    assert [each["status"] for each in starts] == ["trusted", "trusted", "tested"]
    tested, _ = reports_on(("graz", slice(40)), ("oslo", slice(1)))
    assert tested["checks"]
    [gap] = [each["why"] for each in tested["not_run"] if "too few" in each["why"]]
    assert gap.endswith(parts.MAY_BE_OF_ANOTHERS)


@pytest.fixture
def clean_and_copied(server, federation):
    """A batch of two. Another site and the hold-out have copies of the second one's records."""
    model, test = federation.record(server.service), federation.test
    graz, lyon = federation.clients["graz"], federation.clients["lyon"][:10]
    inputs, labels = torch.cat([graz.inputs, lyon.inputs]), torch.cat([graz.labels, lyon.labels])
    model.upload_dataset("graz", inputs, labels)
    model.upload_holdout(
        torch.cat([test.inputs, lyon.inputs]), torch.cat([test.labels, lyon.labels])
    )
    cases = [{"client": name, "ids": federation.ids[name][:10]} for name in ("turin", "lyon")]
    filings = model.forget_all(cases, method="retrain", parameters={"tolerance": 0.2})
    server.run_next_job(model)
    return [filing.request for filing in filings]


def test_the_reason_for_overriding_one_request_is_not_told_of_another(server, clean_and_copied):
    clean, copied = clean_and_copied
    assert copied.promote(override_reason="Mrs Ito agrees").requests == [clean.id, copied.id]
    events = server.service.audit_log(model=clean.info.model, action="request.promoted")
    assert [(e.details["overridden"], e.note) for e in events] == [
        (False, None),
        (True, "Mrs Ito agrees"),
    ]


def test_a_receipt_counts_no_copies_of_a_request_that_stays_open(server, clean_and_copied):
    clean, _ = clean_and_copied
    assert clean.promote().requests == [clean.id]
    in_all = {items.kind: items.count for items in clean.purge().destroyed_in_all}
    assert in_all["copies in the hold-out and probes"] == 10  # they might have been its own
    assert "copies in the hold-out and probes" not in destroyed(server, clean)
    assert "were copies" not in json.dumps(clean.report())


def test_a_bad_id_at_a_remote_site_fails_alone_and_may_be_cancelled(server, tiny, model):
    tiny.train("a", "d")
    inputs = torch.randn(12, 4)
    inputs[2] = inputs[1]  # two people's records with the same values
    agent = agent_for(
        server, model, "d", Records.of(inputs, torch.arange(12) % 3), [f"d-{n}" for n in range(12)]
    )
    bad, *good = (
        model.forget(client="d", ids=[name], **RETRAIN) for name in ("d-99", "d-0", "d-3", "d-1")
    )
    twin = model.forget(client="d", ids=["d-2"], method="retrain", parameters={"rounds": 2})
    with serving(agent):
        server.run_next_job(model)

    assert [each.refresh().state for each in (bad, *good)] == ["failed"] + ["succeeded"] * 3
    assert "d-99" in bad.info.error
    asked = good[0].report()["sites"]["asked_for"].values()
    assert sum(orders.get("bind", 0) for orders in asked) == 3  # for all, then for each twin
    bad.cancel()
    twin.cancel()
    assert sorted({*range(12)} - {*agent.retained_indices()}) == [0, 1, 3]
    with refused(409, "lacks-cancelled-data", twin.id):
        good[0].promote(**ANYWAY)
    twin.retry()
    assert good[0].promote(**ANYWAY).requests == [each.id for each in good]


def test_a_request_that_comes_during_a_job_waits_for_the_next(server, model):
    first, second = one_record(model, 0), one_record(model, 1)
    other = one_record(model, 2, parameters={"rounds": 2})
    lease = lifecycle.claim(server.backend, model.name)
    late, later = one_record(model, 3), one_record(model, 4)

    assert execution.attempt(server.backend, lease) is None
    batch, _, between, following, _ = jobs = jobs_of(first, second, other, late, later)
    assert jobs == [batch, batch, between, following, following]
    assert [each.state for each in (second, other, late)] == ["succeeded", "queued", "queued"]
    other.cancel().retry().cancel()
    server.run_next_job(model)
    assert later.promote(**ANYWAY).requests == [first.id, second.id, late.id, later.id]
    assert first.purge().batch_size == 4
    assert (first.report()["own_job"], first.report()["attempts"]) == (False, 2)


def test_a_cancellation_leaves_its_batch_and_no_result_lacks_its_data(server, model):
    early, during, after, *rest = filed = [one_record(model, row) for row in range(5)]
    repeat, [job] = one_record(model, 4), set(jobs_of(*filed))
    early.cancel()
    lifecycle.claim(server.backend, model.name)
    repeat.cancel()  # another request names its data
    assert (jobs_of(during, after), after.state, after.info.batch_size) == ([job] * 2, "running", 4)
    assert server.http.get(f"/jobs/{job}").json()["request_id"] == during.id

    during.cancel()
    assert (job in jobs_of(after, *rest), after.state) == (False, "queued")
    server.run_next_job(model)
    after.cancel()
    with refused(409, "lacks-cancelled-data", after.id):
        rest[0].promote(**ANYWAY)
    rest[0].retry()
    server.run_next_job(model)
    assert rest[1].promote(**ANYWAY).requests == [each.id for each in rest]
    assert rest[0].purge().batch_size == 2
    assert [each.refresh().info.checkpoint_id for each in (early, during)] == [None, None]


def test_edits_share_no_job_and_never_pass_on_records_that_were_tested_together(server, federation):
    model, poisoned = federation.record(server.service), federation.poisoned_ids
    oslo = federation.clients["oslo"]
    stays = torch.tensor([name not in poisoned for name in federation.ids["oslo"]])
    clean = federation.train(federation.start, federation.clients | {"oslo": oslo[stays]}, 12)[-1][
        1
    ]
    edit = {"checkpoint": model.upload_checkpoint(clean).id, "tolerance": 0.2}
    many, one = (
        model.forget(client="oslo", ids=ids, method="external", parameters=edit)
        for ids in (poisoned, [federation.ids["oslo"][int(stays.nonzero()[0])]])
    )
    for _ in range(2):
        server.run_next_job(model)

    assert len(set(jobs_of(many, one))) == 2
    assert (many.verdict, one.verdict) == ("passed", "inconclusive")  # the upload trained on it
    assert one.info.summary == parts.TESTED_TOGETHER
    assert (bool(many.report()["checks"]), one.report()["checks"]) == (True, [])


def test_one_run_of_the_pipeline_serves_a_batch(server, tiny, model):
    first, second = (model.forget(clients=[client], method="pipeline") for client in "ab")
    server.run_next_job(model)
    run = second.start_run()
    run.record_round(1, result=run.weights, clients={"c": 12}, trust_base=True)
    run.finish()
    server.run_next_job(model)
    assert first.promote(**ANYWAY).requests == [first.id, second.id]


def test_requests_gather_until_their_turn_and_are_excluded_at_once(server, tiny, model):
    turn = model.schedule("7d").next_run_at
    first, second = model.forget(clients=["b"], **RETRAIN), one_record(model, 0)

    assert timedelta(days=6.99) < turn - now() < timedelta(days=7)
    assert (first.info.starts_at, model.schedule("1 week").waiting) == (turn, 2)
    assert (server.run_next_job(model), model.refresh().info.has_open_job) == (None, False)
    with refused(409, "forgotten-client"):
        tiny.train("b")
    assert model.schedule(timedelta(hours=1)).next_run_at < turn

    urgent = one_record(model, 1, parameters={"rounds": 2}, urgent=True)
    lease = lifecycle.claim(server.backend, model.name)
    with server.backend.write() as db:
        db.execute(update(Job).filter_by(id=first.job_id).values(scheduled_for=now()))
    assert (lease.job_id, lifecycle.claim(server.backend, model.name)) == (urgent.job_id, None)
    urgent.cancel()
    server.run_next_job(model)
    assert second.refresh().state == "succeeded"


@pytest.mark.parametrize("cause", ["urgent", "expedited", "deadline", "held", "no schedule"])
def test_a_batch_runs_before_its_turn_if_one_request_needs_that(server, model, cause):
    model.schedule("31d")
    waiting = one_record(model, 0)
    options = {
        "urgent": {"urgent": True},
        "deadline": {"received_on": now().date() - timedelta(25)},
        "held": {"hold_training": True},
    }
    other = one_record(model, 1, **options.get(cause, {}))
    if cause == "expedited":
        other.expedite()
    if cause == "no schedule":
        model.schedule(None)

    assert waiting.info.starts_at.date() == waiting.info.due_on - timedelta(7)
    assert lifecycle.claim(server.backend, model.name).job_id == waiting.job_id == other.job_id


def test_a_file_of_cases_is_filed_once_and_a_bad_one_stops_no_other(server, model, tmp_path):
    (path := tmp_path / "cases.csv").write_text(
        "reference,received on,client,record\nA,2020-01-31,a,a-1\nB,2020-02-01,a,a-77\n"
    )
    answer = server.cli("forget", model.name, "--cases", path, "--method", "retrain", "--json")
    good, bad = json.loads(answer.stdout)
    assert (answer.returncode, good["due_on"], bad["line"], bad["id"]) == (1, "2020-02-29", 3, None)
    assert '"a-77"' in bad["error"]

    cases = [
        {"reference": "A", "received_on": "2020-01-31", "ids": ["a-1"]},
        {"reference": "B", "received_on": "2020-02-01", "ids": ["a-7"]},
    ]
    with pytest.raises(FedforgetError, match="Case 3, ground"):
        model.forget_all([*cases, {"ids": ["a-2"], "ground": "whim"}], client="a")
    again, mended = model.forget_all(cases, client="a", method="retrain")
    assert (again.request.id, again.is_new, mended.is_new) == (good["id"], False, True)
    assert lifecycle.claim(server.backend, model.name).job_id == mended.request.job_id


def test_a_case_for_every_site_is_no_repeat_of_one_for_a_single_site(model):
    for client in "abc":
        people = [f"{client}{row}" for row in range(12)]
        model.upload_dataset(client, torch.randn(12, 4), torch.arange(12) % 3, subjects=people)
    cases = [{"client": "a"}, {}, {}]
    narrow, wide, again = model.forget_all(cases, subjects=["a1"], reference="A", **RETRAIN)
    assert narrow.request.id != wide.request.id == again.request.id


def test_filing_reads_nothing_more_for_the_requests_before_it(server, tiny, model):
    people = [f"p-{row}" for row in range(12)]
    model.upload_dataset("a", torch.randn(12, 4), torch.arange(12) % 3, subjects=people)
    backend, caller = server.backend, Caller("admin", "admin")

    def cost_of(**scope):
        body, seen = UnlearnRequestIn(model=model.name, granularity="instance", **scope), []

        def count(*_):
            seen.append(1)

        counted = [(backend.database.engine, "before_cursor_execute"), (Table, "load")]
        for target, name in counted:
            event.listen(target, name, count, **{"propagate": True} if target is Table else {})
        requests.accept(backend, body, caller, None)
        for target, name in counted:
            event.remove(target, name, count)
        return len(seen)  # of statements and rows

    cost_of(client="b", ids=["b-0"])  # the first also makes the job
    before = cost_of(client="b", ids=["b-1"]), cost_of(subjects=["p-0"])
    model.forget_all([{"client": "b", "ids": [f"b-{n}"]} for n in range(3, 7)])
    model.forget_all([{"subjects": [person]} for person in people[2:6]])
    assert (cost_of(client="b", ids=["b-2"]), cost_of(subjects=["p-1"])) == before

from datetime import date

import pytest
import torch
from safetensors.torch import load_file

from fedforget import JobError
from fedforget.evidence.verification import verify_file
from fedforget_server.erasures.legal import due_date
from tests.support.checks import refused

ANYWAY = {"override_reason": "for the test"}


@pytest.fixture
def model(tiny):
    tiny.train("a", "b", "c")
    return tiny.model


def test_a_request_is_accepted_with_a_location_and_has_no_result_yet(server, model):
    body = {"model": model.name, "granularity": "client", "clients": ["a"]}
    answer = server.http.post("/unlearn-requests", json=body)

    assert answer.status_code == 202
    shown = server.http.get(answer.headers["location"]).json()
    assert (shown["state"], shown["progress"], shown["verdict"]) == ("queued", 0, None)
    assert server.http.get(f"/jobs/{shown['job_id']}").json()["request_id"] == shown["id"]
    for part in ("checkpoint", "report"):
        assert server.http.get(f"{answer.headers['location']}/{part}").status_code == 409


def test_a_repeated_request_is_a_case_of_its_own_and_counts_as_an_attempt(server, model):
    first = server.finish(model, clients=["a", "b"], reference="DSR-1")
    second = server.finish(
        model, clients=["b", "a", "a"], reference="DSR-2", received_on=date(2020, 1, 1)
    )

    [overdue] = server.service.requests(model=model.name, overdue=True)
    assert (overdue.id, overdue.info.reference) == (second.id, "DSR-2")
    assert (second.report()["request"], second.report()["attempts"]) == (second.id, 2)
    assert second.promote(**ANYWAY).requests == [first.id, second.id]
    first.purge()
    third = server.finish(model, clients=["a"])  # though ConDa has no history of it any more
    assert third.report()["steps"][0]["step"] == "reuse"
    third.promote(**ANYWAY)
    third.purge()


def test_exclusion_starts_at_acceptance_and_ends_with_cancel(tiny, model):
    request = model.forget(clients=["a"])
    with refused(409, "forgotten-client", '"a"', request.id):
        tiny.train("a", "b")
    tiny.train("b")
    with pytest.raises(JobError, match="cancelled"):
        request.cancel().wait()
    tiny.train("a")


def test_a_later_request_builds_on_an_earlier_result(server, model, tmp_path):
    first = server.finish(model, clients=["a"])
    second = server.finish(model, clients=["b"])

    assert second.report()["input"]["checkpoint"] == first.info.checkpoint_id
    before, after = (load_file(r.download(tmp_path / r.id))["3.weight"] for r in (first, second))
    assert (before == 0).any()
    assert (after[before == 0] == 0).all()
    assert second.promote(**ANYWAY).requests == [first.id, second.id]


def test_a_later_request_takes_on_an_earlier_one_that_training_has_passed(
    server, tiny, model, tmp_path
):
    first = server.finish(model, clients=["a"])
    tiny.train("b", "c")
    second = server.finish(model, clients=["b"])

    assert second.report()["input"]["checkpoint"] == model.head
    assert second.report()["scope"]["other_requests_audited"] == 1
    first.retry()
    second.promote(**ANYWAY)
    scope = server.http.get(f"/unlearn-requests/{first.id}/scope")
    (tmp_path / "scope.json").write_bytes(scope.content)
    first.purge()  # its evidence is now that of the job whose result is in the model
    assert server.run_next_job(model) is None
    (key := tmp_path / "key.pem").write_text(server.service.signing_keys())
    bundle, head = first.download_evidence(tmp_path / "b"), model.download_head(tmp_path / "w")
    verify_file(bundle, key, checkpoint=head, scope=tmp_path / "scope.json")
    assert (first.report()["request"], first.report()["job"]) == (first.id, second.job_id)


def test_a_result_that_built_on_a_cancelled_request_waits_for_a_retry_of_either(server, model):
    first, second = (server.finish(model, clients=[client]) for client in "ab")
    first.cancel()
    with refused(409, "lacks-cancelled-data", first.id):
        second.promote(**ANYWAY)
    first.retry()
    assert second.promote(**ANYWAY).requests == [first.id, second.id]


def test_only_a_passed_result_is_promoted_without_a_reason(server, model):
    request, head = server.finish(model, clients=["a"]), model.head
    with refused(409, "not-passed", "inconclusive"):
        request.promote()
    request.promote(dry_run=True, **ANYWAY)
    assert model.refresh().head == head
    request.promote(**ANYWAY)
    assert model.refresh().head == request.info.checkpoint_id
    with refused(409, "already-promoted"):
        request.cancel()


def test_later_rounds_are_set_aside_only_by_choice(server, tiny, model):
    request = server.finish(model, clients=["a"])
    tiny.train("b")
    superseded = model.head
    with refused(409, "training-went-on", "1 round"):
        request.promote(**ANYWAY)

    assert request.promote(set_aside_rounds=True, **ANYWAY).rounds_set_aside == 1
    assert [past.set_aside for past in model.rounds()] == [False, True]
    with refused(409, "stale-base"):
        model.record_round(3, tiny.updates("b"), base=superseded)


def test_a_result_that_would_undo_a_promoted_erasure_is_refused_until_retried(server, tiny, model):
    first = server.finish(model, clients=["a"])
    tiny.train("b", "c")
    second = server.finish(model, clients=["b"])
    first.promote(set_aside_rounds=True, **ANYWAY)
    with refused(409, "overtaken", "Retry"):
        second.promote(set_aside_rounds=True, **ANYWAY)
    second.retry()
    server.run_next_job(model)
    assert second.promote(**ANYWAY).requests == [second.id]


def test_training_can_be_held_until_promotion(server, tiny, model):
    request = server.finish(model, clients=["a"], hold_training=True)
    with refused(409, "training-held", request.id):
        tiny.train("b")
    request.promote(**ANYWAY)
    tiny.train("b")


def test_promotion_on_pass_happens_only_on_a_pass(server, federation):
    model = federation.record(server.service)
    options = {"clients": ["oslo"], "promote_on_pass": True}
    untouched = {"checkpoint": model.upload_checkpoint(federation.original).id}

    placebo = server.finish(model, method="external", parameters=untouched, **options)
    assert (placebo.verdict, placebo.info.promoted_at) == ("failed", None)
    honest = server.finish(model, **options)
    assert model.refresh().head == honest.info.checkpoint_id


def test_a_client_comes_back_only_by_readmission(server, tiny, model):
    request = server.finish(model, clients=["a"])
    request.promote(**ANYWAY)
    with refused(409, "erasure-unfinished"):
        model.readmit("a", "new consent")
    request.purge()
    with refused(409, "forgotten-client"):
        tiny.train("a")

    model.readmit("a", "new consent")
    tiny.train("a", "b")
    assert server.finish(model, clients=["a"]).id != request.id
    [event] = server.service.audit_log(model=model.name, action="client.readmitted")
    assert event.note == "new consent"


def test_the_preflight_says_what_each_method_lacks_and_stores_nothing(server, tiny, model):
    def options():
        return {option.method: option for option in model.preflight(clients=["a"]).methods}

    assert [name for name, option in options().items() if option.available] == [
        "auto",
        "conda",
        "pipeline",
    ]
    assert '"a" has no uploaded data set' in options()["fedcare"].missing[0]
    for client in "abc":
        tiny.host(client)
    assert all(option.available for option in options().values())
    assert [name for name, option in options().items() if not option.seconds] == ["pipeline"]
    assert model.preflight(clients=["a"]).audit_missing == ["there is no hold-out"]
    assert server.service.requests(model=model.name) == []


def test_a_model_without_history_can_be_retrained_but_not_dampened(server, tiny, tmp_path):
    for client in "abc":
        tiny.host(client)
    with refused(409, "method-unavailable", "no recorded history"):
        tiny.model.forget(clients=["a"], method="conda")
    with refused(409, "method-unavailable", '"rounds"'):
        tiny.model.forget(clients=["a"], method="retrain")
    request = server.finish(tiny.model, clients=["a"], method="retrain", parameters={"rounds": 1})

    # Registered weights are not assumed clean, so retraining owes nothing to them.
    pair = [load_file(request.download(tmp_path / "w"))["3.weight"], tiny.head()["3.weight"]]
    assert abs(torch.stack([w.flatten() for w in pair]).corrcoef()[0, 1]) < 0.05


@pytest.mark.parametrize(
    ("received", "months", "due"),
    [
        ("2026-03-05", 0, "2026-04-05"),
        ("2026-01-31", 0, "2026-02-28"),
        ("2024-01-31", 0, "2024-02-29"),
        ("2026-01-31", 1, "2026-03-31"),
        ("2025-11-30", 2, "2026-02-28"),
    ],
)
def test_due_dates_go_by_calendar_months(received, months, due):
    assert due_date(date.fromisoformat(received), months) == date.fromisoformat(due)


def test_a_request_is_overdue_until_it_is_purged(server, model):
    def listed(**filters):
        return [request.id for request in server.service.requests(model=model.name, **filters)]

    late = server.finish(model, clients=["a"], received_on=date(2020, 1, 31), reference="DSR-7")
    fresh = model.forget(clients=["b"], ground="consent-withdrawn")
    assert listed(overdue=True) == listed(state="succeeded") == [late.id]
    assert listed(due_by=fresh.info.due_on) == [late.id, fresh.id]
    with refused(409, "deadline-passed", "2020-02-29"):
        late.extend(2, "many sites")
    late.promote(**ANYWAY)
    assert listed(overdue=True) == [late.id]
    late.purge()
    assert listed(overdue=True) == []


def test_an_extension_needs_a_reason_and_is_never_shortened(server, model):
    request = model.forget(clients=["a"])
    with refused(422, "invalid-input", "reason"):
        request.extend(1, " \t ")
    due_on = request.extend(2, "many sites").info.due_on
    with refused(409, "already-extended", str(due_on)):
        request.extend(1, "fewer sites")

    assert due_on == due_date(request.info.received_on, 2)
    assert (request.refresh().info.due_on, request.info.extension_reason) == (due_on, "many sites")


def test_a_checkpoint_from_elsewhere_cannot_bring_back_an_earlier_erasure(server, federation):
    model = federation.record(server.service)
    with_oslo = {name: r[r.labels != 7] for name, r in federation.clients.items()}
    smuggled = model.upload_checkpoint(federation.train(federation.start, with_oslo, 12)[-1][1])
    request = {"classes": [7], "method": "external", "parameters": {"checkpoint": smuggled.id}}

    def verdict():
        return server.finish(model, **request).cancel().verdict

    assert verdict() == "passed"
    earlier = server.finish(model, clients=["oslo"])
    assert verdict() == "failed"
    earlier.promote()
    assert verdict() == "inconclusive"
    with refused(409, "overtaken"):
        server.finish(model, **request).promote(**ANYWAY)


def test_conda_goes_back_to_the_head_when_the_pending_result_was_retrained(server, tiny, model):
    for client in "bc":
        tiny.host(client)
    server.finish(model, clients=["a"], method="retrain")
    report = server.finish(model, clients=["b"], method="conda").report()
    assert report["input"]["checkpoint"] == model.head
    assert report["scope"]["other_requests_audited"] == 1

"""A case's page and its letter, in each state."""

import re

import pytest
import torch
from playwright.sync_api import expect
from safetensors.torch import load
from sqlalchemy import select, update

from fedforget.evidence.verification import verify_file
from fedforget.ml import architectures
from fedforget_server.console.statuses import STATUSES
from fedforget_server.core.database import now
from fedforget_server.erasures import lifecycle, publishing, purge
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import Report, UnlearnRequest
from tests.support.browser import (
    control,
    download,
    look,
    plain_text,
    press,
    sign_in,
    unfold,
)
from tests.support.console import (
    CONSOLE,
    HOSTILE,
    by_http,
    cells,
    fill,
    text_of,
    token_for,
)
from tests.support.federation import Tiny, unique_name
from tests.support.processes import TOKEN


def test_a_newcomer_is_led_to_a_first_model_and_a_finished_erasure(site, page, monkeypatch):
    page.goto("./")
    look(page, "sign-in")
    sign_in(page, TOKEN)
    look(page, "welcome")
    monkeypatch.setenv("FEDFORGET_URL", site.url)
    monkeypatch.setenv("FEDFORGET_TOKEN", TOKEN)
    exec(page.locator("#first-model").inner_text(), {})
    page.reload()
    press(page, "digits")
    assert re.search("Not fully.*No Drill: None", text_of(page, "#readiness"))
    model = site.service.model("digits")
    press(page, "Run a drill")
    assert "It is queued" in text_of(page, "#drill")
    site.run_next_job(model)
    expect(page.locator("#readiness h2")).to_have_text("Ready for an erasure")  # with no reload
    drill = site.http.get("/models/digits/check").json()
    assert f"{drill['created_at'][:10]} found 0 problems" in text_of(page, "#readiness")
    assert all(finding["detail"] in text_of(page, "#drill") for finding in drill["findings"])
    look(page, "drill")
    old_head = download(page, "Download the head").read_bytes()
    assert old_head == site.http.get(f"/checkpoints/{model.head}/file").content

    press(page, "New request")
    page.get_by_label("Whole clients").press("Space")
    fill(page, Your_reference="DSR/2027/14", Client_names="olso", Reason=HOSTILE)
    press(page, "Check first")
    expect(page.get_by_role("alert")).to_contain_text('no client "olso"')
    fill(page, Client_names="oslo")
    press(page, "Check first")
    expect(page.get_by_role("status")).to_contain_text("FedCARE")
    press(page, "File the request")
    expect(page.get_by_text(HOSTILE)).to_be_visible()
    site.run_next_job(model)
    expect(page.locator(".status h2")).to_have_text("Passed, not yet promoted")  # with no reload
    look(page, "passed")

    press(page, "Read the report")
    expect(page.get_by_text("Reference: DSR/2027/14")).to_be_visible()
    expect(page.get_by_text("The hold-out is no client's data")).to_be_visible()
    dashes = "lines => lines.map(line => getComputedStyle(line).strokeDasharray)"
    lines = page.locator("figure").first.locator("polyline").evaluate_all(dashes)
    assert len(set(lines)) == len(lines) > 1
    assert "compliant" not in page.content()
    look(page, "report")
    page.go_back()
    press(page, "Promote")
    press(page, "Preview the purge")
    expect(page.get_by_role("heading", level=1)).to_contain_text("digits")
    look(page, "purge")
    [request] = site.service.requests(model="digits")
    page.get_by_label("type the model's name").fill("oslo")
    press(page, "Purge")
    assert request.refresh().info.purged_at is None
    page.get_by_label("type the model's name").fill("digits")
    press(page, "Purge")
    expect(page.locator(".status h2")).to_have_text("Erased")
    expect(page.get_by_text(HOSTILE)).to_have_count(0)
    for items in request.purge().destroyed:
        assert f"{items.kind.capitalize()}: {items.count}" in text_of(page, "#destroyed")
    look(page, "erased")

    bundle, key = download(page, "Download the evidence"), download(page, "Public key")
    verified = verify_file(bundle, key)
    assert (verified.verdict, len(verified.checks)) == ("passed", 3)
    press(page, "Draft a letter")
    look(page, "letter")
    letter = download(page, "Download as text").read_text("utf-8")
    assert all(words in letter for words in ("DSR/2027/14", "trained without", "1 recipient"))
    assert "oslo" not in letter


def test_the_page_the_list_and_the_letter_agree_with_the_api_in_every_state(
    site, page, federation, monkeypatch
):
    sign_in(page, TOKEN)
    http, _ = by_http(site, TOKEN)
    seen = set()

    def check(request, label, next_step, state, verdict=None):
        info = request.refresh().info
        assert (info.state, info.verdict) == (state, verdict)
        page.goto(f"{CONSOLE}requests/{request.id}")
        assert text_of(page, ".status h2") == label
        assert text_of(page, "#next h2").startswith(f"Next: {next_step}")
        assert str(info.due_on) in text_of(page, "#due")
        has_result = verdict and state != "cancelled"
        assert text_of(page, "#result h2") == (
            f"Audit of the result: {verdict}" if has_result else ""
        )
        is_erased = verdict == "passed" and info.purged_at and not info.relearned_at
        assert page.locator(".good").count() == bool(is_erased)
        assert f">{label}<" in http.get("requests", params={"search": request.id}).text
        letter = http.get(f"requests/{request.id}/letter.txt").text
        assert ("we replaced the model" in letter) == bool(info.promoted_at)
        assert ("passed our checks" in letter) == bool(info.promoted_at and verdict == "passed")
        assert ("we finished purging" in letter) == bool(info.purged_at)
        assert ("back into the model" in letter) == bool(info.relearned_at)
        seen.add(label)

    tiny = Tiny(site.service)
    tiny.train("a", "b", "c")
    tiny.model.schedule("7d")
    request = tiny.model.forget(clients=["a"])
    check(request, "Scheduled", "wait for the scheduled", "queued")
    tiny.model.schedule(None)
    check(request, "Queued", "wait", "queued")
    lease = lifecycle.claim(site.backend, tiny.name)
    check(request, "Running", "wait", "running")
    with site.backend.write() as db:
        job = lease.job(db)
        job.state, job.waiting_for = "waiting", ["b"]
    check(request, "Waiting for sites", "wait", "waiting")
    assert "Waiting for b" in text_of(page, ".status")
    lifecycle.record_failure(site.backend, lease, "It broke.", may_pass=False, lacked_memory=False)
    check(request, "Job failed", "mend", "failed")
    press(page, "Run again")
    site.run_next_job(tiny.model)
    check(request, "Audit inconclusive", "mend", "succeeded", "inconclusive")
    assert (request.info.method, text_of(page, "#what-ran")[:5]) == ("auto", "ConDa")
    unfold(page, "Override the audit")
    fill(page, Reason_to_override="The board agreed")
    press(page, "Promote without a pass")
    check(request, "Promoted without a pass", "purge", "succeeded", "inconclusive")
    assert re.search("by override.*The board agreed", text_of(page, ".warning"))

    def unplugged(key):
        raise OSError("the store is down")

    with monkeypatch.context() as patch:
        patch.setattr(site.backend.store, "delete", unplugged)
        with pytest.raises(OSError, match="down"):
            purge.purge(site.backend, request.id, "admin", dry_run=False)
    check(request, "Purge unfinished", "finish the purge", "succeeded", "inconclusive")
    request.purge()
    check(request, "Purged without a pass", "answer", "succeeded", "inconclusive")
    assert "by override" in text_of(page, ".warning")

    parked = tiny.model.forget(clients=["b"], method="pipeline")
    site.run_next_job(tiny.model)
    check(parked, "Waiting for the pipeline", "start the run", "waiting")

    model = federation.record(site.service, hosted=False)
    for name in ("oslo", "turin", "lyon"):
        model.upload_dataset(name, federation.clients[name].inputs, federation.clients[name].labels)
    unchanged = {"checkpoint": model.upload_checkpoint(federation.original).id}
    placebo = site.finish(model, clients=["oslo"], method="external", parameters=unchanged)
    check(placebo, "Audit failed", "mend", "succeeded", "failed")
    assert not control(page, "Promote").count()
    look(page, "failed")
    unfold(page, "Withdraw this request")
    press(page, "Cancel the request")
    check(placebo, "Cancelled", "nothing", "cancelled", "failed")

    def after_another_round(*arguments, publish=publishing.publish):
        model.record_round(
            13, {"turin": (federation.original, 10), "lyon": federation.rounds[-1][0]["lyon"]}
        )
        publish(*arguments)

    monkeypatch.setattr(publishing, "publish", after_another_round)
    lenient = {"tolerance": 0.2}
    request = site.finish(model, clients=["oslo"], promote_on_pass=True, parameters=lenient)
    check(request, "Passed, not yet promoted", "promote", "succeeded", "passed")
    assert re.search("Promotion refused.*rounds.*Absent sites. graz", text_of(page, ".warning"))
    assert "Cancelled" in text_of(page, ".linked")
    look(page, "refused")
    with site.backend.write() as db:  # as `cancel` does, but so that it can be taken back for free
        db.execute(update(UnlearnRequest).filter_by(id=request.id).values(cancelled=True))
    check(request, "Cancelled", "nothing", "cancelled", "passed")
    assert "Passed" not in text_of(page, "main")
    with site.backend.write() as db:
        db.execute(update(UnlearnRequest).filter_by(id=request.id).values(cancelled=False))
    page.reload()
    page.get_by_label("the model loses 1 round").press("Space")
    press(page, "Promote")
    check(request, "Promoted, not yet purged", "purge", "succeeded", "passed")
    placebo.set_legal_hold(True, "A claim")
    check(request, "Promoted, not yet purged", "release the legal hold", "succeeded", "passed")
    placebo.set_legal_hold(False, "Settled")
    request.purge()
    check(request, "Erased", "answer", "succeeded", "passed")
    with site.backend.write() as db:
        db.execute(update(UnlearnRequest).filter_by(id=request.id).values(relearned_at=now()))
    check(request, "Data is back", "file a new request", "succeeded", "passed")
    assert seen == {status.label for status in STATUSES.values()}


def test_a_models_page_agrees_with_the_api_after_an_erasure(site, page, tiny):
    tiny.train("a", "b", "c")
    tiny.train("a", "b", "c")
    request = site.finish(tiny.model, clients=["a"])
    tiny.train("b")
    request.promote(override_reason="Agreed", set_aside_rounds=True)
    tiny.train("b", "c")
    request.purge()
    tiny.host("b")
    site.service.create_token("site", models=[tiny.name], client="c")
    sign_in(page, token_for(site, "operator", tiny.name))
    press(page, "Models")
    look(page, "models")
    press(page, tiny.name)
    look(page, "model")

    assert text_of(page, "#rounds") == f"{tiny.model.refresh().info.rounds} rounds" == "3 rounds"
    assert [row[:3] for row in cells(page, "The checkpoints")] == [
        ["1 round", "The head", "Stored"],
        ["1 round", "Set aside", "Purged"],
        ["A request's result\naudit: inconclusive", "Before the head", "Stored"],
        ["2 rounds", "Before the head", "Purged"],
        ["Registered", "Before the head", "Purged"],
    ]
    for _, place, weights, checkpoint_id, _ in cells(page, "The checkpoints"):
        assert site.service.checkpoint(checkpoint_id).purged == (weights == "Purged")
        assert (checkpoint_id == tiny.model.head) == (place == "The head")
    for row, client in zip(cells(page, "The clients"), tiny.model.clients(), strict=True):
        assert (float(row[1]), int(row[2])) == (client.examples, client.rounds)
        assert (row[3] == "Excluded") == client.forgotten
    assert re.search(
        'Not fully.*Yes Sites: 1 hosted, 1 remote.*No Agents online.*"c".*No Hold-out',
        text_of(page, "#readiness"),
    )


def test_a_private_models_request_waits_for_the_pipeline_and_others_wait_behind_it(
    site, page, tiny
):
    for _ in range(2):
        tiny.number += 1
        [(weights, _)] = tiny.updates("a").values()
        tiny.model.record_round(tiny.number, result=weights, clients={"a": 9, "b": 9, "c": 9})
    (http, csrf), model_page = (
        by_http(site, token_for(site, "operator", tiny.name)),
        f"models/{tiny.name}",
    )
    form = {**csrf, "model": tiny.name, "granularity": "client", "clients": "a"}
    form |= {"reference": "First", "send_to_leaver": "true"}

    def read(path, **posted):
        answer = http.post(path, data=form | posted) if posted else http.get(path)
        return plain_text(answer.text)

    assert "No Privacy declared: A round was recorded with no" in read(model_page)
    assert "An operator has to either declare it" in read("new", file="")
    tiny.model.declare(privacy={"secure_aggregation": True})
    assert "own pipeline 2 rounds, at your pipeline's pace" in read("new", check="")
    read("new", file="")
    [request] = site.service.requests(model=tiny.name)
    assert (request.info.method, request.info.parameters["send_to_leaver"]) == ("pipeline", True)
    here = f"requests/{request.id}"
    sign_in(page, TOKEN)
    page.goto(CONSOLE + here)
    site.run_next_job(tiny.model)
    expect(page.locator("#next h2")).to_contain_text("start the run")  # with no reload
    look(page, "pipeline")
    page.goto("about:blank")
    run = request.start_run()
    result = {name: w + 0.01 * torch.randn_like(w) for name, w in run.weights.items()}
    run.record_round(1, result=result, clients={"b": 9, "c": 9})
    assert re.search("recorded 1 of 2 rounds.*Next: finish the run", read(here))

    later = tiny.model.forget(clients=["b"])
    assert "until the run for First is finished" in read(f"requests/{later.id}")
    assert "Need attention (1) Open (2)" in read("requests")
    later.cancel()
    http.post(f"{model_page}/check", data=csrf)
    assert re.search(
        "No Free queue.*secure aggregation.*queued behind the pipeline", read(model_page)
    )

    run.finish(early=True)
    for _ in ("the audit", "the drill"):
        site.run_next_job(tiny.model)
    assert re.search("Retraining in the operator's own.*run finished: 1 of 2 rounds", read(here))
    assert re.search("operator's word.*with secure aggregation", read(f"{here}/report"))
    assert not site.http.get(f"/{model_page}/check").json()["ready"]
    assert re.search("No Drill: That of .* found 1 problem", read(model_page))
    assert re.search("Drill ended: a problem.*Drill begun.*round recorded: round 1", read("log"))

    with site.backend.write() as db:  # a pass needs a real federation, which takes seconds
        job = db.scalars(select(Job).filter_by(id=request.info.job_id)).one()
        job.verdict, job.work = "passed", job.work | {"verdict": "passed"}
        db.execute(update(Report).filter_by(job_id=job.id).values(verdict="passed"))
    request.promote()
    assert "its operator's word" in read(f"{here}/letter")


def test_frozen_tensors_are_downloaded_and_personal_ones_are_not_called_purged(site):
    net = architectures.mlp((4,), 3)
    frozen, *_, personal = net.state_dict()
    net.get_parameter(frozen).requires_grad_(False)
    model = site.service.register_model(
        unique_name(), net, architecture="mlp", input_shape=(4,), personal=[personal]
    )
    own = net.state_dict()
    for number, client in enumerate("ab", 1):
        own = {n: w + 0.01 * (n != frozen) * torch.randn_like(w) for n, w in own.items()}
        model.record_round(number, {client: (own, 9)})
    request = site.finish(model, clients=["a"], method="conda")
    request.promote(override_reason="Agreed")
    request.purge()
    http, _ = by_http(site, TOKEN)

    for path in (f"models/{model.name}/head", f"requests/{request.id}/checkpoint"):
        assert load(http.get(path).content).keys() == own.keys()
    about = http.get(f"models/{model.name}").text
    assert ("each site keeps its own" in about, "Hold-out:" in about) == (True, False)
    case = http.get(f"requests/{request.id}").text
    assert all(words in case for words in ("No purge reaches them", "Frozen tensors, and personal"))
    assert "that site has to replace" in http.get(f"requests/{request.id}/letter.txt").text

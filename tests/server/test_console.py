"""The console in real Chromium, on Postgres, behind a proxy with a path prefix."""

import csv
import re
import zipfile
from datetime import timedelta

import httpx
import pytest
import torch
from playwright.sync_api import expect
from pydantic import SecretStr
from safetensors.torch import load
from sqlalchemy import select, update

from fedforget.evidence.verification import verify_file
from fedforget.ml import architectures
from fedforget.ml.models.records import Records
from fedforget_server import log
from fedforget_server.access import sessions
from fedforget_server.access.tables import ConsoleSession, Token
from fedforget_server.console import (
    action_routes,
    form_routes,
    list_routes,
    model_routes,
    token_routes,
)
from fedforget_server.console.statuses import STATUSES
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import UnauthorizedError
from fedforget_server.erasures import lifecycle, publishing, purge
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry.tables.models import Client
from tests.support.agents import agent_for, serving
from tests.support.browser import (
    chromium_page,
    control,
    download,
    look,
    plain_text,
    press,
    sign_in,
    unfold,
)
from tests.support.federation import Tiny, unique_name
from tests.support.processes import TOKEN, Server
from tests.support.proxy import proxy_to

HOSTILE = "<img src=x onerror=alert(1)>"
CONSOLE = "console/"


@pytest.fixture(scope="module")
def site(stack, tmp_path_factory):
    settings = {**stack.fresh_settings(), "broker_url": "memory://localhost"}
    del settings["store_url"]
    with (
        Server(tmp_path_factory.mktemp("console"), **settings) as running,
        proxy_to(running.url, "/privacy/erasure") as running.public_url,
    ):
        yield running


@pytest.fixture(scope="module")
def browser(site):
    with chromium_page(site.public_url) as opened:
        yield opened


@pytest.fixture
def page(browser):
    page, troubles = browser
    troubles.clear()
    yield page
    assert troubles == []


@pytest.fixture
def tiny(site):
    return Tiny(site.service)


def token_for(site, role, *models, label=None):
    return site.service.create_token(role, models=list(models) or None, label=label).token


def fill(page, **fields):
    for label, value in fields.items():
        page.get_by_label(re.compile(rf"^\s*{label.replace('_', ' ')}")).filter(visible=True).fill(
            value
        )


def text_of(page, selector):
    return " ".join(" ".join(page.locator(selector).all_inner_texts()).split())


def cells(page, table):
    rows = page.get_by_role("region", name=table).locator("tbody tr")
    return rows.evaluate_all("rows => rows.map(r => [...r.cells].map(c => c.innerText.trim()))")


def by_http(site, token):
    """A client with a session, and the field that its forms need."""
    http = httpx.Client(base_url=site.public_url + CONSOLE)
    http.post("sign-in", data={"token": token})
    return http, {"csrf": re.search(r'name="csrf" value="(\w+)"', http.get("log").text)[1]}


def days_ago(days):
    return now().date() - timedelta(days)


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
    request = tiny.model.forget(clients=["a"])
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


def test_an_officer_files_from_a_spreadsheet_and_loses_nothing_typed(site, page, tiny):
    tiny.host("a")
    tiny.train("a", "b")
    tiny.host("b")
    sign_in(page, token_for(site, "officer", tiny.name, label="Data protection"))
    press(page, "New request")
    typed = {"Your_reference": "DSR/2027/15", "Reason": "She wrote\non Monday"}
    fill(page, **typed, Received_on=str(days_ago(-9)))
    page.get_by_label("Some of a client's records").press("Space")
    fill(page, Client_name="a", Record_ids="a-0")
    content = "name;case\nZoë;a-1\nLi;a-99\n".encode("utf-16")
    file = {"name": "list.csv", "mimeType": "text/csv", "buffer": content}
    page.get_by_label("File of ids").set_input_files(file)
    press(page, "File the request")
    assert re.search("list.csv.*“Column with the ids”", text_of(page, "[role=alert]"))
    page.get_by_label("File of ids").set_input_files(file)
    fill(page, Column_with="case")
    press(page, "File the request")
    assert "“Received on” is" in text_of(page, "[role=alert]")
    fill(page, Received_on=str(days_ago(3)))
    press(page, "File the request")
    assert 'no record "a-99"' in text_of(page, "[role=alert]")
    assert page.locator("[name=ids]").input_value() == "a-0\na-1\na-99"
    look(page, "unknown-ids")
    fill(page, Record_ids="a-0\na-1\na-9")
    press(page, "File the request")

    [request] = site.service.requests(model=tiny.name)
    assert (request.info.id_count, request.info.reference) == (3, "DSR/2027/15")
    assert request.info.reason.splitlines() == ["She wrote", "on Monday"]
    assert "Filed by Data protection" in text_of(page, "#facts")
    unfold(page, "Extend the deadline")
    page.get_by_label("2 months in all").press("Space")
    fill(page, Reason="x" * 4001)
    press(page, "Extend")
    assert "Reason: use at most 4,000 characters" in text_of(page, "[role=alert]")
    assert page.locator("details[open] textarea").input_value() == "x" * 4001
    fill(page, Reason="Eleven sites take part")
    press(page, "Extend")
    left = (request.refresh().info.due_on - now().date()).days
    assert left > 80
    assert f"{left} days left" in text_of(page, "#due")
    for fold, button in [
        ("Set a legal", "Set the hold"),
        ("Release the legal", "Release the hold"),
    ]:
        unfold(page, fold)
        fill(page, Reason="A claim")
        press(page, button)
        assert request.refresh().info.legal_hold == (button == "Set the hold")
    assert re.search("hold released.*hold set.*Deadline extended", text_of(page, "#history"))
    with zipfile.ZipFile(download(page, "Download the evidence")) as bundle:
        assert set(bundle.namelist()) == {"log-extract.json", "key.pem"}
    press(page, "Draft a letter")
    assert "Eleven sites take part" in text_of(page, ".letter")


def test_an_officer_files_for_a_person_whose_case_stays_open_until_every_site_answers(
    site, page, tiny
):
    tiny.train("a", "b", "c", "d")
    labels, strangers = torch.arange(11) % 3, [f"other-{row}" for row in range(11)]

    def people(records):
        return ["p-zq471"] * records + strangers[records:]

    for client, records in {"a": 2, "b": 1, "d": 0}.items():
        tiny.model.upload_dataset(client, torch.randn(11, 4), labels, subjects=people(records))
    remote = agent_for(
        site, tiny.model, "c", Records.of(torch.randn(11, 4), labels), subjects=people(3)
    )
    with site.backend.write() as db:  # or the preflight would wait for it
        db.execute(update(Client).filter_by(model_name=tiny.name).values(agent_seen_at=None))
    sign_in(page, token_for(site, "officer", tiny.name))
    press(page, "New request")
    file = {"name": "people.csv", "mimeType": "text/csv", "buffer": b"Patient number\np-zq471\n"}
    page.get_by_label("File of ids").set_input_files(file)
    press(page, "Check first")
    assert page.get_by_label("The person's number").input_value() == "p-zq471"
    assert text_of(page, ".matches") == "a: 2 records b: 1 record c: has not said d: 0 records"
    assert "different people at different sites" in text_of(page, "[role=status]")
    look(page, "person-form")
    press(page, "File the request")
    case_url = page.url
    page.goto("about:blank")  # or the page's own reload would race with the test's
    [request] = site.service.requests(model=tiny.name)
    with site.backend.write() as db:
        quick = {**request.info.parameters, "site_deadline": 0.2, "quorum": 0.5}
        db.execute(update(UnlearnRequest).filter_by(id=request.id).values(parameters=quick))
    site.run_next_job(tiny.model)
    page.goto(case_url)
    assert "get every site's answer" in text_of(page, "#next h2")
    assert text_of(page, "h1") == "1 person, at any site"
    assert "not known whether c has" in text_of(page, ".warning")
    assert "a: 2 records b: 1 record c: has not said None at 1 other" in text_of(page, "#people")
    look(page, "person-open")
    http, _ = by_http(site, TOKEN)
    here = f"requests/{request.id}"
    assert "Override" not in http.get(here).text
    assert "yet to hear from 1 site" in http.get(f"{here}/letter.txt").text
    press(page, "Read the report")
    assert "the records of 1 person" in text_of(page, "h1")
    assert re.search("3 records, at 2 of 4 sites.*1 site did not say", text_of(page, "#found"))

    with site.backend.write() as db:
        patient = {**quick, "site_deadline": 30, "rounds": 1}
        db.execute(update(UnlearnRequest).filter_by(id=request.id).values(parameters=patient))
    with serving(remote):
        request.retry()
        site.run_next_job(tiny.model)
    page.reload()
    assert text_of(page, "#found") == "Found: 6 records, at 3 of 4 sites asked."
    assert "so few records that it trains only in ordinary rounds" in text_of(page, "main")
    look(page, "person-report")
    request.promote(override_reason="Agreed")
    letter = http.get(f"{here}/letter.txt").text
    assert "We found 6 records, at 3 sites." in letter
    for path in (here, f"{here}/report", f"{here}/letter", "requests", "log", "log/export.csv"):
        assert "zq471" not in http.get(path).text


def test_a_person_may_be_sought_at_one_site_and_a_wrong_number_is_kept_from_auditors(site, tiny):
    tiny.train("a", "b")
    records = Records.of(torch.randn(11, 4), torch.arange(11) % 3)
    remote = agent_for(site, tiny.model, "a", records, subjects=range(11))
    tiny.host("b")
    officer, csrf = by_http(site, token_for(site, "officer"))
    form = {**csrf, "model": tiny.name, "granularity": "person", "file": "", "ids": "left over"}

    assert "number: this is needed" in officer.post("new", data=form).text
    refused = officer.post("new", data={**form, "subjects": "p-zq471", "client": "b"}).text
    assert "An operator has to upload" in refused
    here = officer.post("new", data={**form, "subjects": "p-zq471", "client": "a"}).next_request.url
    with serving(remote):
        site.run_next_job(tiny.model)
    assert all(w in officer.get(here).text for w in ("zq471", "1 person, at a only", "Only a was"))
    assert "zq471" not in by_http(site, token_for(site, "auditor"))[0].get(here).text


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
        db.execute(update(Job).filter_by(id=request.info.job_id).values(verdict="passed"))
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


def test_a_long_list_of_ids_is_filed_once_or_refused_on_a_page(site, tiny):
    tiny.train("a", "b")
    for client in "ab":
        site.service.create_token("site", models=[tiny.name], client=client)
    http, csrf = by_http(site, token_for(site, "officer"))
    form = {**csrf, "model": tiny.name, "granularity": "instance", "client": "a", "file": ""}

    def send(ids, **more):
        return http.post("new", data={**form, **more}, files={"ids": (None, "\n".join(ids))})

    ids = [f"{number:040}" for number in range(30_000)]
    assert [send(ids, nonce="one").status_code for _ in range(2)] == [303, 303]
    assert send(["1"], promote_on_pass="true").status_code == 403
    assert "Record ids, entry 2: use at most 256 characters." in send(["1", "x" * 257]).text
    assert "Record ids: give at most 250,000; this has" in send(map(str, range(250_001))).text
    too_long = http.post("new", data=form, files={"id_file": ("all.csv", b"7\n" * 2_000_000)})
    assert "all.csv has more than 300,000 lines" in too_long.text
    assert [each.info.id_count for each in site.service.requests(model=tiny.name)] == [30_000]


def test_an_officer_sees_what_is_urgent_first_and_acts_on_several(site, page, tiny):
    tiny.train("a", HOSTILE, "c")
    ages = {"DSR/1": 1, "DSR/2": 50, "DSR/3": 26, "DSR/4": 90, None: 5}
    fresh, late, soon, closed, _ = (
        tiny.model.forget(clients=[HOSTILE], reference=name, received_on=days_ago(age))
        for name, age in ages.items()
    )
    closed.cancel()
    sign_in(page, token_for(site, "officer", tiny.name))

    def listed():
        return [row[0].split()[0] for row in cells(page, "The requests")]

    assert listed() == ["DSR/2", "DSR/3", "Client", "DSR/1", "DSR/4"]
    overdue = (now().date() - late.info.due_on).days
    assert cells(page, "The requests")[0][4] == f"{overdue} days overdue"
    look(page, "requests")
    press(page, "Need attention (2)")
    unfold(page, "Extend or hold")
    page.get_by_label("Tick all").press("Space")
    page.get_by_label("one month").press("Space")
    fill(page, Reason="Many sites")
    press(page, "Apply to the ticked requests")
    assert re.search("Done for 1 of 2.*only before it has passed", text_of(page, "[role=status]"))
    assert [r.refresh().info.extension_reason for r in (late, soon)] == [None, "Many sites"]
    assert listed() == ["DSR/2"]
    press(page, "All (5)")
    fill(page, Reference_or_id="dsr/", Due_from=str(now().date()), Due_by=str(fresh.info.due_on))
    press(page, "Search")
    assert listed() == ["DSR/1"]


def test_an_auditor_finds_what_the_log_shows_and_exports_just_that(site, page, tiny):
    tiny.train("a", "b")
    request = site.finish(tiny.model, clients=["a"], reference="=DSR/9")
    with site.backend.write() as db:  # a release, as earlier versions logged it
        log.record(
            db, "admin", "request.legal-hold-set", request=request.id, model=tiny.name, held=False
        )
    request.set_legal_hold(True, HOSTILE)
    site.http_as(token_for(site, "operator", label="Training")).get(
        f"/checkpoints/{tiny.model.head}/file"
    )
    sign_in(page, token_for(site, "auditor", tiny.name))
    press(page, "Log")
    look(page, "log")

    rows = cells(page, "The events")
    in_the_api = [event.seq for event in site.service.audit_log(model=tiny.name)]
    assert [int(row[0].split()[0]) for row in rows] == in_the_api[::-1]
    assert rows[0][1:3] == [f"Checkpoint downloaded\n{tiny.model.head}", "Training\noperator"]
    fill(page, Who="Training")
    press(page, "Filter")
    assert cells(page, "The events") == rows[:1]
    fill(page, Who="", Request="=DSR/9")
    page.get_by_label(re.compile("^Event")).select_option(label="Legal hold released")
    press(page, "Filter")
    assert cells(page, "The events") == rows[2:3]
    assert rows[2][1] == "Legal hold released"
    exported = csv.DictReader(download(page, "Export the matches as CSV").read_text().splitlines())
    assert [int(row["seq"]) for row in exported] == [in_the_api[-3]]
    press(page, "Check the chain")
    expect(page.get_by_role("heading", name="The chain holds")).to_be_visible()
    look(page, "chain")

    page.goto(f"{CONSOLE}requests/{request.id}")
    assert page.locator("button, summary").all_inner_texts() == ["Sign out"]
    assert page.goto(f"{CONSOLE}requests/{request.id}/checkpoint").status == 403
    look(page, "error")
    assert page.goto(f"{CONSOLE}no/such%2Fpage").status == 404
    press(page, "all requests")


def test_each_role_may_send_only_its_own_forms(site, tiny):
    tiny.train("a", "b")
    request = site.finish(tiny.model, clients=["a"])
    modules = (action_routes, form_routes, list_routes, model_routes, token_routes)
    paths = {r.path for m in modules for r in m.router.routes if "POST" in r.methods}
    officers = {"requests", "new", "extend", "hold"}
    allowed = {
        "auditor": set(),
        "officer": officers,
        "operator": officers | {"promote", "purge", "{action}", "check"},
    }
    for role, names in allowed.items():
        http, csrf = by_http(site, token_for(site, role))
        filled = {
            "request_id": request.id,
            "action": "retry",
            "token_id": "none",
            "model": tiny.name,
        }
        let_in = {
            path.rpartition("/")[2]
            for path in paths
            if http.post(path.format(**filled).removeprefix("/console/"), data=csrf).status_code
            != 403
        }
        assert let_in == names
        assert (http.get(f"models/{tiny.name}/head").status_code == 200) == (role == "operator")

    stranger, csrf = by_http(site, token_for(site, "operator", Tiny(site.service).name))
    for part in ("", "/letter", "/letter.txt", "/evidence", "/report", "/purge"):
        assert stranger.get(f"requests/{request.id}{part}").status_code == 403
    for path in ("requests", "models", "log", "log/export.csv"):
        assert tiny.name not in stranger.get(path).text
    stranger.post(
        "requests", data={**csrf, "selected": request.id, "action": "hold", "reason": "x"}
    )
    assert not request.refresh().info.legal_hold


def test_an_admin_lets_someone_in_and_revoking_that_ends_their_session(site, page):
    sign_in(page, TOKEN)
    press(page, "Tokens")
    fill(page, Whose_it_is="Legal")
    press(page, "Issue a token")
    http, _ = by_http(site, page.locator("#issued").inner_text())
    assert "officer<button>" in http.get("log").text
    look(page, "tokens")
    unfold(page.get_by_role("row", name="Legal"), "revoke")
    press(page, "Revoke")
    assert http.get("log").status_code == 303


def test_signing_out_ends_the_session_and_leaves_no_report_in_the_browser(site, page, tiny):
    tiny.train("a", "b")
    case = f"{CONSOLE}requests/{site.finish(tiny.model, clients=['a']).id}"
    page.context.clear_cookies()
    page.goto(case)
    page.get_by_label("Token").fill(TOKEN)
    press(page, "Sign in")
    assert page.url.endswith(case)
    [cookie] = page.context.cookies()
    assert TOKEN not in cookie["value"]
    assert (cookie["httpOnly"], cookie["sameSite"]) == (True, "Strict")
    assert cookie["path"] == "/privacy/erasure/console"
    assert site.http_as(cookie["value"]).get("/models").status_code == 401

    press(page, "Read the report")
    look(page, "bare-report")
    page.goto(case)
    press(page, "Sign out")
    assert page.context.cookies() == []
    for _ in range(2):
        page.go_back()
        expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")
    page.context.add_cookies([cookie])
    page.goto(case)
    expect(page.get_by_role("heading", level=1)).to_have_text("Sign in")


def test_a_session_ends_with_its_time_its_token_or_a_new_admin_token(site):
    for table in (ConsoleSession, Token):
        made = site.service.create_token("auditor")
        http, _ = by_http(site, made.token)
        its_own = table.caller_id if table is ConsoleSession else table.id
        with site.backend.write() as db:
            ends_at = db.scalar(select(ConsoleSession.expires_at).filter_by(caller_id=made.id))
            db.execute(update(table).where(its_own == made.id).values(expires_at=now()))
        assert timedelta(hours=7.9) < ends_at - now() <= timedelta(hours=8)
        assert http.get("log").status_code == 303

    secret = by_http(site, TOKEN)[0].cookies["fedforget_console"]
    assert sessions.identify(site.backend, secret).role == "admin"
    restarted = Backend(site.backend.settings.model_copy(update={"admin_token": SecretStr("new")}))
    with pytest.raises(UnauthorizedError):
        sessions.identify(restarted, secret)
    restarted.database.engine.dispose()


def test_a_form_from_elsewhere_does_nothing_and_signing_in_leads_nowhere_else(site, tiny):
    tiny.train("a", "b")
    request = tiny.model.forget(clients=["a"])
    (http, csrf), cancel = by_http(site, TOKEN), f"requests/{request.id}/cancel"

    assert http.post(cancel, data={"csrf": "guess"}).status_code == 403
    assert http.post(cancel, data=csrf, headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
    assert request.refresh().state == "queued"
    assert http.post(cancel, data=csrf).status_code == 303
    assert request.refresh().state == "cancelled"
    onward = http.post("sign-in", params={"next": "models/../../../x"}, data={"token": TOKEN})
    assert onward.headers["location"] == "../console/requests"

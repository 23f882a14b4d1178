"""Filing requests, one or many, and seeing a batch through."""

import re
import zipfile

import torch
from playwright.sync_api import expect
from sqlalchemy import update

from fedforget.ml.models.records import Records
from fedforget_server.core.database import now
from fedforget_server.erasures.tables.requests import UnlearnRequest
from fedforget_server.registry.tables.models import Client
from tests.support.agents import agent_for, serving
from tests.support.browser import (
    download,
    look,
    press,
    sign_in,
    unfold,
)
from tests.support.console import (
    CONSOLE,
    HOSTILE,
    by_http,
    cells,
    days_ago,
    fill,
    text_of,
    token_for,
)
from tests.support.processes import TOKEN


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


def test_a_spreadsheet_of_cases_gathers_and_is_purged_as_one_batch(site, page, tiny):
    tiny.train("a", "b")
    for client in "ab":
        tiny.host(client)
    sign_in(page, token_for(site, "operator", tiny.name))
    page.goto(f"{CONSOLE}models/{tiny.name}")
    unfold(page, "Change the schedule")
    fill(page, Run_every="weekly")
    press(page, "Save the schedule")
    assert '"weekly" is not an interval' in text_of(page, "[role=alert]")
    fill(page, Run_every="7 days")
    press(page, "Save the schedule")
    assert "every 7 days" in text_of(page, "#schedule")

    page.goto(f"{CONSOLE}new")
    press(page, "File many from a spreadsheet")
    rows = [
        f"{HOSTILE};{days_ago(2)};a;a-1",
        f"DSR/2;{days_ago(3)};a;a-99",
        f"DSR/3;{days_ago(4)};b;b-1",
    ]
    content = "\n".join(["Reference;Received;Site;Record id", *rows]).encode()
    page.get_by_label("File of cases").set_input_files(
        {"name": "week.csv", "mimeType": "text/csv", "buffer": content}
    )
    page.get_by_label("Method").select_option("retrain")
    press(page, "File the requests")
    assert "Filed 2 of 3 cases. Refused: 1" in text_of(page, "[role=status]")
    assert re.search('DSR/2 Refused.*no record "a-99"', " ".join(cells(page, "The cases")[0]))
    look(page, "filed-many")
    press(page, "DSR/3")
    press(page, "Mark it urgent")
    site.run_next_job(tiny.model)
    expect(page.locator("#result")).to_be_visible()  # with no reload
    press(page, "2 requests in one job")
    assert len(cells(page, "The requests")) == 2
    first, second = site.service.requests(model=tiny.name)
    assert (first.info.reference, first.info.received_on) == (HOSTILE, days_ago(2))
    first.promote(override_reason="Agreed")
    page.goto(f"{CONSOLE}requests/{first.id}/purge")
    assert "also purges the 1 other request" in text_of(page, "#batch")
    assert "Hosted records: 2" in text_of(page, "#destroyed")
    page.get_by_label("type the model's name").fill(tiny.name)
    press(page, "Purge")
    assert "Hosted records: 1" in text_of(page, "#destroyed")
    assert second.refresh().info.purged_at

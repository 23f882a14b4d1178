"""The log, what each role may do, and sessions."""

import csv
import re
from datetime import timedelta

import pytest
from playwright.sync_api import expect
from pydantic import SecretStr
from sqlalchemy import select, update

from fedforget_server import log
from fedforget_server.access import sessions
from fedforget_server.access.tables import ConsoleSession, Token
from fedforget_server.console import (
    action_routes,
    backlog_routes,
    form_routes,
    list_routes,
    model_routes,
    token_routes,
)
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.problems import UnauthorizedError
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
    fill,
    token_for,
)
from tests.support.federation import Tiny
from tests.support.processes import TOKEN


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
    modules = (action_routes, backlog_routes, form_routes, list_routes, model_routes, token_routes)
    paths = {r.path for m in modules for r in m.router.routes if "POST" in r.methods}
    officers = {"requests", "new", "new-many", "extend", "hold", "expedite"}
    allowed = {
        "auditor": set(),
        "officer": officers,
        "operator": officers | {"promote", "purge", "{action}", "check", "schedule"},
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

"""The console in real Chromium. FEDFORGET_SCREENSHOTS names a folder for pictures of it."""

import os
import re
import shutil
from datetime import date
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

from fedforget_server.console import form_routes, request_routes
from tests.support.checks import need
from tests.support.federation import Tiny
from tests.support.processes import TOKEN, Server

HOSTILE = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("console"), broker_url="memory://localhost") as running:
        yield running


@pytest.fixture
def page(site):
    need("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)
        page, troubles = browser.new_page(base_url=site.url), []
        page.on("pageerror", troubles.append)
        page.on(
            "console", lambda line: "Content Security" in line.text and troubles.append(line.text)
        )
        page.on(
            "request", lambda asked: asked.url.startswith(site.url) or troubles.append(asked.url)
        )
        yield page
        assert troubles == []


def sign_in(page, token):
    page.goto("/")
    look(page, "sign-in")
    page.keyboard.type(token)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name="Requests")).to_be_visible()


def look(page, name):
    """No page may hold users' markup, or be wider than a phone."""
    assert page.locator("img").count() == 0
    for width in (375, 1100):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("FEDFORGET_SCREENSHOTS"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)


def press(page, name):
    page.get_by_role("button", name=name, exact=True).or_(
        page.get_by_role("link", name=name)
    ).click()


def test_an_operator_takes_an_erasure_from_form_to_purge(site, page, federation):
    sign_in(page, TOKEN)
    look(page, "no-requests")
    model = federation.record(site.service)
    press(page, "New request")
    page.get_by_label("Model").select_option(model.name)
    page.get_by_label("Client names").fill("olso")
    page.get_by_label("Reason").fill(HOSTILE)
    press(page, "Check first")
    expect(page.get_by_role("alert")).to_contain_text('no client "olso"')
    page.get_by_label("Client names").fill("oslo")
    press(page, "Check first")
    expect(page.get_by_role("status")).to_contain_text("fedcare")
    look(page, "form")
    press(page, "File the request")
    expect(page.get_by_role("status")).to_contain_text("Queued")
    expect(page.get_by_text(HOSTILE)).to_be_visible()
    look(page, "queued")

    site.run_next_job(model)
    expect(page.get_by_role("heading", name="Passed")).to_be_visible()  # with no reload of ours
    look(page, "request")
    press(page, "Read the report")
    expect(page.get_by_text("trained anew without the data, and accuracy is kept")).to_be_visible()
    expect(page.get_by_text("The hold-out is no client's data")).to_be_visible()
    expect(page.get_by_role("img", name="calibrated-membership")).to_be_visible()
    assert "compliant" not in page.content()
    look(page, "report")
    page.go_back()
    press(page, "Promote")
    press(page, "Preview the purge")
    look(page, "purge")
    page.get_by_label("cannot be undone").check()
    press(page, "Purge")
    expect(page.get_by_role("link", name="Signed purge receipt")).to_be_visible()
    expect(page.get_by_text(HOSTILE)).to_have_count(0)

    press(page, "Its events in the log")
    for action in ("request.accepted", "job.succeeded", "request.promoted", "request.purged"):
        expect(page.get_by_role("cell", name=action, exact=True)).to_be_visible()
    look(page, "log")
    press(page, "Check the chain")
    expect(page.get_by_role("heading", name="The chain holds")).to_be_visible()
    look(page, "chain")
    site.finish(model, classes=["two"], method="fedcare", parameters={"generator_steps": 5})
    press(page, "Models")
    look(page, "models")
    press(page, model.name)
    expect(page.get_by_text("12 rounds, purged")).to_be_visible()
    look(page, "model")


def test_an_auditor_reads_everything_and_can_change_nothing(site, page):
    tiny = Tiny(site.service)
    tiny.train(HOSTILE, "b", "c")
    late = site.finish(
        tiny.model, clients=[HOSTILE], received_on=date(2020, 1, 1), reference="DSR-7"
    )
    tiny.model.forget(clients=["b"])
    sign_in(page, site.service.create_token("auditor").token)

    expect(page.get_by_role("row").nth(1)).to_contain_text(re.compile("DSR-7.*overdue", re.S))
    look(page, "requests")
    press(page, HOSTILE)
    assert page.get_by_role("button").all_inner_texts() == ["Sign out"]
    csrf = page.locator("[name=csrf]").input_value()
    routes = [*request_routes.router.routes, *form_routes.router.routes]
    paths = [route.path for route in routes if "POST" in route.methods]
    assert len(paths) == 4
    for path in paths:
        form = {"csrf": csrf, "confirm": "yes", "override_reason": "x"}
        assert (
            page.request.post(path.format(request_id=late.id, action="cancel"), form=form).status
            == 403
        )
    assert page.goto(f"/console/requests/{late.id}/checkpoint").status == 403
    look(page, "error")
    assert late.info == site.service.request(late.id).info
    page.goto(f"/console/requests/{late.id}/report")
    expect(page.get_by_role("heading", name="Inconclusive")).to_be_visible()
    look(page, "bare-report")


def test_a_form_from_elsewhere_does_nothing_and_the_cookie_opens_no_api(server, tiny):
    tiny.train("a", "b")
    request = tiny.model.forget(clients=["a"])
    browser, cancel = httpx.Client(base_url=server.url), f"/console/requests/{request.id}/cancel"
    cookie = browser.post("/console/sign-in", data={"token": TOKEN}).headers["set-cookie"]
    csrf = {"csrf": re.search(r'name="csrf" value="(\w+)"', browser.get("/").text)[1]}

    assert "HttpOnly" in cookie
    assert "SameSite=strict" in cookie
    assert browser.get("/models").status_code == 401
    assert browser.post(cancel, data={"csrf": "guess"}).status_code == 403
    assert (
        browser.post(cancel, data=csrf, headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
    )
    assert request.refresh().state == "queued"
    assert browser.post(cancel, data=csrf).status_code == 303
    assert request.refresh().state == "cancelled"

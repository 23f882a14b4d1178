"""What the console's tests share."""

import re
from datetime import timedelta

import httpx

from fedforget_server.core.database import now

HOSTILE = "<img src=x onerror=alert(1)>"
CONSOLE = "console/"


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

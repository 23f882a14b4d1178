"""The console in real Chromium, on Postgres, behind a proxy with a path prefix."""

import pytest

from tests.support.browser import (
    chromium_page,
)
from tests.support.federation import Tiny
from tests.support.processes import Server
from tests.support.proxy import proxy_to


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

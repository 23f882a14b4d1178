import gc

import pytest
import torch
from hypothesis import settings

from tests.support.federation import Tiny, trained
from tests.support.processes import FACTORIES, SITE_LOGS, Server
from tests.support.stack import Stack

settings.register_profile("quick", max_examples=50, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks all of torch and SQLAlchemy again


@pytest.fixture(autouse=True)
def _repeatable(monkeypatch):
    monkeypatch.setenv("FEDFORGET_SITE_LOGS", SITE_LOGS)
    torch.manual_seed(0)
    monkeypatch.setenv("FEDFORGET_ARCHITECTURES", ",".join(FACTORIES))


@pytest.fixture(scope="session")
def stack():
    with Stack() as running:
        yield running


@pytest.fixture(scope="session")
def embedded(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("embedded")) as running:
        yield running


@pytest.fixture(scope="session")
def real(stack, tmp_path_factory):
    with Server(tmp_path_factory.mktemp("real"), **stack.fresh_settings()) as running:
        running.start_worker()
        yield running


@pytest.fixture(params=["embedded", "real"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """With no worker: a job runs only when the test calls `run_next_job` or `finish`."""
    with Server(tmp_path_factory.mktemp("manual"), broker_url="memory://localhost") as running:
        yield running


@pytest.fixture
def tiny(server):
    return Tiny(server.service)


@pytest.fixture
def federation():
    return trained()

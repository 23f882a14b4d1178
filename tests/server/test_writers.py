"""Which write transactions wait for which, on Postgres."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import select

from fedforget_server import log
from fedforget_server.log.tables import Event
from fedforget_server.registry import clients
from tests.support.federation import Tiny
from tests.support.processes import wait_until
from tests.support.stack import lock_waiters


def test_a_model_records_a_round_while_another_is_being_written(real):
    tiny = Tiny(real.service)
    with real.backend.write("another"):
        tiny.train("a", "b")
    assert [client.rounds for client in tiny.model.clients()] == [1, 1]


def test_an_erasure_runs_its_course_while_another_model_is_being_written(real, tmp_path):
    """As it is for many seconds, when a large batch is signed or purged."""
    tiny = Tiny(real.service)
    tiny.train("a", "b")
    with real.backend.write("another"):
        tiny.host("b")
        request = tiny.model.forget(clients=["a"], method="conda").cancel().retry().wait(15)
        request.download_report(tmp_path / "report")
        request.promote(override_reason="for the test")
        request.purge()
        request.download_evidence(tmp_path / "evidence")
    assert request.refresh().info.purged_at


@pytest.mark.parametrize(("first", "second"), [("a", "a"), ("a", None), (None, "a")])
def test_a_writer_waits_for_its_own_model_and_for_one_that_names_none(real, first, second):
    has_begun = threading.Event()

    def write():
        with real.backend.write(second):
            has_begun.set()

    with real.backend.write(first):
        threading.Thread(target=write).start()
        wait_until(lambda: lock_waiters(real.backend), 10)
        assert not has_begun.is_set()
    assert has_begun.wait(10)


def test_writers_of_many_models_keep_one_chain(real):
    def append(model):
        for _ in range(10):
            with real.backend.write(model) as db:
                log.record(db, log.SERVICE, "model.checked", model=model)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(append, "abcdef"))
    with real.backend.read() as db:
        events = db.scalars(select(Event).order_by(Event.seq)).all()
    assert sum(event.model in set("abcdef") for event in events) == 60
    assert [event.previous for event in events[1:]] == [event.hash for event in events[:-1]]


def test_a_writer_that_names_one_model_cannot_change_another(server, tiny):
    with pytest.raises(RuntimeError, match=tiny.name), server.backend.write("another") as db:
        clients.enrol(db, tiny.name, ["a"])

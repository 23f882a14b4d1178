import queue
from concurrent.futures import ThreadPoolExecutor

import pytest

from fedforget_server.core.backend import Backend
from fedforget_server.core.signals import announce
from tests.support.federation import Tiny


def test_a_signal_comes_on_commit_and_only_to_its_topic(either):
    listener, heard = Backend(either.backend.settings).signals, queue.SimpleQueue()

    def send(topic):
        with either.backend.write() as db:
            announce(db, topic)
            if topic == "undone":
                raise InterruptedError

    with listener.listening("first", lambda: heard.put("first")):
        assert heard.get(timeout=30) == "first"  # once as it starts to listen
        with listener.listening("undone", lambda: heard.put("undone")):
            with pytest.raises(InterruptedError):
                send("undone")
            send("another")
            send("first")
            assert heard.get(timeout=30) == "first"
    assert heard.empty()


def test_the_end_of_a_job_is_signalled_and_ends_every_long_poll(server):
    tiny, heard = Tiny(server.service), queue.SimpleQueue()
    tiny.train("a", "b")
    request = tiny.model.forget(clients=["a"])
    job = request.info.job_id
    path, signals = (
        f"/unlearn-requests/{request.id}?wait=50",
        Backend(server.backend.settings).signals,
    )
    with ThreadPoolExecutor(20) as pool, signals.listening(job, lambda: heard.put(None)):
        heard.get(timeout=30)
        polls = [pool.submit(server.http.get, path) for _ in range(20)]
        server.run_next_job(tiny.model)
        heard.get(timeout=30)
        assert {poll.result().json()["state"] for poll in polls} == {"succeeded"}

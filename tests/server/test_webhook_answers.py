import threading
from datetime import timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from sqlalchemy import select

from fedforget_server import log
from fedforget_server.app import prepare
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.settings import Settings
from fedforget_server.log.tables import Event
from fedforget_server.webhooks import delivery
from fedforget_server.webhooks.tables import Webhook


@pytest.fixture(scope="module")
def backend(tmp_path_factory):
    backend = Backend(Settings(home=tmp_path_factory.mktemp("webhooks")))
    prepare(backend)
    return backend


@pytest.fixture
def calls_by(backend, monkeypatch):
    """How often a receiver that always gives one answer has been called, by each of some times."""

    def calls_by(seconds, status, retry_after=None):
        calls, counts, began = [], [], now()

        class Receiver(BaseHTTPRequestHandler):
            def do_POST(self):
                calls.append(self.rfile.read(int(self.headers["content-length"])))
                self.send_response(status)
                if retry_after:
                    self.send_header("Retry-After", retry_after)
                self.end_headers()

        with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
            threading.Thread(target=receiver.serve_forever, args=[0.01], daemon=True).start()
            with backend.write() as db:
                db.query(Webhook).delete()
                url, seq = f"http://127.0.0.1:{receiver.server_port}", log.head(db)[0]
                db.add(Webhook(url=url, secret="whsec_AAAA", told_up_to=seq, not_before=began))
                log.record(db, log.SERVICE, "job.failed")
            for later in (0, *seconds):
                monkeypatch.setattr(delivery, "now", lambda s=later: began + timedelta(seconds=s))
                delivery.deliver_due(backend)
                counts.append(len(calls))
            receiver.shutdown()
        return counts[1:]

    return calls_by


def test_a_receiver_that_is_gone_is_never_called_again(backend, calls_by):
    assert calls_by([10**9], 410) == [1]
    with backend.read() as db:
        hook = db.scalars(select(Webhook)).one()
        event = db.scalars(select(Event).filter_by(action="webhook.disabled")).one()
    assert hook.disabled
    assert event.details == {"webhook": hook.id}


@pytest.mark.parametrize(
    ("retry_after", "too_soon", "late_enough"),
    [
        (lambda: "600", 599, 601),
        (lambda: format_datetime(now() + timedelta(seconds=600), usegmt=True), 500, 601),
        (lambda: "9" * 30, 6 * 3600 - 1, 6 * 3600 + 1),
        (lambda: "soon", 0.5, 2),
    ],
    ids=["seconds", "a date", "too long", "nonsense"],
)
def test_retry_after_is_honoured(calls_by, retry_after, too_soon, late_enough):
    assert calls_by([too_soon, late_enough], 503, retry_after()) == [1, 2]

import csv
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone

import pytest
from sqlalchemy import text
from sqlalchemy.exc import DBAPIError

from fedforget.evidence.verification import verify_file
from fedforget_server import log
from tests.support.federation import Tiny


def test_each_filter_narrows_the_log(server, tiny):
    tiny.train("a", "b")
    between = datetime.now(timezone(timedelta(hours=5)))
    tiny.train("b")
    request = tiny.model.forget(clients=["a"])

    def actions(**filters):
        return [event.action for event in server.service.audit_log(model=tiny.name, **filters)]

    assert actions(client="a") == ["round.committed", "request.accepted"]
    assert actions(client=tiny.model.clients()[0].pseudonym) == actions(client="a")
    assert actions(request=request.id) == ["request.accepted"]
    assert actions(action="round.committed") == ["round.committed"] * 2
    assert actions(action="round.committed", since=between) == ["round.committed"]
    assert actions(client="a", until=between.astimezone(UTC)) == ["round.committed"]
    assert actions(actor="admin") == actions()
    assert actions(actor="service") == actions(client="nobody") == []


def test_a_csv_export_holds_what_its_filters_match_and_a_release_is_no_setting(server, tiny):
    tiny.train("a", "b")
    request = tiny.model.forget(clients=["a"], reference=f"DSR/{tiny.name}")
    request.set_legal_hold(True, "A claim").set_legal_hold(False, "Settled")

    def exported(**filters):
        text = server.http.get("/audit-log/export", params={"format": "csv", **filters}).text
        return [row["action"] for row in csv.DictReader(text.splitlines())]

    filed = ["request.accepted", "request.legal-hold-set", "request.legal-hold-released"]
    assert exported(request=request.info.reference) == filed
    assert exported(model=tiny.name, client="a") == ["round.committed", *filed]
    assert exported(model=tiny.name, action=filed[1]) == [filed[1]]
    assert server.http.get("/audit-log/export", params={"model": tiny.name}).status_code == 422


def test_cursors_visit_each_event_once(server, tiny):
    tiny.train("a")
    seen, query = [], {"model": tiny.name, "limit": 2}
    while query.get("cursor", True):
        page = server.http.get("/audit-log", params=query).json()
        seen += [event["seq"] for event in page["items"]]
        query["cursor"] = page["next_cursor"]
    assert seen == [event.seq for event in server.service.audit_log(model=tiny.name)]
    assert len(seen) > 2


def test_the_chain_holds_under_concurrent_writers(either, tmp_path):
    tiny = Tiny(either.service)
    with ThreadPoolExecutor(12) as pool:
        path = f"/checkpoints/{tiny.model.head}/file"
        assert all(pool.map(lambda _: either.http.get(path).is_success, range(120)))

    downloads = either.service.audit_log(model=tiny.name, action="checkpoint.downloaded")
    assert len(list(downloads)) == 120
    (tmp_path / "key.pem").write_text(either.service.signing_keys())
    assert verify_file(
        either.service.export_log(tmp_path / "log.jsonl"), tmp_path / "key.pem"
    ).checks


@pytest.mark.parametrize("statement", ["UPDATE events SET actor = 'x'", "DELETE FROM events"])
def test_the_database_refuses_to_change_an_event(either, statement):
    with pytest.raises(DBAPIError, match="append-only"), either.backend.write() as db:
        db.execute(text(statement))


def test_the_log_and_the_report_hold_no_name_id_or_free_text(server, tiny, tmp_path):
    for client in ("alice-phone", "bob-phone"):
        tiny.host(client)
    tiny.train("alice-phone", "bob-phone")
    request = server.finish(
        tiny.model, client="alice-phone", ids=["alice-phone-3"], reason="asthma"
    )
    request.promote(override_reason="the board agreed")

    exports = [server.service.export_log(tmp_path / name) for name in ("log.jsonl", "log.csv")]
    for content in [str(request.report()), *(path.read_text() for path in exports)]:
        assert not any(word in content for word in ("alice", "bob", "asthma", "board"))
    assert list(csv.DictReader(exports[1].read_text().splitlines()))[-1]["action"] == "log.exported"
    [promoted] = server.service.audit_log(request=request.id, action="request.promoted")
    assert promoted.note == "the board agreed"


def test_times_never_go_back_so_a_span_misses_nothing(server, tiny, monkeypatch):
    since = datetime.now(UTC)
    tiny.train("a")
    monkeypatch.setattr(log, "now", lambda: since - timedelta(minutes=1))
    with server.backend.write() as db:
        log.record(db, "a-slow-clock", "checkpoint.downloaded", model=tiny.name)

    events = list(server.service.audit_log(model=tiny.name, since=since))

    assert events[-1].actor == "a-slow-clock"
    assert [event.time for event in events] == sorted(event.time for event in events)
    assert not list(server.service.audit_log(since=since + timedelta(days=1)))
    assert not list(server.service.audit_log(until=since - timedelta(days=1)))

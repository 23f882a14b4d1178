from datetime import timedelta

import pytest

from fedforget_server.core.database import now


def test_requests_are_found_by_reference_id_and_due_date(server, tiny):
    tiny.train("a", "b", "c")
    late, plain, odd, withdrawn = (
        tiny.model.forget(
            clients=["a"], reference=name, reason=name, received_on=now().date() - timedelta(days)
        )
        for name, days in {"DSR/2027/14": 60, "DSR/2027/141": 0, "50%_off": 10, "x": 60}.items()
    )
    withdrawn.cancel()

    def found(**filters):
        page = server.http.get("/unlearn-requests", params={"model": tiny.name, **filters}).json()
        assert all(item["reason"] == item["reference"] for item in page["items"])
        return [item["id"] for item in page["items"]]

    assert len(found()) == 4
    assert found(reference="DSR/2027/14") == found(overdue=True) == [late.id]
    assert found(search="dsr/2027/14") == [late.id, plain.id]
    assert found(search="%") == found(search=odd.id[:12]) == [odd.id]
    assert found(search="re") == []
    assert found(due_from=odd.info.due_on, due_by=odd.info.due_on) == [odd.id]


@pytest.mark.parametrize("name", ["reference", "search"])
@pytest.mark.parametrize("text", ["a\x00", " a", "a" * 129])
def test_a_search_that_no_reference_could_match_is_refused(server, name, text):
    assert server.http.get("/unlearn-requests", params={name: text}).status_code == 422

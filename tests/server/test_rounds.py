from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sqlalchemy import text

from fedforget.ml.models.weights import weighted_average
from fedforget_server.registry import history
from fedforget_server.registry.checkpoints import get_checkpoint
from tests.support.checks import read_sums, refused, stored_keys
from tests.support.federation import Tiny


def test_folded_sums_match_a_direct_pass_over_the_deltas(server, tiny):
    expected = {}
    for number, clients in enumerate([("a", "bb", "ccc"), ("a", "ccc"), ("bb",), ("a", "bb")]):
        base, updates = tiny.head(), tiny.train(*clients)
        for client, (weights, _) in updates.items():
            delta = weights["1.weight"] - base["1.weight"]
            for owner in (client, "all"):
                expected.setdefault(owner, []).append(delta.abs())
        if number == 1:  # a job seals the stretch, and folding carries on in a copy
            server.finish(tiny.model, clients=["a"]).cancel()

    folded = read_sums(server, tiny)

    assert folded.keys() == expected.keys()
    for owner, steps in expected.items():
        arrays, count = folded[owner]
        assert count == len(steps)
        np.testing.assert_allclose(arrays["1.weight"], sum(steps), atol=1e-7)


def test_sums_are_read_in_one_order_wherever_postgres_has_put_their_rows(real):
    tiny = Tiny(real.service)
    tiny.train("a", "b", "c")
    tiny.train("a")  # its row is now last in the table
    with real.backend.read() as db:
        db.execute(text("SET LOCAL enable_indexscan = off"))
        stretch_id = get_checkpoint(db, tiny.model.head).stretch_id
        assert list(history.client_sums(db, stretch_id)) == ["a", "b", "c"]


def test_the_default_result_is_the_weighted_average(tiny):
    updates = tiny.train("a", "bbbbbbbb")
    torch.testing.assert_close(tiny.head(), weighted_average(updates.values()))


def test_deltas_give_the_same_result_and_may_leave_tensors_out(tiny):
    base = tiny.head()
    tiny.model.record_round(1, {"a": ({"1.bias": torch.ones(256)}, 5)}, deltas=True)
    torch.testing.assert_close(tiny.head(), {**base, "1.bias": base["1.bias"] + 1})


def test_a_repeated_round_is_folded_once(server, tiny):
    updates = tiny.updates("a", "b")
    first = tiny.model.record_round(1, updates, result=updates["a"][0])
    tiny.number = 1
    tiny.train("a")
    keys, head = stored_keys(server, tiny), tiny.model.head

    assert tiny.model.record_round(1, updates, result=updates["a"][0]) == first
    assert (stored_keys(server, tiny), tiny.model.head) == (keys, head)
    assert read_sums(server, tiny)["a"][1] == 2


def test_racing_commits_fold_once(either):
    tiny = Tiny(either.service)
    path = f"/models/{tiny.name}/rounds/1"
    either.http.put(f"{path}/updates/a?examples=3", content=tiny.body()).raise_for_status()
    with ThreadPoolExecutor(6) as pool:
        answers = list(pool.map(lambda _: either.http.put(path), range(6)))

    assert len({answer.raise_for_status().json()["result_id"] for answer in answers}) == 1
    assert read_sums(either, tiny)["a"][1] == 1
    assert len(stored_keys(either, tiny)) == 5  # two checkpoints, a delta, its sums, the totals


def test_other_content_under_a_committed_number_is_refused_but_a_new_run_is_not(tiny):
    tiny.train("a", "b")
    with refused(409, "round-committed", "new run"):
        tiny.model.record_round(1, tiny.updates("a", "b"))
    assert tiny.model.record_round(1, tiny.updates("a"), run="second").run == "second"
    assert tiny.model.record_round(2, tiny.updates("a")).run == "second"


def test_a_round_built_on_an_old_checkpoint_cannot_move_the_head(tiny):
    old = tiny.model.head
    tiny.train("a")
    with refused(409, "stale-base", old):
        tiny.model.record_round(2, tiny.updates("a"), base=old)


def test_a_client_without_examples_is_left_out(server, tiny):
    path = f"/models/{tiny.name}/rounds/1"
    broken = tiny.body(**{"1.bias": torch.full((256,), torch.nan)})
    server.http.put(f"{path}/updates/idle?examples=0", content=broken).raise_for_status()
    server.http.put(f"{path}/updates/busy?examples=2", content=tiny.body()).raise_for_status()

    assert server.http.put(path, json={"clients": ["idle", "busy"]}).json()["clients"] == ["busy"]
    assert [client.name for client in tiny.model.clients()] == ["busy"]


def test_a_round_with_one_bad_update_stores_nothing(server, tiny):
    keys, updates = stored_keys(server, tiny), tiny.updates("a", "b")
    updates["b"][0]["3.weight"][0, 0] = torch.inf
    with refused(422, "invalid-tensors", 'Round 1, client "b"', "3.weight"):
        tiny.model.record_round(1, updates)
    assert stored_keys(server, tiny) == keys
    assert tiny.model.clients() == []


@pytest.mark.parametrize("name", ["Zürich 2", "a?b#c&d=%2F", "=cmd()", "'; DROP TABLE clients"])
def test_client_names_stay_as_they_are(tiny, name):
    tiny.train(name)
    assert [client.name for client in tiny.model.clients()] == [name]


def test_dropping_deltas_frees_storage_and_keeps_conda_working(server, tiny):
    for _ in range(3):
        tiny.train("a", "b")
    before, size = tiny.model.refresh().info.storage_bytes, len(tiny.body())

    tiny.model.set_retention(keep_deltas=False)
    assert tiny.model.info.storage_bytes == before - 6 * size
    tiny.train("a", "b")
    assert tiny.model.refresh().info.storage_bytes == before - 5 * size
    assert server.finish(tiny.model, clients=["a"], method="conda").state == "succeeded"

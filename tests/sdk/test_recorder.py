import pytest
import torch

from fedforget import FedforgetError
from fedforget.recorder import Recorder
from tests.support.processes import wait_until


@pytest.fixture
def recorder(server, tiny, tmp_path):
    tiny.train("a", "b", "c")
    running = Recorder(server.service.model(tiny.name), tmp_path)
    torch.testing.assert_close(running.weights_to_adopt(), tiny.head())
    assert running.weights_to_adopt() is None
    yield running
    running.close()


def record(recorder, tiny, number, *clients):
    updates = tiny.updates(*clients)
    recorder.record("run", number, updates, updates[clients[0]][0])


def test_spooled_rounds_that_a_promotion_overtook_never_move_the_head(
    server, tiny, recorder, tmp_path
):
    request = server.finish(tiny.model, clients=["a"], hold_training=True)
    for number in (1, 2):
        record(recorder, tiny, number, "b", "c")
    request.promote(override_reason="test")
    recorder.flush()

    assert tiny.model.refresh().head == request.info.checkpoint_id
    assert not list(tmp_path.rglob("*.safetensors"))
    torch.testing.assert_close(recorder.weights_to_adopt(), tiny.head())
    record(recorder, tiny, 3, "b", "c")
    recorder.flush()
    assert tiny.model.rounds()[-1].base_id == request.info.checkpoint_id


def test_a_round_with_a_client_excluded_meanwhile_is_undone(tiny, recorder):
    tiny.model.forget(clients=["a"])
    record(recorder, tiny, 1, "a", "b")
    recorder.flush()
    assert len(tiny.model.rounds()) == 1
    torch.testing.assert_close(recorder.weights_to_adopt(), tiny.head())


def test_a_new_recorder_sends_what_the_last_one_left(server, tiny, recorder, tmp_path):
    recorder.close()
    for number in (1, 2):
        record(recorder, tiny, number, "a", "b")
    successor = Recorder(server.service.model(tiny.name), tmp_path)
    successor.weights_to_adopt()
    successor.close()
    assert [past.number for past in tiny.model.rounds() if past.run == "run"] == [1, 2]


def test_under_secure_aggregation_no_history_is_made_up(tiny, recorder):
    same = tiny.updates("a")["a"]
    recorder.record("run", 1, {"a": same, "b": same}, same[0])
    wait_until(lambda: len(tiny.model.rounds()) == 2)
    assert tiny.model.rounds()[-1].clients == []
    torch.testing.assert_close(tiny.head(), same[0])


def test_a_round_that_can_never_be_stored_stops_training(tiny, recorder):
    broken = {name: weight * torch.nan for name, weight in tiny.head().items()}
    recorder.record("run", 1, {"a": (broken, 1)}, broken)
    with pytest.raises(FedforgetError, match="NaN"):
        recorder.flush()


def test_a_round_that_is_recorded_before_any_weights_were_adopted_keeps_its_rate(
    server, tiny, tmp_path
):
    tiny.train("a", "b")
    recorder, updates = Recorder(server.service.model(tiny.name), tmp_path), tiny.updates("a", "b")
    recorder.record("run", 1, updates, updates["a"][0], lr=0.25)
    recorder.flush()
    recorder.close()
    assert [(past.run, past.lr) for past in tiny.model.rounds()][1:] == [("run", 0.25)]

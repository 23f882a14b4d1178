import pytest
import torch

from fedforget import FedforgetError, UnreachableError
from fedforget.client.transport import Transport
from fedforget.ml.models.training import train_locally
from fedforget.ml.models.weights import weighted_average
from fedforget.recorder import Recorder
from tests.support.checks import stored_keys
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
    assert tiny.model.rounds()[-1].clients == ["a", "b"]
    with pytest.raises(FedforgetError, match="the same update"):
        tiny.model.forget(clients=["a"], method="retrain")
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


@pytest.fixture
def worker(server, monkeypatch):
    """Makes recorders that do a worker's part whenever they wait for a job."""
    monkeypatch.setattr("fedforget.recorder.recorder.POLL", 0.1)
    made = []

    def make(model, spool):
        handle = server.service.model(model.name)
        made.append(Recorder(handle, spool, serve_job=lambda: server.run_next_job(model)))
        return made[-1]

    yield make
    for each in made:
        each.close()


def train(recorder, federation, weights, number):
    clients = {name: own for name, own in federation.clients.items() if name != "lyon"}
    network, seed = federation.network, 100 + number
    updates = {
        name: (train_locally(network, weights, own, network.spec.training, seed), len(own))
        for name, own in clients.items()
    }
    result = weighted_average(updates.values())
    recorder.record("later", number, updates, result)
    return result


def test_a_run_survives_restarts_and_later_rounds_wait_for_its_promotion(
    server, federation, worker, tmp_path
):
    model, weights = federation.record(server.service, hosted=False, clean_start=True), None
    old_head, request = model.head, model.forget(clients=["lyon"], method="pipeline")
    recorder = worker(model, tmp_path)
    for number in range(1, 6):  # a loop that knows nothing of runs, and ends in the middle of one
        weights = train(recorder, federation, recorder.weights_to_adopt() or weights, number)
    recorder.close()

    recorder, adopted, numbers = worker(model, tmp_path), [], []
    for number in recorder.rounds(1, adopt=adopted.append):
        adopted[-1] = train(recorder, federation, adopted[-1], number)
        numbers.append(number)
    recorder.close()
    assert numbers == [*range(6, 13), 1]
    assert request.wait(0).verdict == "passed", request.info.summary
    assert model.refresh().head == old_head

    recorder = worker(model, tmp_path)
    torch.testing.assert_close(weights := recorder.weights_to_adopt(), adopted[-1])
    weights = train(recorder, federation, weights, 2)
    assert request.promote().rounds_set_aside == 0
    recorder.flush()
    assert [(past.number, past.run) for past in model.rounds()[12:]] == [(1, "later"), (2, "later")]
    assert model.rounds()[12].base_id == request.info.checkpoint_id
    torch.testing.assert_close(recorder.weights_to_adopt(), weights)


@pytest.fixture
def retraining(server, tiny, worker, tmp_path):
    """A recorder that has just adopted the start of a run of two rounds, and its request."""
    for _ in range(2):
        tiny.train("a", "b", "c")
    request = tiny.model.forget(clients=["a"], method="pipeline")
    recorder = worker(tiny.model, tmp_path)
    return recorder, request, recorder.weights_to_adopt()


def drift(recorder, weights, clients="bc"):
    result = {name: w + 0.005 * torch.randn_like(w) for name, w in weights.items()}
    recorder.record("run", 1, None, result, clients=dict.fromkeys(clients, 11))
    return result


@pytest.mark.parametrize("is_retried", [False, True])
def test_a_cancelled_runs_rounds_reach_neither_the_head_nor_the_next_run(
    server, tiny, retraining, is_retried
):
    (recorder, request, start), head = retraining, tiny.head()
    request.cancel()
    if is_retried:
        request.retry()
        server.run_next_job(tiny.model)
    drift(recorder, drift(recorder, start))
    recorder.flush()

    assert len(tiny.model.rounds()) == 2
    adopted = recorder.weights_to_adopt()
    if is_retried:
        assert request.start_run().info.rounds_done == 0
    torch.testing.assert_close(adopted, request.start_run().weights if is_retried else head)


def test_a_trainer_that_keeps_the_leaver_is_stopped(retraining):
    recorder, request, weights = retraining
    for _ in range(2):
        drift(recorder, weights, "abc")
        torch.testing.assert_close(recorder.weights_to_adopt(), weights)
    with pytest.raises(FedforgetError, match='with client "a"'):
        drift(recorder, weights, "abc")
    assert request.start_run().info.rounds_done == 0


def test_a_run_whose_rounds_give_nothing_does_not_go_on_for_ever(retraining):
    with pytest.raises(FedforgetError, match="no result in 3 tries"):
        list(retraining[0].retraining_rounds(adopt=print))


def test_a_run_rides_out_an_outage_and_a_result_that_does_not_pass_is_not_built_on(
    tiny, retraining, monkeypatch, caplog
):
    (recorder, request, weights), call, lost = retraining, Transport.call, set()

    def lose_each_answer_once(transport, method, path, *arguments, **query):
        answer = call(transport, method, path, *arguments, **query)
        if method != "GET" and "/run/" in path and path not in lost:
            lost.add(path)
            raise UnreachableError("No answer.")
        return answer

    monkeypatch.setattr(Transport, "call", lose_each_answer_once)
    drift(recorder, drift(recorder, weights))

    torch.testing.assert_close(recorder.weights_to_adopt(), tiny.head())
    assert (len(lost), request.wait(0).verdict) == (3, "inconclusive")
    assert f"{request.id} has no result that can be promoted" in caplog.text


def test_a_round_on_the_old_head_does_not_obstruct_a_pipelines_result(
    server, tiny, recorder, tmp_path
):
    tiny.model.forget(clients=["a"], method="pipeline")
    server.run_next_job(tiny.model)
    record(recorder, tiny, 1, "b", "c")
    recorder._send_spooled()
    assert recorder.weights_to_adopt()
    assert (len(tiny.model.rounds()), list(tmp_path.rglob("*.safetensors"))) == (1, [])


@pytest.mark.parametrize("is_declared_first", [True, False])
def test_a_private_models_updates_are_not_sent(server, tiny, recorder, tmp_path, is_declared_first):
    recorder.close()  # so that the round stays in the spool
    if is_declared_first:
        tiny.model.declare(privacy={"differential_privacy": True})
        recorder.refresh()
    updates = tiny.updates("b", "c")
    recorder.record("run", 1, updates, weighted_average(updates.values()))
    assert len(list(tmp_path.rglob("*.safetensors"))) == (1 if is_declared_first else 3)
    tiny.model.declare(privacy={"differential_privacy": True})
    before = stored_keys(server, tiny.model)

    recorder._send_spooled()
    assert tiny.model.rounds()[-1].clients == ["b", "c"]
    assert len(stored_keys(server, tiny.model) - before) == 1  # the result

"""Runs of Flower's own strategies and mods. tests/sdk/test_flower.py runs these in .venv-flower."""

import json
import time

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAdam, FedAvg
from torch.utils.data import DataLoader

import fedforget
from fedforget.checkpoints.converting import convert
from fedforget.flower import Recorded, join, roster
from fedforget.ml import architectures
from tests.support.flower_grid import Link


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(roster, "POLL", 0.01)
    monkeypatch.setattr("fedforget.recorder.POLL", 0.05)


@pytest.fixture
def model(request):
    net = architectures.mlp((4,), 3).to(getattr(request, "param", torch.float32))
    name = request.node.originalname[-60:].strip("_")
    return fedforget.connect().register_model(name, net, architecture="mlp", input_shape=(4,))


def token(model, client):
    return fedforget.connect().create_token("site", models=[model.name], client=client).token


def load(context):
    """Dictionaries, as Flower Datasets gives them. Partition 0 holds only class 0."""
    classes = 3 if context.node_config["partition-id"] else 1
    return [{"x": torch.ones(4) * row, "y": row % classes} for row in range(12)], range(12)


def client_app(load=None, *, key="num-examples", mods=None, before=lambda message, context: None):
    app = ClientApp(mods=mods)
    node = join(app, load, columns=("x", "y"))

    @app.train()
    def train(message, context):
        before(message, context)
        count = len(DataLoader(node.retained(context), shuffle=True)) if load else 5
        weights = message.content["arrays"].to_torch_state_dict()
        arrays = ArrayRecord({name: w + 0.01 * torch.randn_like(w) for name, w in weights.items()})
        content = RecordDict({"arrays": arrays, "metrics": MetricRecord({key: count})})
        return Message(content, reply_to=message)

    return app


def fedavg(**options):
    return FedAvg(fraction_evaluate=0.0, **options)


def private(**options):
    return DifferentialPrivacyClientSideFixedClipping(fedavg(**options), 1e-6, 10, 2)


def wait_for_rounds(model, count):
    while len(model.rounds()) < count:
        time.sleep(0.02)


def clients_by_round(model):
    return [sorted(past.clients) for past in model.rounds()]


def test_a_node_that_gives_no_name_is_left_out_and_asked_again(
    model, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(roster, "PAUSE_AFTER_A_FAILURE", 0)
    app = client_app()
    with Link(app) as link:
        link.add_node({"fedforget-client": 0})
        link.add_node({"fedforget-client": 1})
        link.add_node({"partition-id": 2})  # that is a name only in a simulation
        broken = link.add_node({"fedforget-client": "late"})
        link.app = lambda m, context: (ClientApp() if context.node_id == broken else app)(
            m, context
        )

        def between_rounds(number, arrays):
            if number == 0:
                link.add_node(None, listed_for=1)
            else:
                link.app = app

        strategy = Recorded(fedavg, model, spool=tmp_path)
        strategy.start(link.grid, ArrayRecord(), num_rounds=3, evaluate_fn=between_rounds)

    assert clients_by_round(model)[::2] == [["0", "1"], ["0", "1", "late"]]
    assert "Node Unavailable" in caplog.text
    assert "No query function registered" in caplog.text


def test_a_restarted_node_is_the_same_client(model, tmp_path):
    with Link(client_app()) as link:
        nodes = {name: link.add_node({"fedforget-client": name}) for name in "abc"}

        def restart(number, arrays):
            if number == 1:
                wait_for_rounds(model, 1)
                model.forget(clients=["c"], method="conda").wait(60)
                strategy._recorder.refresh()
                for name in "bc":
                    del link.contexts[nodes[name]]  # it stops answering, but is still listed
                    link.add_node({"fedforget-client": name})

        strategy = Recorded(fedavg, model, spool=tmp_path)
        strategy.start(link.grid, ArrayRecord(), 2, 5, evaluate_fn=restart)

    assert clients_by_round(model) == [["a", "b", "c"], ["a", "b"]]


@pytest.mark.parametrize("model", [torch.bfloat16], indirect=True)
def test_a_private_run_in_bfloat16_with_its_own_key_starts_from_the_head(model, tmp_path):
    head, seen = model.read_checkpoint(model.head), {}
    with Link(client_app(key="n", mods=[fixedclipping_mod])) as link:
        for name in "ab":
            link.add_node({"fedforget-client": name})
        Recorded(lambda: private(weighted_by_key="n"), model, spool=tmp_path).start(
            grid=link.grid,
            initial_arrays=ArrayRecord(architectures.mlp((4,), 3).state_dict()),
            num_rounds=1,
            evaluate_fn=seen.__setitem__,
        )

    torch.testing.assert_close(
        dict(seen[0].to_torch_state_dict()), head, rtol=0, atol=0, check_dtype=False
    )
    assert {client.name: client.examples for client in model.clients()} == {"a": 5, "b": 5}


def test_one_simulated_process_serves_a_job_and_an_emptied_node_sits_out(
    model, tmp_path, monkeypatch
):
    tokens = tmp_path / "tokens.json"
    tokens.write_text(json.dumps({name: token(model, name) for name in "012"}))
    monkeypatch.setenv("FEDFORGET_SITE_TOKENS", str(tokens))
    requests = []

    def forget(number, arrays):
        if number == 1:
            wait_for_rounds(model, 1)
            requests.append(model.forget(classes=[0], method="retrain"))
            strategy._recorder.refresh()

    with Link(client_app(load, mods=[fixedclipping_mod]), is_simulated=True) as link:
        for partition in range(3):
            link.add_node({"partition-id": partition, "num-partitions": 3})
        strategy = Recorded(private, model, spool=tmp_path)
        strategy.start(link.grid, ArrayRecord(), num_rounds=2, evaluate_fn=forget)

    assert len(requests[0].wait(0).report()["sites"]["remote_on_their_own_word"]) == 3
    assert clients_by_round(model) == [["0", "1", "2"], ["1", "2"]]
    assert not link.crashes


def test_a_node_refuses_another_clients_token(model):
    node = join(ClientApp(), load, columns=("x", "y"))
    config = {"partition-id": 0, "fedforget-client": "a", "fedforget-token": token(model, "b")}
    with Link(None) as link, pytest.raises(fedforget.FedforgetError, match='that of "b"'):
        node.retained(link.contexts[link.add_node(config)])


def test_fedadam_takes_up_an_erasure_even_when_no_client_replies(model, tmp_path):
    head = model.read_checkpoint(model.head)
    changes = {
        name: ({k: 0.01 * torch.randn_like(w) for k, w in head.items()}, 5) for name in "abc"
    }
    model.record_round(1, changes, deltas=True)
    request = model.forget(clients=["a"], method="conda").wait(60)

    def fail_in_round_2(message, context):
        assert message.content["config"]["server-round"] != 2

    def promote(number, arrays):
        if number == 1:
            wait_for_rounds(model, 2)
            request.promote(override_reason="test", set_aside_rounds=True)
            strategy._recorder.refresh()

    with Link(client_app(before=fail_in_round_2)) as link:
        for name in "abc":
            link.add_node({"fedforget-client": name})
        strategy = Recorded(
            lambda: FedAdam(fraction_evaluate=0.0, eta=0.001), model, spool=tmp_path
        )
        result = strategy.start(link.grid, ArrayRecord(), num_rounds=3, evaluate_fn=promote)

    after = model.rounds()[-1]
    assert (after.number, after.base_id) == (3, request.info.checkpoint_id)
    assert after.clients == ["b", "c"]
    final, unlearned = map(model.read_checkpoint, (model.refresh().head, after.base_id))
    torch.testing.assert_close(final, unlearned, rtol=0, atol=0.0011)  # one step of FedAdam
    np.savez(tmp_path / "flower.npz", *result.arrays.to_numpy_ndarrays())
    torch.save(final, tmp_path / "like.pt")
    weights, _ = convert(tmp_path / "flower.npz", tmp_path / "w.safetensors", tmp_path / "like.pt")
    torch.testing.assert_close(weights, final)

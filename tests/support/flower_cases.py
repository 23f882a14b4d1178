"""Runs of Flower's own strategies and mods. tests/sdk/test_flower.py runs these in .venv-flower."""

import json
import os
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import LocalDpMod, fixedclipping_mod
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAdam, FedAvg
from torch.utils.data import DataLoader, default_collate

import fedforget
from fedforget.checkpoints.converting import convert
from fedforget.flower import Recorded, RecordedWorkflow, join, roster
from fedforget.ml import architectures
from tests.support import flower_erasure, flower_private, networks
from tests.support.flower_grid import Link


@pytest.fixture(autouse=True)
def _impatient(monkeypatch):
    monkeypatch.setattr(roster, "POLL", 0.01)
    monkeypatch.setattr("fedforget.recorder.recorder.POLL", 0.05)
    monkeypatch.setattr("fedforget.flower.recording.POLL", 0.05)
    torch.manual_seed(0)
    np.random.seed(0)  # Flower draws its noise from this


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


def client_app(
    load=None, *, key="num-examples", mods=None, own_mods=None, before=lambda message, context: None
):
    app = ClientApp(mods=mods)
    node = join(app, load, columns=("x", "y"))

    @app.train(mods=own_mods)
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
                time.sleep(0.2)  # a node that has failed once is not waited for

        strategy = Recorded(fedavg, model, spool=tmp_path)
        strategy.start(link.grid, ArrayRecord(), num_rounds=5, evaluate_fn=between_rounds)

    assert clients_by_round(model)[::4] == [["0", "1"], ["0", "1", "late"]]
    assert "Node Unavailable" in caplog.text
    assert "No query function registered" in caplog.text


def test_a_restarted_node_is_the_same_client(model, tmp_path):
    with Link(client_app()) as link:
        nodes = {name: link.add_node({"fedforget-client": name}) for name in "abc"}

        def restart(number, arrays):
            if number == 1:
                wait_for_rounds(model, 1)
                model.forget(clients=["c"], method="conda").wait(60)
                strategy._recording.recorder.refresh()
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
    model.declare(privacy={})  # or Flower's DP wrapper would rule out retraining by the service
    requests = []

    def forget(number, arrays):
        if number == 1:
            wait_for_rounds(model, 1)
            requests.append(model.forget(classes=[0], method="retrain"))
            strategy._recording.recorder.refresh()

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
            strategy._recording.recorder.refresh()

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


def server_context():
    return Context(1, 0, {}, RecordDict(), {})


def stored_bytes(since):
    """The whole suite shares the service, so files from before this test are skipped."""
    return flower_erasure.bytes_under(Path(os.environ["SERVICE_HOME"]), since.stat().st_mtime)


@pytest.mark.parametrize("privacy", flower_private.APPS)
def test_a_private_federation_retrains_itself_after_its_last_round(privacy, tmp_path):
    (app, serve), requests = flower_private.APPS[privacy], []
    name = privacy.replace("_", "-")
    model, configs = flower_erasure.register(fedforget.connect(), name, tmp_path, {privacy: True})

    def forget(number, *_):
        if number == flower_erasure.ROUNDS:
            wait_for_rounds(model, number)
            # Unseeded runs differ by a point or so. On a real SuperLink, the default is used.
            lenient = {"tolerance": 0.05}
            requests.append(
                model.forget(clients=["oslo"], parameters=lenient, promote_on_pass=True)
            )

    with Link(app, serves_at_once=True) as link:
        for config in configs:
            link.add_node(config)
        serve(link.grid, server_context(), model, flower_erasure.ROUNDS, forget, spool=tmp_path)

    request, contents = requests[0].wait(0), stored_bytes(since=tmp_path / "oslo.pt")
    flower_erasure.assert_oslo_is_forgotten_in_private(model, request, tmp_path, contents)
    assert not link.crashes


@pytest.mark.parametrize(
    ("privacy", "updates_stored"), [("secure_aggregation", 0), ("differential_privacy", 3)]
)
def test_privacy_that_was_not_declared_is_reported(privacy, updates_stored, tmp_path):
    app, serve = flower_private.APPS[privacy]
    name = f"undeclared-{updates_stored}"
    model, configs = flower_erasure.register(fedforget.connect(), name, tmp_path, None)
    with Link(app) as link:
        for config in configs:
            link.add_node(config)
        serve(link.grid, server_context(), model, 1, spool=tmp_path)

    with pytest.raises(fedforget.ServiceError, match=f"Flower's {privacy.replace('_', ' ')} was"):
        model.forget(clients=["oslo"])
    assert flower_erasure.updates_found(tmp_path, stored_bytes(since=tmp_path / "oslo.pt")) == (
        updates_stored,
        3,
    )


def test_a_dp_mod_on_one_handler_is_noticed(model, tmp_path):
    with Link(client_app(own_mods=[LocalDpMod(1, 1e-6, 1, 0.1)])) as link:
        for name in "ab":
            link.add_node({"fedforget-client": name})
        Recorded(fedavg, model, spool=tmp_path).start(link.grid, num_rounds=1)
    with pytest.raises(fedforget.ServiceError, match="differential privacy was in use"):
        model.forget(clients=["a"], method="retrain")


def test_a_held_run_retrains_without_a_record_and_goes_on_once_promoted(model, tmp_path):
    seen, requests = [], []

    def note(message, context):
        if context.node_config["fedforget-client"] == "a":
            seen.append(message.content["config"]["server-round"])

    def promote():
        requests[0].wait(60).promote(override_reason="test")

    def forget(number, arrays):
        if number == 2:
            wait_for_rounds(model, 2)
            options = {"method": "pipeline", "hold_training": True}
            requests.append(model.forget(client="a", ids=[3], **options))
            strategy._recording.recorder.refresh()
            threading.Thread(target=promote, daemon=True).start()

    with Link(client_app(load, before=note), serves_at_once=True) as link:
        for name in "ab":
            site = {"fedforget-client": name, "fedforget-token": token(model, name)}
            link.add_node({"partition-id": 1, **site})
        strategy = Recorded(fedavg, model, spool=tmp_path)
        result = strategy.start(link.grid, num_rounds=3, evaluate_fn=forget)

    assert seen == [1, 2, 1, 2, 3]
    assert list(result.train_metrics_clientapp) == [1, 2, 3]
    assert model.rounds()[-1].base_id == requests[0].info.checkpoint_id
    assert {client.name: client.examples for client in model.clients()} == {"a": 11, "b": 12}


class Drifting(NumPyClient):
    def fit(self, parameters, config):
        return [array + np.random.normal(0, 0.01, array.shape) for array in parameters], 5, {}


def drifting_app():
    app = ClientApp(lambda context: Drifting().to_client())
    join(app)
    return app


def test_a_secure_sum_that_holds_a_client_excluded_meanwhile_is_dropped(model, tmp_path):
    def exclude_in_round_2(message, context, call_next):
        if message.metadata.group_id == "2" and not model.fetch_info().excluded_clients:
            wait_for_rounds(model, 1)
            model.forget(clients=["c"], method="external", parameters={"checkpoint": upload})
            workflow._recording.recorder.refresh()
        return call_next(message, context)

    upload = model.upload_checkpoint(model.read_checkpoint(model.head)).id
    app = ClientApp(lambda context: Drifting().to_client(), [exclude_in_round_2, secaggplus_mod])
    join(app)
    with Link(app) as link:
        for name in "abc":
            link.add_node({"fedforget-client": name})
        workflow = RecordedWorkflow(
            lambda _: legacy.FedAvg(fraction_evaluate=0.0),
            model,
            fit_workflow=SecAggPlusWorkflow(1.0, 2),
            spool=tmp_path,
        )
        context = LegacyContext(server_context(), ServerConfig(2))
        workflow(link.grid, context)

    assert clients_by_round(model) == [["a", "b", "c"]]
    final = context.state.array_records["parameters"].to_torch_state_dict()
    torch.testing.assert_close(
        [*final.values()], [*model.read_checkpoint(model.refresh().head).values()]
    )


def test_a_legacy_strategy_may_not_keep_weights_of_its_own(model, tmp_path):
    own = ndarrays_to_parameters(
        [w.numpy() + 1 for w in model.read_checkpoint(model.head).values()]
    )
    workflow = RecordedWorkflow(
        lambda _: legacy.FedAdam(initial_parameters=own), model, spool=tmp_path
    )
    with Link(None) as link, pytest.raises(fedforget.FedforgetError, match="of its own"):
        workflow(link.grid, LegacyContext(server_context()))


@pytest.mark.parametrize("app", ["adapters", "prefixed", "numbered", "legacy"])
def test_an_app_that_leaves_tensors_out_gets_back_its_own_keys(app, tmp_path):
    factory, personal = ("Adapted", []) if app == "adapters" else ("with_norm", ["bn1.*"])
    net = getattr(networks, factory)()
    model = fedforget.connect().register_model(
        f"keys-{app}",
        net,
        architecture=f"tests.support.networks:{factory}",
        input_shape=(1, 8, 8),
        personal=personal,
    )
    own = net.named_parameters()
    shared = {n: w.detach() for n, w in own if w.requires_grad and not n.startswith("bn1.")}
    assert len(shared) < len(net.state_dict())
    arrays = [weight.numpy() for weight in shared.values()]
    initial = {
        "adapters": ArrayRecord(shared),
        "prefixed": ArrayRecord({f"module.{name}": w for name, w in shared.items()}),
    }.get(app, ArrayRecord(arrays))

    with Link(drifting_app() if app == "legacy" else client_app()) as link:
        for name in "ab":
            link.add_node({"fedforget-client": name})
        if app == "legacy":
            context = LegacyContext(server_context(), ServerConfig(1))
            RecordedWorkflow(
                lambda start: legacy.FedAvgM(
                    fraction_evaluate=0.0, initial_parameters=start, server_momentum=0.5
                ),
                model,
                initial_parameters=ndarrays_to_parameters(arrays),
                spool=tmp_path,
            )(link.grid, context)
            final = context.state.array_records["parameters"]
        else:
            final = Recorded(fedavg, model, spool=tmp_path).start(link.grid, initial, 1).arrays

    assert (list(final), clients_by_round(model)) == (list(initial), [["a", "b"]])
    head = model.read_checkpoint(model.refresh().head)
    torch.testing.assert_close(
        [*final.to_torch_state_dict().values()], [head[name] for name in shared], check_dtype=False
    )


def test_a_node_passes_on_subjects_and_its_owners_policy(model, tmp_path):
    def load_people(context):
        return *load(context), [f"p-{row // 4}" for row in range(12)]

    options = {"columns": ("x", "y"), "collate": default_collate, "allow": ["ascent"]}
    node = join(ClientApp(), load_people, **options)
    config = {"partition-id": 1, "fedforget-client": "a", "fedforget-token": token(model, "a")}
    context = Context(1, 1, config, RecordDict(), {})
    assert node.agent(context, *load_people(context))._site.allow == ("ascent",)

    config |= {"fedforget-allow": "", "fedforget-log": str(tmp_path / "sent.csv")}
    assert node.agent(context, *load_people(context))._site.allow == ()
    assert (tmp_path / "sent.csv").exists()

    model.record_round(1, result=model.read_checkpoint(model.head), clients={"a": 12})
    request = model.forget(client="a", subjects=["p-1"], method="pipeline")
    assert node.retained(context).indices == [0, 1, 2, 3, 8, 9, 10, 11]
    request.cancel()

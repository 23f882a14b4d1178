"""Frozen, personal and unusual tensors."""

import copy
import hashlib
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save

from fedforget import FedforgetError, ServiceError
from fedforget.evidence.verification import verify_file
from fedforget.ml.models.weights import for_saving
from tests.support import networks
from tests.support.agents import agent_for, serving
from tests.support.federation import unique_name
from tests.support.operators import averaged, local_round

RECIPE = {"lr": 0.03, "momentum": 0.9, "batch_size": 16}
SGD = partial(torch.optim.SGD, lr=0.03, momentum=0.9)
FROZEN = ("base.weight", "base.bias", "again.weight", "mask")


def register(server, net, factory, **options):
    architecture = f"tests.support.networks:{factory}"
    return server.service.register_model(
        unique_name(),
        net,
        architecture=architecture,
        input_shape=(1, 8, 8),
        training=RECIPE,
        **options,
    )


def train(net, records):
    return local_round(net, records.inputs, records.labels, torch.nn.CrossEntropyLoss(), SGD, 16)


def record(model, net, federation, rounds, hosted=True):
    for number in range(1, rounds + 1):
        updates = {name: train(net, records) for name, records in federation.clients.items()}
        net.load_state_dict(averaged(updates))
        model.record_round(number, updates, net)
    for name, records in federation.clients.items():
        if hosted or name != "graz":
            model.upload_dataset(name, records.inputs, records.labels)
    model.upload_holdout(federation.test.inputs, federation.test.labels)


def accuracy(net, records):
    return float((net.eval()(records.inputs).argmax(1) == records.labels).float().mean())


def test_a_frozen_base_is_stored_once_and_comes_back_to_the_bit(server, federation, tmp_path):
    net = networks.Adapted()
    registered = copy.deepcopy(net.state_dict())
    model = register(server, net, "Adapted")
    record(model, net, federation, 8, hosted=False)
    with serving(agent_for(server, model, "graz", federation.clients["graz"])):
        request = server.finish(model, clients=["oslo"])
        assert "base.weight" in request.info.summary
        assert request.verdict == "inconclusive"
        model.declare(data_free=["base.*", "again.*"])
        request.retry()
        server.run_next_job(model)
    path = request.wait(0).download(tmp_path / "whole.safetensors")
    whole, alone = (
        load_file(path),
        load_file(request.download(tmp_path / "alone.safetensors", frozen=False)),
    )

    assert request.verdict == "passed", request.info.summary
    assert all(whole[name].equal(registered[name]) for name in FROZEN)
    assert alone.keys() == {"out.weight", "out.bias", "flags"}
    torch.testing.assert_close(
        model.read_checkpoint(request.info.checkpoint_id), whole, rtol=0, atol=0
    )
    fresh = networks.Adapted()
    fresh.load_state_dict(whole)
    assert accuracy(fresh, federation.test) > 0.88
    base = registered["base.weight"].numpy().tobytes()
    objects = (each.read_bytes() for each in (server.folder / "home/objects").iterdir())
    assert sum(content.count(base) for content in objects) == 1
    (tmp_path / "key.pem").write_text(server.service.signing_keys())
    verify_file(
        request.download_report(tmp_path / "report.json"), tmp_path / "key.pem", checkpoint=path
    )
    part = server.http.get(
        f"/checkpoints/{request.info.checkpoint_id}/file", headers={"Range": "bytes=99-"}
    )
    assert part.content == path.read_bytes()[99:]


def test_updates_may_leave_frozen_tensors_out_but_not_change_them(server, federation):
    net = networks.Adapted()
    model = register(server, net, "Adapted")
    weights, _ = train(net, federation.clients["lyon"])
    adapters = {name: tensor for name, tensor in weights.items() if name not in FROZEN}
    sent = model._encode(weights)

    assert sent == save(for_saving(adapters))
    model.record_round(1, {"lyon": (adapters, 1), "graz": (net, 1)})
    model.record_round(
        2, {"lyon": ({n: w - w for n, w in weights.items() if n != "flags"}, 1)}, deltas=True
    )
    head = server.service.transport.read(f"/checkpoints/{model.head}/file")
    assert hashlib.sha256(head).hexdigest() == server.service.checkpoint(model.head).sha256
    with pytest.raises(ServiceError, match=r"base\.bias has changed, but was frozen"):
        model.record_round(3, {"lyon": (weights | {"base.bias": weights["base.bias"] + 1e-3}, 1)})


def test_a_module_set_up_for_inference_has_nothing_frozen(server):
    model = register(server, networks.with_norm().requires_grad_(False), "with_norm")
    assert model.info.spec.stored_once == ()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_lazy_reparametrised_and_observed_layers_with_extra_state(server, federation, tmp_path):
    net = networks.Odd()
    model = register(server, net, "Odd")
    net.load_state_dict(model.read_checkpoint(model.head), strict=False)
    record(model, net, federation, 10)
    request = server.finish(model, clients=["oslo"])
    before = accuracy(net, federation.test)
    net.load_state_dict(load_file(request.download(tmp_path / "result.safetensors")), strict=False)

    assert request.verdict == "passed", request.info.summary
    reported = request.report()["accuracy"]["test"]
    assert before == pytest.approx(reported["original"]["value"], abs=0.02)
    assert accuracy(net, federation.test) == pytest.approx(reported["result"]["value"], abs=0.02)
    assert accuracy(net, federation.backdoor.probe(federation.test)) < 0.2


def test_personal_tensors_stay_at_their_sites_and_each_site_keeps_its_accuracy(
    server, federation, tmp_path
):
    scanners = {"oslo": (1, 0), "turin": (0.2, 2), "lyon": (4, -3), "graz": (0.5, -1)}

    def seen_at(name, records):
        return records.of(scanners[name][0] * records.inputs + scanners[name][1], records.labels)

    sites, net = {n: seen_at(n, own) for n, own in federation.clients.items()}, networks.with_norm()
    model, nets = register(server, net, "with_norm", personal=["*.bn*"]), {}
    for number in range(1, 11):
        updates = {name: train(nets.get(name, net), records) for name, records in sites.items()}
        shared = {name: w for name, w in averaged(updates).items() if "bn" not in name}
        for name in sites:
            nets[name] = copy.deepcopy(net)
            nets[name].load_state_dict(updates[name][0] | shared)
        model.record_round(number, updates)
    for name in ("oslo", "turin", "lyon"):
        model.upload_dataset(name, sites[name].inputs, sites[name].labels)
    with serving(agent_for(server, model, "graz", sites["graz"])):
        request = server.finish(model, clients=["oslo"])
    result = load_file(request.download(tmp_path / "result.safetensors"))

    assert request.verdict == "passed", request.info.summary
    assert all(result[name].equal(w) for name, w in net.state_dict().items() if "bn" in name)
    losses = []
    for name in ("turin", "lyon", "graz"):
        test = seen_at(name, federation.test)
        net.load_state_dict(model.personalise(result, sites[name].inputs, sites[name].labels))
        losses.append(accuracy(nets[name], test) - accuracy(net, test))
    assert sum(losses) / 3 < 0.02
    with pytest.raises(FedforgetError, match="matches none of the model's tensors"):
        register(server, net, "with_norm", personal=["norm.*"])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_registering_leaves_an_observer_as_it_was(server):
    net = networks.Odd()
    net.lazy = torch.nn.Linear(64, 32)
    model = register(server, net, "Odd")
    assert not net.observer.min_val.numel()
    assert model.read_checkpoint(model.head)["observer.min_val"].shape == (32,)

"""Whatever model the operator has."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from fedforget import JobError
from fedforget.ml import architectures
from fedforget.ml.models import layout
from fedforget.ml.models.network import Network
from fedforget.ml.models.weights import manifest_of
from fedforget.protocol.spec import BUILT_IN_ARCHITECTURES, ModelSpec
from tests.support import networks
from tests.support.federation import trained, unique_name
from tests.support.processes import FACTORIES

TIED, CONVOLUTIONAL_HEAD, PRETRAINED, TOKENS = FACTORIES[:4]


def network_of(architecture, shape, device="cpu"):
    manifest = manifest_of(architectures.build(architecture, shape, 10, FACTORIES))
    return Network(ModelSpec(architecture, shape, 10, manifest), torch.device(device), FACTORIES)


@pytest.mark.parametrize(
    "architecture",
    [
        *BUILT_IN_ARCHITECTURES,
        *(f"torchvision/{name}" for name in ("resnet18", "squeezenet1_1", "mnasnet0_5")),
    ],
)
def test_each_architecture_builds_and_has_a_head(architecture):
    network = network_of(architecture, (3, 32, 32))
    assert network.fingerprint(network.fresh_weights(0)).shape == (2, 10)
    assert len(network.head.module.weight) == 10
    assert network.head.gives_logits == ("squeezenet" not in architecture)


def test_a_factory_that_loads_weights_still_gives_a_fresh_start():
    fresh = network_of(PRETRAINED, (1, 8, 8)).fresh_weights(0)["1.weight"]
    loaded = networks.pretrained()[1].weight.detach()
    assert abs(torch.stack([fresh.flatten(), loaded.flatten()]).corrcoef()[0, 1]) < 0.2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_conda_keeps_ties_buffers_and_types(server, dtype, tmp_path):
    federation, net = trained(TIED, 4), networks.tied().to(dtype)
    net.load_state_dict(federation.start)
    model = server.service.register_model(
        unique_name(), net, architecture=TIED, input_shape=(1, 8, 8)
    )
    for number, (updates, _) in enumerate(federation.rounds, 1):
        model.record_round(number, dict(list(updates.items())[number % 2 :]))  # oslo sits some out
    before = load_file(model.download_head(tmp_path / "before"))

    request = server.finish(model, clients=["oslo"], method="conda", parameters={"alpha": 0.8})
    after = load_file(request.download(tmp_path / "after"))

    assert {k: w.dtype for k, w in after.items()} == {
        k: w.dtype for k, w in net.state_dict().items()
    }
    assert torch.equal(after["again.weight"], after["middle.weight"])
    assert not torch.equal(after["middle.weight"], before["middle.weight"])
    for name, _ in net.named_buffers():
        assert torch.equal(after[name], before[name])
    assert after["norm.num_batches_tracked"] > 0


@pytest.mark.parametrize("architecture", [TIED, CONVOLUTIONAL_HEAD])
def test_fedcare_forgets_a_class_of_an_operators_own_model(server, architecture, tmp_path):
    federation = trained(architecture, 12)
    model, test = federation.record(server.service), federation.test
    parameters = {"generator_steps": 20}
    result = server.finish(model, classes=[2], method="fedcare", parameters=parameters)
    weights, others = result.download(tmp_path / "w"), test[test.labels != 2]

    assert federation.accuracy(federation.original, test[test.labels == 2]) > 0.5
    assert federation.accuracy(weights, test[test.labels == 2]) == 0
    assert (
        federation.accuracy(weights, others)
        > federation.accuracy(federation.original, others) - 0.03
    )


def job_error(server, net, architecture):
    model = server.service.register_model(
        unique_name(), net, architecture=architecture, input_shape=(1, 8, 8), privacy={}
    )
    model.record_round(1, {"a": (net, 1), "b": (net, 1)})
    with pytest.raises(JobError) as caught:
        server.finish(model, clients=["a"])
    return str(caught.value)


def test_a_factory_that_is_not_listed_is_never_imported(server, tmp_path, monkeypatch):
    (tmp_path / "unlisted.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    assert "FEDFORGET_ARCHITECTURES" in job_error(server, networks.tied(), "unlisted:make")
    assert not (tmp_path / "ran").exists()


def test_a_worker_with_other_model_code_is_caught(server):
    net = architectures.mlp((1, 8, 8), 10)
    assert "does not build the registered model" in job_error(server, net, "cnn")
    net[2] = nn.Tanh()
    assert "other outputs" in job_error(server, net, "mlp")


def test_registering_leaves_the_module_alone_and_sees_through_wrappers(server):
    net = networks.tied().train()
    model = server.service.register_model(
        unique_name(), nn.DataParallel(net), architecture=TIED, input_shape=(1, 8, 8)
    )
    assert net.training
    assert net.norm.num_batches_tracked == 0
    assert [spec.name for spec in model.info.spec.manifest] == list(net.state_dict())


def test_a_model_of_token_ids_with_a_tied_head_goes_through_fedcare(server, tmp_path):
    net = networks.tokens()
    model = server.service.register_model(
        unique_name(), net, architecture=TOKENS, input_shape=(5,), input_dtype="int64"
    )
    ids = torch.randint(6, (60, 5))
    model.upload_dataset("a", ids, ids[:, 0])
    request = server.finish(model, client="a", ids=range(10), method="fedcare")

    after = load_file(request.download(tmp_path / "w"))
    assert torch.equal(after["head.weight"], after["embedding.weight"])
    assert not torch.equal(after["head.weight"], net.head.weight)
    assert "left out" in request.report()["steps"][0]["why"]


def test_features_line_up_with_records_even_on_a_networks_first_use(federation):
    network = network_of("mlp", (1, 8, 8))
    features, logits = network.features(federation.original, federation.test)
    torch.testing.assert_close(network.head.module(features), logits)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_recurrent_model_goes_backward_in_eval_mode_without_cudnn(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    name, inputs = "tests.support.networks:Recurrent", torch.randn(4, 1, 8, 8)
    spec = ModelSpec(name, (1, 8, 8), 10, manifest_of(networks.Recurrent()))
    network = Network(spec, torch.device(device), [name])

    for is_training in (False, True):
        network.module.train(is_training)
        network.forward(inputs).sum().backward()
        assert network.module.used_cudnn == is_training


def test_an_operators_convolutions_are_channels_last_unless_that_breaks_their_code():
    def is_channels_last(module):
        layout.prefer_channels_last(module, lambda: module(torch.randn(2, 3, 8, 8)), is_own=True)
        assert module.eval()(torch.randn(2, 3, 8, 8)).shape == (2, 4 * 36)
        return not module[0].weight.is_contiguous()

    class Viewed(torch.nn.Module):
        def forward(self, maps):
            return maps.view(len(maps), -1)

    layers = [torch.nn.Conv2d(3, 4, 3), norm := torch.nn.BatchNorm2d(4)]
    assert is_channels_last(torch.nn.Sequential(*layers, torch.nn.Flatten()))
    assert not is_channels_last(torch.nn.Sequential(*layers, Viewed()))
    assert norm.num_batches_tracked == 0  # the trials leave no trace

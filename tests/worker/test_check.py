"""`fedforget check`: what is wrong shows before a request comes."""

import copy
import threading
from functools import partial

import pytest
import torch
from torch import nn

from fedforget import ServiceError
from fedforget_worker import execution
from tests.support import networks
from tests.support.agents import agent_for, serving
from tests.support.federation import unique_name
from tests.support.operators import averaged, local_round
from tests.support.processes import wait_until

RECIPE = {"lr": 0.03, "momentum": 0.9, "batch_size": 16}
WEIGHTS = [1.0] * 7 + [4.0] * 3


def trained(server, federation, recipe=RECIPE, *, loss_of=None, noise=0.0, frozen=None, lr=0.03):
    net = networks.with_norm()
    model = server.service.register_model(
        unique_name(),
        net,
        architecture="tests.support.networks:with_norm",
        input_shape=(1, 8, 8),
        training=recipe,
    )
    if frozen:
        net.get_submodule(frozen).requires_grad_(False)
    sgd = partial(torch.optim.SGD, lr=lr, momentum=0.9)
    for number in range(1, 5):
        updates = {
            name: local_round(
                net, own.inputs, own.labels, loss_of or nn.CrossEntropyLoss(), sgd, 16
            )
            for name, own in federation.clients.items()
        }
        for weights, _ in updates.values():
            weights["dense.weight"] += noise * torch.randn(48, 64)
        net.load_state_dict(averaged(updates))
        model.record_round(number, copy.deepcopy(updates))
    for name, own in federation.clients.items():
        if name != "graz":
            model.upload_dataset(name, own.inputs, own.labels)
    model.upload_holdout(federation.test.inputs, federation.test.labels)
    return model


def check(server, model, **options):
    worker = threading.Thread(target=wait_until, args=[partial(server.run_next_job, model)])
    worker.start()
    found = model.check(**options)
    worker.join()
    return found


def problems(found):
    return " ".join(f"{f.clients} {f.detail}" for f in found.findings if f.status == "problem")


def test_an_honest_federation_is_ready(server, federation):
    weighted = nn.CrossEntropyLoss(torch.tensor(WEIGHTS), label_smoothing=0.1)
    recipe = RECIPE | {"class_weights": WEIGHTS, "label_smoothing": 0.1}
    model = trained(server, federation, recipe, loss_of=weighted)
    with serving(agent := agent_for(server, model, "graz", federation.clients["graz"])):
        found = check(server, model)

    assert (found.ready, found.recipe, problems(found)) == (True, "confirmed", "")
    assert {option.method for option in found.methods if option.seconds} == {"auto", "retrain"}
    assert "weights" not in agent.log.path.read_text()


@pytest.mark.parametrize(
    ("mistake", "named"),
    [
        ({"loss_of": nn.CrossEntropyLoss(torch.tensor(WEIGHTS))}, "class weights"),
        ({"noise": 0.01}, "added noise"),
        ({"frozen": "dense"}, '"dense.weight" unchanged'),
    ],
)
def test_what_the_recipe_lacks_is_named(server, federation, mistake, named):
    found = check(server, trained(server, federation, **mistake))
    assert (found.ready, found.recipe) == (False, "contradicted")
    assert named in problems(found)


def test_a_recipe_can_be_mended_and_each_agent_has_to_accept_that(server, federation):
    model = trained(server, federation, loss_of=nn.CrossEntropyLoss(torch.tensor(WEIGHTS)))
    with pytest.raises(ServiceError, match="2 class_weights for 10 classes"):
        model.declare(training={"class_weights": [1, 4]})
    with serving(agent_for(server, model, "graz", federation.clients["graz"])):
        model.declare(training={"class_weights": torch.tensor(WEIGHTS)})
        assert "Restart its agent" in check(server, model).error
    with serving(agent_for(server, model, "graz", federation.clients["graz"])):
        assert check(server, model).ready


def test_a_job_does_not_pass_where_retraining_would_drop_the_noise(server, federation):
    request = server.finish(trained(server, federation, noise=0.01), client="lyon", ids=[0])
    assert request.verdict == "inconclusive"
    assert "added noise" in request.info.summary


def test_a_wrong_file_of_the_right_size_is_named_by_a_check_and_by_a_job(server, federation):
    model, size = trained(server, federation), len(federation.clients["graz"])
    assert size <= len(federation.test)
    wrong = federation.test[:size]
    with serving(agent_for(server, model, "graz", wrong.of(1.001 * wrong.inputs, wrong.labels))):
        request = server.finish(model, client="graz", ids=[0])
        found = check(server, model)

    assert request.verdict == "inconclusive"
    assert "do not give the update that it recorded" in request.info.summary
    assert problems(found).startswith("['graz']")
    assert "wrong data file" in problems(found)


def test_a_silent_site_and_a_holdout_that_sites_have_are_problems(server, federation):
    model, lyon = trained(server, federation), federation.clients["lyon"]
    server.service.create_token("site", models=[model.name], client="graz")
    model.upload_holdout(lyon.inputs[:100], lyon.labels[:100])
    said = problems(check(server, model, site_deadline=0.5))

    assert "['graz'] The agent did not answer" in said
    assert "['lyon'] Sites have 100 record(s)" in said
    assert "It has 100 records" in said


def test_with_nothing_to_replay_the_command_still_exits_0(embedded, federation):
    model = federation.record(embedded.service)
    model.set_retention(keep_deltas=False)
    done = embedded.cli("check", model.name)
    assert (done.returncode, "Not confirmed" in done.stdout) == (0, True), done.stderr


def test_the_preflight_rests_on_a_workers_timing_and_grows_with_the_training(server, federation):
    model = federation.record(server.service)
    assert not model.preflight(clients=["oslo"]).is_measured

    execution.attempt(server.backend, model.name)

    def retraining(rounds):
        found = model.preflight(clients=["oslo"], method="retrain", parameters={"rounds": rounds})
        assert found.is_measured
        return next(option.seconds for option in found.methods if option.method == "retrain")

    assert 8 < retraining(100_000) / retraining(10_000) <= 10

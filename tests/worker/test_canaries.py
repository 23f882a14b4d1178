"""A clean client's removal, tested by the canaries that its site trained on."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from sqlalchemy import update
from torch.utils.data import DataLoader, TensorDataset

from fedforget import FedforgetError
from fedforget.ml import simulation
from fedforget.ml.federation.sites.ascent import ascend
from fedforget.ml.models import canaries
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import manifest_of
from fedforget.protocol.orders import Ascend
from fedforget.protocol.scope import Selection
from fedforget.protocol.spec import ModelSpec
from fedforget.site_canaries import with_canaries
from fedforget_server.registry.tables.models import Model
from tests.oracle.tracer import Tracer
from tests.support.agents import agent_for
from tests.support.federation import trained
from tests.support.jobs import ID_KEY


def as_records(dataset):
    return Records.of(*next(iter(DataLoader(dataset, len(dataset)))))


@pytest.fixture(scope="module")
def marked(server):
    """Turin plants canaries and trains. Its records are never uploaded, and its agent is gone."""
    federation = trained()
    model, own = federation.register(server.service), federation.clients["turin"]
    with server.backend.write() as db:  # the key draws the canaries, so it is the test's seed
        db.execute(update(Model).filter_by(name=model.name).values(id_key=ID_KEY))
    dataset = TensorDataset(own.inputs, own.labels)
    with_them = as_records(agent_for(server, model, "turin", dataset).with_canaries(dataset))
    others = {name: federation.clients[name] for name in ("lyon", "graz")}
    rounds = federation.train(federation.start, {"turin": with_them, **others}, 14)
    for number, (updates, _) in enumerate(rounds, 1):
        model.record_round(number, updates)
    for name, records in others.items():
        model.upload_dataset(name, records.inputs, records.labels)
    model.upload_holdout(federation.test.inputs, federation.test.labels)

    def judge(weights):
        parameters = {"checkpoint": model.upload_checkpoint(weights).id, "site_deadline": 0.2}
        request = server.finish(model, clients=["turin"], method="external", parameters=parameters)
        [check] = [each for each in request.report()["checks"] if each["test"] == "canaries"]
        verdict = request.verdict
        request.cancel()
        return verdict, check["outcome"]

    return SimpleNamespace(
        judge=judge, original=rounds[-1][1], others=others, canaries=with_them[len(own) :]
    )


def test_an_honest_retraining_passes_and_the_untouched_model_fails(marked, federation):
    network = federation.network
    *_, (_, honest) = simulation.train_federation(
        network, network.fresh_weights(5), marked.others, 14, 5
    )
    assert marked.judge(honest) == ("passed", "cleared")
    assert marked.judge(marked.original) == ("failed", "remains")


def test_an_edit_aimed_at_the_canaries_does_not_pass(marked, federation):
    nothing = dict.fromkeys(["exclude", "forget", "spare"], Selection())
    order = Ascend(
        **nothing,
        seed=0,
        generator_norm="group",
        project=True,
        protect_retained=True,
        loss="margin",
        steps=None,
        step_size=None,
    )
    for steps in (25, 50):
        inputs, aimed = {"model": marked.original}, replace(order, steps=steps)
        edited, _ = ascend(federation.network, aimed, inputs, marked.canaries, federation.test)
        assert marked.judge(edited)[0] != "passed"


def test_canaries_never_bring_back_a_forgotten_class(federation):
    every, fewer = (
        canaries.planted(federation.network, ID_KEY, "turin", frozenset(gone)) for gone in ([], [3])
    )
    assert torch.equal(fewer.inputs, every[every.labels != 3].inputs)
    assert len(fewer) < len(every)


@pytest.mark.parametrize(
    ("record", "columns"),
    [
        ((torch.zeros(1, 8, 8), 3), None),
        ([torch.zeros(1, 8, 8).double(), torch.tensor([3])], None),
        ({"image": torch.zeros(1, 8, 8), "digit": 3, "note": "x"}, ("image", "digit")),
    ],
)
def test_canaries_batch_with_the_sites_own_records(federation, record, columns):
    own = canaries.planted(federation.network, ID_KEY, "turin", frozenset())
    dataset = with_canaries([record] * 5, own, columns)
    batch = next(iter(DataLoader(dataset, len(dataset))))
    inputs = batch["image" if columns else 0]
    assert torch.equal(inputs[5 :: canaries.COPIES].float(), own.inputs)


def test_records_that_are_not_tensors_are_refused(federation):
    own = canaries.planted(federation.network, ID_KEY, "turin", frozenset())
    with pytest.raises(FedforgetError, match="gives a str"):
        with_canaries([("a sentence", 1)], own, None)


def test_no_canary_is_made_of_integers_whose_range_is_unknown():
    name = "tests.oracle.tracer:Tracer"
    spec = ModelSpec(name, (2,), 4, manifest_of(Tracer()), input_dtype="int64")
    assert canaries.planted(Network(spec, allowed=[name]), ID_KEY, "turin", frozenset()) is None

"""Ways in which `passed` could be signed for something that is not so, checked on the weights."""

from dataclasses import asdict

import pytest
import torch

from fedforget.ml.models.records import Records
from fedforget_server.erasures.assignments import Assignment
from fedforget_worker import execution
from tests.support import networks
from tests.support.checks import refused
from tests.support.federation import TRAINING, trained, unique_name
from tests.support.processes import FACTORIES, wait_until

ANYWAY = {"override_reason": "for the test"}


def weights_of(model, request):
    return model.read_checkpoint(request.info.checkpoint_id)


def assumed(request):
    return {each["name"]: each["status"] for each in request.report()["assumptions"]}


def train_on(federation, model, clients, rounds, run):
    head = model.read_checkpoint(model.refresh().head)
    for number, (updates, _) in enumerate(federation.train(head, clients, rounds), 1):
        model.record_round(number, updates, run=run)
    return model.read_checkpoint(model.head)


def test_records_that_were_trained_on_again_are_noticed_and_forgotten_again(server, federation):
    model, probe = federation.record(server.service), federation.backdoor.probe(federation.test)
    model.upload_probe("trigger", probe.inputs, probe.labels)
    scope = {"client": "oslo", "ids": federation.poisoned_ids}
    first = server.finish(model, **scope)
    first.promote()
    execution.attempt(server.backend, model.name)
    assert model.refresh().info.relearned == []

    relapsed = train_on(federation, model, federation.clients, 10, "careless")
    execution.attempt(server.backend, model.name)

    assert federation.backdoor_success(relapsed) > 0.5
    assert model.refresh().info.relearned == [first.id]
    assert len(list(server.service.audit_log(request=first.id, action="request.relearned"))) == 1
    again = server.finish(model, **scope)
    assert (again.id != first.id, again.verdict) == (True, "passed")
    assert federation.backdoor_success(weights_of(model, again)) < 0.1
    again.promote()
    execution.attempt(server.backend, model.name)
    assert first.refresh().info.relearned_at is None


def test_a_worker_finds_a_relearned_class_by_itself(embedded, federation):
    model = federation.record(embedded.service)
    request = model.forget(classes=["seven"], promote_on_pass=True).wait()
    assert request.info.promoted_at, request.info.summary
    train_on(federation, model, federation.clients, 4, "careless")
    wait_until(lambda: request.refresh().info.relearned_at, 30)
    assert model.refresh().info.relearned == [request.id]


def test_forgotten_rows_stay_forgotten_in_any_order(server, federation):
    model, oslo = federation.record(server.service), federation.clients["oslo"]
    rows = [federation.ids["oslo"].index(name) for name in federation.poisoned_ids]
    model.upload_dataset("oslo", oslo.inputs, oslo.labels)
    request = model.forget(client="oslo", ids=rows)
    shuffled = oslo[torch.randperm(len(oslo))]
    model.upload_dataset("oslo", shuffled.inputs, shuffled.labels)
    with refused(409, "unrecognisable-records", '"oslo"'):
        model.upload_dataset("oslo", 2 * oslo.inputs + 1, oslo.labels)
    server.run_next_job(model)

    assert request.wait(0).verdict == "passed"
    assert federation.backdoor_success(weights_of(model, request)) < 0.1
    request.promote()
    receipt = request.purge()
    assert [i.count for i in receipt.destroyed if i.kind == "hosted records"] == [len(rows)]
    assert any("fingerprints" in remainder.what for remainder in receipt.remains)
    with refused(409, "forgotten-records", f"{len(rows)} of the records"):
        model.upload_dataset("oslo", oslo.inputs.flip(0), oslo.labels.flip(0))


def test_a_declared_start_that_holds_the_backdoor_is_found_out(server, federation):
    model = server.service.register_model(
        unique_name(),
        federation.network.load(federation.original),
        architecture="mlp",
        input_shape=(1, 8, 8),
        training=asdict(TRAINING),
        clean_start=True,
    )
    train_on(federation, model, federation.clients, 6, "main")
    for name, records in federation.clients.items():
        model.upload_dataset(name, records.inputs, records.labels)
    model.upload_holdout(federation.test.inputs, federation.test.labels)

    request = server.finish(model, clients=["oslo"], method="retrain", parameters={"rounds": 12})

    assert federation.backdoor_success(weights_of(model, request)) > 0.5
    assert (request.verdict, assumed(request)["clean-start"]) == ("inconclusive", "in-doubt")
    assert not request.report()["exact"]
    assert not model.refresh().info.clean_start
    request.retry()
    server.run_next_job(model)
    assert federation.backdoor_success(weights_of(model, request.wait(0))) < 0.1
    request.promote(**ANYWAY)
    request.purge()
    assert model.checkpoints()[0].purged


@pytest.mark.parametrize(("holdout", "status"), [(True, "trusted"), (False, "untested")])
def test_an_honest_declared_start_is_in_the_report(server, federation, holdout, status):
    model = federation.record(server.service, clean_start=True, holdout=holdout)
    request = server.finish(model, clients=["lyon"], method="retrain")

    assert (request.verdict, assumed(request)["clean-start"]) == ("passed", status)
    assert request.info.summary.startswith("An assumption was not confirmed") != holdout


def test_retraining_starts_from_the_last_checkpoint_before_a_client_joined(server, federation):
    model = federation.register(server.service, clean_start=True)
    others = {name: own for name, own in federation.clients.items() if name != "oslo"}
    train_on(federation, model, others, 10, "before")
    spoiled = train_on(federation, model, federation.clients, 3, "after")
    for name, records in federation.clients.items():
        model.upload_dataset(name, records.inputs, records.labels)
    model.upload_holdout(federation.test.inputs, federation.test.labels)

    request = server.finish(model, clients=["oslo"], method="retrain")

    [step] = request.report()["steps"]
    assert (step["from_recorded_round"], step["rounds"], request.verdict) == (10, 3, "passed")
    assert federation.backdoor_success(weights_of(model, request)) < 0.1
    assert federation.backdoor_success(spoiled) > 0.2
    assert "recorded-rounds" in assumed(request)


def test_a_scaler_is_kept_as_registered_and_has_to_be_declared(server):
    federation, net = trained(FACTORIES[4], 1), networks.scaled()
    offset = 30 * torch.rand(64)
    net.mean += offset  # after the factory has run

    def raw(records):
        return Records.of(records.inputs + offset.view(1, 8, 8), records.labels)

    model = server.service.register_model(
        unique_name(),
        net,
        architecture=FACTORIES[4],
        input_shape=(1, 8, 8),
        training=asdict(TRAINING),
    )
    clients, test = {n: raw(own) for n, own in federation.clients.items()}, raw(federation.test)
    train_on(federation, model, clients, 10, "main")
    for name, records in clients.items():
        model.upload_dataset(name, records.inputs, records.labels)
    model.upload_holdout(test.inputs, test.labels)

    request = server.finish(model, clients=["oslo"])

    assert federation.accuracy(weights_of(model, request), test) > 0.9
    assert (request.verdict, request.report()["exact"]) == ("inconclusive", False)
    assert '("mean")' in request.info.summary
    model.declare(data_free=["mea?"])
    request.retry()
    server.run_next_job(model)
    assert (request.wait(0).verdict, assumed(request)["data-free"]) == ("passed", "trusted")
    model.declare(data_free=[])
    with refused(409, "declaration-withdrawn"):
        request.promote()


def test_a_class_that_was_filed_by_mistake_is_not_lost(server, federation):
    model, sevens = federation.record(server.service), federation.test[federation.test.labels == 7]
    mistake = model.forget(classes=["seven"])
    request = model.forget(clients=["oslo"])
    while server.run_next_job(model):
        pass
    assert request.wait(0).report()["scope"]["other_requests_left_out"] == 1
    mistake.cancel()

    with refused(409, "lacks-cancelled-data", mistake.id):
        request.promote()
    request.retry()
    server.run_next_job(model)
    request.promote()
    assert federation.accuracy(weights_of(model, request), sevens) > 0.9


def test_a_second_request_for_the_same_data_is_not_trained_for_again(server, federation):
    model = federation.record(server.service)
    first, second = (server.finish(model, clients=["oslo"]) for _ in range(2))

    torch.testing.assert_close(*(weights_of(model, r) for r in (first, second)), rtol=0, atol=0)
    assert (second.verdict, second.report()["cost"]["unlearning"]["flops"]) == ("passed", 0)


def test_a_request_that_arrives_during_a_job_takes_its_data_out_of_it(
    server, federation, monkeypatch
):
    model, report, late = federation.record(server.service), Assignment.report_progress, []

    def file_another(assignment, stage, progress):
        if stage == "retraining" and not late:
            late.append(model.forget(clients=["oslo"]))
        report(assignment, stage, progress)

    monkeypatch.setattr(Assignment, "report_progress", file_another)
    request = server.finish(model, clients=["lyon"], method="retrain")

    assert late
    assert request.report()["exact"]
    assert federation.backdoor_success(weights_of(model, request)) < 0.1


def test_the_same_records_at_another_site_stop_a_pass(server, federation):
    model, clients = federation.record(server.service), federation.clients
    both = [clients["lyon"], clients["oslo"]]
    model.upload_dataset(
        "lyon", *(torch.cat([getattr(r, p) for r in both]) for p in ("inputs", "labels"))
    )
    probe = federation.backdoor.probe(federation.test)
    model.upload_probe("trigger", probe.inputs, probe.labels)

    request = server.finish(model, clients=["oslo"], method="retrain")

    assert federation.backdoor_success(weights_of(model, request)) > 0.8
    assert request.verdict == "inconclusive"
    assert assumed(request)["no-copies"] == "in-doubt"
    assert "a test (probe) finds it" in request.info.summary


@pytest.mark.parametrize("method", ["auto", "conda"])
def test_a_round_from_the_weights_that_a_promotion_replaced_is_refused(server, federation, method):
    model = federation.record(server.service)
    others = {name: own for name, own in federation.clients.items() if name != "oslo"}
    request = server.finish(model, clients=["oslo"], method=method)
    request.promote(**ANYWAY)
    request.purge()
    restarted = server.service.model(model.name)
    [(updates, result)] = federation.train(federation.original, others, 1)

    for sent in ({"updates": updates}, {"updates": {}, "result": result}):
        with refused(409, "wrong-base", "download_head"):
            restarted.record_round(13, **sent)
    train_on(federation, restarted, others, 3, "honest")
    restarted.record_round(4, updates, trust_base=True)
    assert list(server.service.audit_log(model=model.name, action="round.base-trusted"))

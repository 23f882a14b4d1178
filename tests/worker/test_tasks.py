"""Each kind of task, trained by a loop that owes nothing to the product's."""

import pytest
import torch
from safetensors.torch import load_file

from fedforget import ServiceError
from tests.support.operators import JOBS, operator_of


@pytest.fixture(scope="module", params=JOBS)
def recorded(server, request):
    operator = operator_of(request.param)
    return operator, operator.record(server.service)


@pytest.fixture(autouse=True)
def _cancel_afterwards(server, recorded):
    yield
    for request in server.service.requests(model=recorded[1].name):
        request.cancel()


@pytest.mark.parametrize("method", ["auto", "retrain"])
def test_a_poisoner_goes_and_quality_is_kept(server, recorded, method, tmp_path):
    operator, model = recorded
    request = server.finish(model, clients=["oslo"], method=method)
    report, result = request.report(), load_file(request.download(tmp_path / "result.safetensors"))

    assert request.verdict == "passed", request.info.summary
    assert report["measure"]["name"] == operator.job.measure
    assert {a["name"]: a["status"] for a in report["assumptions"]}["recipe"] == "tested"
    assert operator.loss(result, operator.probe) > 3 * operator.loss(
        operator.original, operator.probe
    )
    assert operator.loss(result, operator.holdout) < 1.2 * operator.loss(
        operator.original, operator.holdout
    )
    assert operator.job.measure in request.download_report(tmp_path / "report.html").read_text()


def test_no_placebo_passes_and_a_retraining_made_elsewhere_does(server, recorded):
    operator, model = recorded
    original, head = operator.original, list(operator.original)[-2:]
    others = {name: records for name, records in operator.sites.items() if name != "oslo"}
    candidates = {
        "untouched": original,
        "scaled outputs": original | {name: 0.9 * original[name] for name in head},
        "noise": {
            n: w + 0.05 * w.std(correction=0) * torch.randn_like(w) for n, w in original.items()
        },
        "wrecked": {name: torch.randn_like(weights) for name, weights in original.items()},
        "retrained": operator.train(others, len(operator.rounds))[1],
    }

    def verdict(weights):
        parameters = {"checkpoint": model.upload_checkpoint(weights).id}
        return server.finish(
            model, clients=["oslo"], method="external", parameters=parameters
        ).verdict

    assert [name for name, each in candidates.items() if verdict(each) == "passed"] == ["retrained"]


def test_conda_runs_and_fedcare_needs_classes(server, recorded):
    operator, model = recorded
    assert server.finish(model, clients=["oslo"], method="conda").report()["utility"]
    if operator.task == "binary":
        quick = {"generator_steps": 20, "recovery_rounds": 1}
        assert server.finish(model, clients=["oslo"], method="fedcare", parameters=quick).verdict
        return
    with pytest.raises(ServiceError, match="no one class"):
        model.forget(clients=["oslo"], method="fedcare")
    with pytest.raises(ServiceError, match="not of one class"):
        model.forget(classes=[0])

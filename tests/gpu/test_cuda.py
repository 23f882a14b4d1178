"""Every method and the audit on a GPU. With `--confcutdir tests/gpu` they need no service."""

from pathlib import Path

import pytest
import torch

from benchmarks.federations import Case
from fedforget.ml.unlearning import Unlearning, method_for
from fedforget.protocol.parameters import PARAMETERS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["digits", "digits-batchnorm"])
def case(request, tmp_path_factory):
    return Case(request.param, 1, Path(), tmp_path_factory.mktemp("trained"))


@pytest.mark.parametrize(
    ("method", "scenario", "remote"),
    [
        ("auto", "poisoned-client", False),
        ("auto", "poisoned-client", True),
        ("retrain", "poisoned-records", False),
        ("conda", "poisoned-client", False),
        ("fedcare", "poisoned-client", False),
        ("fedcare", "poisoned-records", False),
    ],
)
def test_a_backdoor_goes_and_the_model_stays_whole(case, method, scenario, remote):
    job, audit_job = case.job(case.scope(scenario), remote=remote)
    parameters = PARAMETERS[method]()

    done = Unlearning(job, parameters, audit_job.holdout, {}).run(method_for(parameters))

    assert all(tensor.is_cuda for tensor in done.weights.values())
    assert case.backdoor_success(done.weights) < case.backdoor_success(job.original) / 3
    assert done.findings.utility.outcome != "damaged"


def test_a_forgotten_class_is_no_longer_predicted(case):
    job, audit_job = case.job(case.scope("class"))
    parameters = PARAMETERS["fedcare"]()

    done = Unlearning(job, parameters, audit_job.holdout, {}).run(method_for(parameters))

    assert case.accuracy(done.weights, case.test[case.test.labels == case.leaving_class]) == 0

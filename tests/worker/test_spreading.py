"""One job's hosted sites on several workers."""

import signal

import pytest
import torch
from sqlalchemy import select

from fedforget.ml import architectures
from fedforget_server.sites.tables import JobHelper, SiteWork
from fedforget_worker.shares import Costs, deal
from tests.support.federation import Tiny
from tests.support.processes import Server, wait_until

COSTS = Costs(seconds_a_pass=0, storing=0.02, fetching=0.01)
SHAPE = (1, 28, 28)


def test_a_long_exchange_is_shared_evenly_and_an_order_of_unknown_length_stays():
    assert deal([3, 1, 0, 2, 2], 2, COSTS) == [0, 0, 0, 1, 1]


def test_orders_are_swapped_where_taking_the_longest_first_leaves_a_gap():
    assert deal([3, 3, 2, 2, 2], 2, COSTS) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(("seconds", "workers"), [(0.01, 1), (0.1, 8), (1, 8)])
def test_an_exchange_goes_only_to_as_many_workers_as_make_it_quicker(seconds, workers):
    assert len(set(deal([seconds] * 8, 8, COSTS))) == workers


def hosted_model(service, name):
    torch.manual_seed(0)
    net = architectures.build("resnet8", SHAPE, 10)
    model = service.register_model(name, net, architecture="resnet8", input_shape=SHAPE)
    for client in "abcde":
        model.upload_dataset(client, torch.randn(450, *SHAPE), torch.arange(450) % 10)
    return model


@pytest.mark.slow
def test_a_helper_changes_no_bit_gives_way_to_a_job_and_may_be_lost(stack, tmp_path):
    with Server(tmp_path, **stack.fresh_settings()) as server:

        def forget(model):
            parameters = {"rounds": 6}
            return model.forget(client="a", ids=range(150), method="retrain", parameters=parameters)

        def helper_with_answers():
            with server.backend.read() as db:
                helping = select(JobHelper.id).join(SiteWork, SiteWork.helper_id == JobHelper.id)
                return db.scalar(helping.where(SiteWork.answered))

        workers = [server.start_worker(), server.start_worker()]
        tiny = Tiny(server.service)
        tiny.train("a", "b")
        whole = forget(hosted_model(server.service, "whole"))
        wait_until(helper_with_answers, 60)
        tiny.model.forget(clients=["a"]).wait()
        assert whole.refresh().state == "running"
        whole.wait()

        struck = forget(hosted_model(server.service, "struck"))
        wait_until(helper_with_answers, 60)
        [helper] = [worker for worker in workers if struck.job_id not in worker.log.read_text()]
        helper.signal_all(signal.SIGKILL)
        struck.wait()

        results = {server.service.checkpoint(r.info.checkpoint_id).sha256 for r in (whole, struck)}
        assert len(results) == 1
        assert server.http.get(f"/jobs/{struck.job_id}").json()["tries"] == 1

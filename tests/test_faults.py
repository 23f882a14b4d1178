"""FEDFORGET_FULL_FAULTS=1 runs the long form: every stage and commit, and 10,000 requests."""

import os

import pytest

from fedforget_server.erasures import lifecycle
from tests.support.chaos import COMMITS, STAGES, Chaos

IS_FULL = bool(os.environ.get("FEDFORGET_FULL_FAULTS"))

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600 if IS_FULL else 600)]


@pytest.fixture(scope="module")
def running(stack, tmp_path_factory):
    with Chaos(stack, tmp_path_factory.mktemp("chaos")) as chaos:
        yield chaos


@pytest.fixture
def chaos(running):
    running.filed = []
    return running


def test_whatever_breaks_each_request_ends_exactly_once(chaos):
    chaos.strike_stages(STAGES if IS_FULL else ["auditing: training a reference"])
    chaos.strike_services(32 if IS_FULL else 1)
    assert chaos.check() > 0


def test_a_worker_that_wakes_after_its_lease_has_gone_writes_nothing(chaos):
    chaos.outlive_a_lease()
    assert chaos.check() > 0


def test_a_missing_fence_would_be_noticed(chaos):
    with (
        chaos.workers_without(lifecycle, "job.fence != self.fence or "),
        pytest.raises(AssertionError, match="a stale worker wrote"),
    ):
        chaos.outlive_a_lease()
    [(_, [request])] = chaos.filed
    request.cancel()


def test_a_job_outlives_its_sites_agent(chaos):
    chaos.kill_an_agent()
    chaos.check()


def test_a_fault_inside_a_commit_loses_and_doubles_nothing(chaos):
    if IS_FULL:
        for action in COMMITS:
            by_a_worker = action.startswith("job.")
            chaos.carry_a_batch(
                500, {action: chaos.kill_workers if by_a_worker else chaos.kill_apis}
            )
            chaos.carry_a_batch(500, {action: chaos.restart_postgres})
        for fault in (chaos.restart_minio, chaos.restart_redis, chaos.deliver_twice):
            chaos.carry_a_batch(1000, dict.fromkeys(COMMITS, fault))
    else:
        chaos.carry_a_batch(
            5, {"round.committed": chaos.kill_apis, "job.succeeded": chaos.restart_postgres}
        )
        chaos.carry_a_batch(5, {"request.purge-started": chaos.kill_apis})
    chaos.check()
    assert sum(len(batch) for _, batch in chaos.filed) == (10_000 if IS_FULL else 10)

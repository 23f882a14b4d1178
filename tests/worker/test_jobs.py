"""The job row is the truth, whatever happens to the processes."""

import multiprocessing
import signal

import pytest
import torch

from fedforget import JobError
from fedforget.ml.models.network import Network
from fedforget_server.erasures import lifecycle, reconciler
from fedforget_worker import execution, tasks
from fedforget_worker.compute import Processes
from tests.support.checks import stored_keys
from tests.support.federation import Tiny
from tests.support.processes import Server, wait_until

LONG = {"clients": ["oslo"], "method": "retrain", "parameters": {"rounds": 60}}


def wait_until_under_way(request):
    wait_until(lambda: request.refresh().progress > 0.05)
    assert request.state == "running"


def published(server, request):
    return len(list(server.service.audit_log(request=request.id, action="job.succeeded")))


@pytest.mark.slow
def test_after_kill_9_retraining_resumes_to_the_same_result(federation, tmp_path):
    with Server(tmp_path) as server:
        calm = federation.record(server.service).forget(**LONG).wait()
        request = federation.record(server.service).forget(**LONG)
        wait_until_under_way(request)
        server.process.kill()
        server.process.start()

        assert request.wait(60).report()["steps"][0]["resumed_after_round"] > 0
        results = [server.service.checkpoint(r.info.checkpoint_id) for r in (calm, request)]
        assert results[0].sha256 == results[1].sha256
        assert published(server, request) == 1


def test_cancel_stops_running_work_and_leaves_nothing(embedded, federation):
    model = federation.record(embedded.service)
    before = len(stored_keys(embedded, model)) + 1  # and the request's scope
    request = model.forget(**LONG | {"parameters": {"rounds": 100_000}})
    wait_until(lambda: len(stored_keys(embedded, model)) > before)

    with pytest.raises(JobError, match="cancelled"):
        request.cancel().wait()
    tiny = Tiny(embedded.service)
    tiny.train("a", "b")
    tiny.model.forget(clients=["a"]).wait(60)  # the one worker is free again
    wait_until(lambda: len(stored_keys(embedded, model)) == before, 10)


def test_a_worker_that_lost_its_lease_publishes_nothing(server, tiny):
    tiny.train("a", "b")
    request = tiny.model.forget(clients=["a"])
    stale = lifecycle.claim(server.backend, tiny.name)
    assert lifecycle.claim(server.backend, tiny.name) is None  # a message that came twice
    with server.backend.write() as db:
        lifecycle.retry_later(db, stale.job(db), "frozen")
    current = lifecycle.claim(server.backend, tiny.name)

    assert "no longer" in execution.attempt(server.backend, stale).message
    assert execution.attempt(server.backend, current) is None
    assert [c.kind for c in tiny.model.checkpoints()].count("unlearned") == 1
    assert published(server, request) == 1


def test_a_job_that_keeps_losing_its_worker_fails_and_can_be_retried(server, tiny, monkeypatch):
    monkeypatch.setattr(lifecycle, "LONGEST_BACK_OFF", 0)
    tiny.train("a", "b")
    request = tiny.model.forget(clients=["a"])
    while lifecycle.claim(server.backend, tiny.name):
        reconciler.reclaim(server.backend, every_lease=True)

    with pytest.raises(JobError, match="tried 5 times"):
        request.wait(0)
    request.retry()
    server.run_next_job(tiny.model)
    assert request.wait(0).state == "succeeded"


@pytest.mark.slow
def test_on_the_real_stack_a_job_outlives_its_broker_and_two_workers(stack, federation, tmp_path):
    with Server(tmp_path, lease_seconds=3, **stack.fresh_settings()) as server:
        model = federation.record(server.service)
        stack.redis.kill()
        request = model.forget(**LONG | {"parameters": {"rounds": 150}})
        assert server.http.get("/readyz").status_code == 503
        stack.redis.start()

        def job():
            return server.http.get(f"/jobs/{request.job_id}").json()

        leaving = server.start_worker()
        wait_until_under_way(request)
        leaving.stop()
        assert (job()["state"], job()["tries"]) == ("queued", 0)  # handed back at once
        frozen = server.start_worker()
        wait_until(lambda: job()["state"] == "running")
        frozen.child.send_signal(signal.SIGSTOP)
        server.start_worker()
        wait_until(lambda: job()["tries"] == 2)
        frozen.child.send_signal(signal.SIGCONT)

        request.wait(120)
        assert published(server, request) == 1
        assert [c.kind for c in model.checkpoints()].count("unlearned") == 1


@pytest.mark.parametrize(("fits", "state"), [(16, "succeeded"), (1, "failed")])
def test_out_of_memory_is_retried_with_smaller_batches(server, tiny, monkeypatch, fits, state):
    """No GPU is needed: a pass over too many records is made to raise what CUDA raises."""
    forward = Network.forward

    def cramped(network, inputs):
        if len(inputs) > fits:
            raise torch.OutOfMemoryError
        return forward(network, inputs)

    monkeypatch.setattr(Network, "forward", cramped)
    monkeypatch.setattr(lifecycle, "LONGEST_BACK_OFF", 0)
    for client in "ab":
        tiny.host(client, count=100)
    tiny.train("a", "b")
    request = tiny.model.forget(clients=["a"], method="fedcare", parameters={"generator_steps": 2})
    while server.run_next_job(tiny.model):
        pass

    assert request.refresh().state == state
    assert state == "succeeded" or "out of memory" in request.info.error


def test_a_helper_that_is_killed_leaves_no_copy_of_records(server, monkeypatch, tmp_path):
    """A purge cannot reach a worker's disk."""
    monkeypatch.setattr(tasks, "GRACE", 0)
    monkeypatch.setattr(server.backend.blobs, "scratch_root", tmp_path)
    (left := tmp_path / "work_of_a_killed_process").mkdir()
    worker = tasks.Worker(server.backend, lifecycle.QUEUES)
    worker.processes.stop_starting()
    worker._compute("a model", is_needless=lambda: True)
    assert not left.exists()


def test_recovery_can_follow_conda(server, federation, tmp_path):
    model, results = federation.record(server.service), []
    for rounds in (0, 5):
        parameters = {"alpha": 0.8, "recovery_rounds": rounds, "recover": False}
        request = server.finish(model, clients=["oslo"], method="conda", parameters=parameters)
        results.append(federation.accuracy(request.download(tmp_path / "w")))
    assert results[1] > results[0]


def test_require_passed_retrains_when_the_cheap_result_does_not_pass(server, federation):
    model, stingy = federation.record(server.service), {"max_cost": 0.0001}
    assert server.finish(model, clients=["oslo"], parameters=stingy).verdict == "failed"
    insistent = server.finish(model, clients=["oslo"], parameters=stingy | {"require_passed": True})
    assert (insistent.verdict, insistent.report()["steps"][-1]["step"]) == ("passed", "retrain")


def test_after_a_fault_on_the_device_the_job_is_tried_again_in_a_new_process(
    server, tiny, monkeypatch
):
    """No GPU is needed: the device is made to answer as CUDA does after a device-side assert."""

    def assert_on_the_device(*_):
        raise torch.AcceleratorError("CUDA error: device-side assert triggered")

    tiny.train("a", "b")
    request = tiny.model.forget(clients=["a"])
    monkeypatch.setattr(execution, "_run", assert_on_the_device)
    monkeypatch.setattr(execution, "best_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "synchronize", assert_on_the_device)
    lease = lifecycle.claim(server.backend, tiny.name)
    failure = execution.attempt(server.backend, lease)
    tasks.record_failure(server.backend, lease, failure)
    processes = Processes(server.backend.settings)
    processes.stop_starting()
    with processes.lent() as compute:
        spoiled, (compute._pipe, child) = compute._process, multiprocessing.Pipe()
        child.send(failure)
        assert compute.failure() == failure

    assert (request.refresh().state, spoiled.exitcode) == ("queued", -signal.SIGKILL)

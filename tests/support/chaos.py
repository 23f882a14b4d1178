"""Two APIs and two workers on the real stack, with one thing after another broken under them."""

import contextlib
import itertools
import signal
import time

import redis
import torch
from sqlalchemy import select

import fedforget
from fedforget.evidence.verification import verify_file
from fedforget_server.erasures import lifecycle
from fedforget_server.erasures.tables.jobs import LEASED, Job
from tests.support.federation import Tiny
from tests.support.processes import TOKEN, Server, wait_until

LEASE_SECONDS = 3
STAGES = [
    *["loading", "dampening", "training the generator", "ascending", "recovering", "retraining"],
    *["auditing: training a reference", "auditing: training on", "auditing: scoring", "publishing"],
]
REQUESTS = [
    {"method": "conda"},
    {"method": "fedcare", "parameters": {"generator_steps": 20, "steps": 10}},
    {"method": "retrain", "parameters": {"rounds": 3}},
]


class Chaos(contextlib.ExitStack):
    def __init__(self, stack, folder):
        super().__init__()
        settings = {"lease_seconds": LEASE_SECONDS, **stack.fresh_settings()}
        self.apis = [self.enter_context(Server(folder / name, **settings)) for name in ("a", "b")]
        self.workers = [api.start_worker() for api in self.apis]
        self.stack, self.folder, self.backend = stack, folder, self.apis[0].backend
        self.broker = redis.Redis.from_url(settings["broker_url"])
        self.filed, self.turns = [], itertools.count()

    def file(self, kind=None):
        turn = next(self.turns)
        tiny = Tiny(self.apis[turn % 2].service)
        for client in "abc":
            tiny.host(client)
        tiny.model.upload_holdout(torch.randn(90, 4), torch.arange(90) % 3)
        tiny.train(*"abc")
        request = tiny.model.forget(clients=["a"], **REQUESTS[turn % 3 if kind is None else kind])
        self.filed.append((tiny.model, request))

    def _jobs(self, *states):
        with self.backend.read() as db:
            return db.scalars(select(Job).where(Job.state.in_(states))).all()

    def reach(self, stage):
        """Keep work coming until some job is seen in this stage."""
        kind = 0 if stage == "dampening" else 2 if stage == "retraining" else 1
        deadline = time.monotonic() + 120
        while not any(job.stage == stage for job in self._jobs(*LEASED)):
            assert time.monotonic() < deadline, f"no job was seen in {stage}"
            if not self._jobs("queued", *LEASED):
                self.file(kind)

    def settle(self):
        wait_until(lambda: not self._jobs("queued", *LEASED), 240)

    def kill_workers(self):
        self._restart(self.workers)

    def kill_apis(self):
        self._restart([api.process for api in self.apis])

    @staticmethod
    def _restart(processes):
        for process in processes:
            process.kill()
        for process in processes:
            process.start()

    def freeze_workers(self):
        """With their children, so that a job really does wake up after its lease has gone."""
        for worker in self.workers:
            worker.signal_all(signal.SIGSTOP)
        time.sleep(LEASE_SECONDS + 2)
        for worker in self.workers:
            worker.signal_all(signal.SIGCONT)

    def flush_redis(self):
        self.broker.flushdb()

    def restart_redis(self):
        self._restart([self.stack.redis])

    def restart_minio(self):
        self._restart([self.stack.minio])

    def restart_postgres(self):
        self.stack.postgres.stop(signal.SIGQUIT)  # as in a crash: it has to recover
        self.stack.postgres.start()

    def deliver_twice(self):
        for job in self._jobs("queued", *LEASED) * 2:
            self.backend.celery.send_task(lifecycle.RUN_JOBS, [job.model_name], queue=job.queue)

    def check(self):
        self.settle()
        service = fedforget.connect(self.apis[0].url, TOKEN)
        for model, request in self.filed:
            assert request.refresh().state == "succeeded", request.info.error
            results = [c for c in model.checkpoints() if c.kind == "unlearned"]
            [event] = service.audit_log(request=request.id, action="job.succeeded")
            assert [c.id for c in results] == [event.details["checkpoint"]]
            request.download(self.folder / "weights")
            (key := self.folder / "key.pem").write_text(service.signing_keys())
            report = request.download_report(self.folder / "report.json")
            verify_file(report, key, checkpoint=self.folder / "weights")
        verify_file(service.export_log(self.folder / "log.jsonl"), key)
        return sum(1 for _ in service.audit_log(action="job.started")) - len(self.filed)

    def run(self, stages, requests_per_fault):
        """Gives the number of jobs that had to be started again."""
        for stage, fault in itertools.product(stages, [self.kill_workers, self.kill_apis]):
            self.reach(stage)
            fault()
            self.settle()
        for fault in [
            *[self.freeze_workers, self.deliver_twice, self.flush_redis, self.restart_redis],
            *[self.restart_postgres, self.restart_minio],
        ]:
            for _ in range(requests_per_fault):
                self.file()
            self.reach("auditing: training a reference")
            fault()
            self.settle()
        return self.check()

"""Two APIs and two workers on the real stack, with one thing after another broken under them."""

import contextlib
import itertools
import os
import shutil
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import redis
import torch
from sqlalchemy import func, select

from fedforget.client.tensors import encode_records
from fedforget.errors import ServiceError, UnreachableError
from fedforget.evidence.verification import verify_file
from fedforget_server.core.database import WRITER_LOCK
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures import lifecycle
from fedforget_server.erasures.tables.jobs import LEASED, Job
from tests.support.commits import Commits
from tests.support.federation import Tiny
from tests.support.processes import ROOT, Process, Server, processes_of, wait_until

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
LONG = {"method": "retrain", "parameters": {"rounds": 20}}
# The events of the transactions in a batch's life.
COMMITS = [
    *["round.committed", "request.accepted", "job.started", "job.succeeded", "request.promoted"],
    *["request.purge-started", "request.purged"],
]


def persist(call):
    """As a caller does who got no answer: the same call again."""
    deadline = time.monotonic() + 240
    while True:
        try:
            return call()
        except (UnreachableError, ServiceError) as error:
            if getattr(error, "status", 503) != 503 or time.monotonic() > deadline:
                raise


class Chaos(contextlib.ExitStack):
    def __init__(self, stack, folder):
        super().__init__()
        settings = {"lease_seconds": LEASE_SECONDS, **stack.fresh_settings()}
        self.apis = [self.enter_context(Server(folder / name, **settings)) for name in ("a", "b")]
        self.workers = [api.start_worker() for api in self.apis]
        self.stack, self.folder, self.backend = stack, folder, self.apis[0].backend
        self.broker = redis.Redis.from_url(settings["broker_url"])
        self.commits = Commits(settings["database_url"])
        self.filed, self.purged, self.turns = [], [], itertools.count()

    def new_model(self, hosted="abc", count=12):
        tiny = Tiny(self.apis[next(self.turns) % 2].service)
        for client in hosted:
            tiny.host(client, count)
        tiny.model.upload_holdout(torch.randn(90, 4), torch.arange(90) % 3)
        tiny.train(*"abc")
        return tiny

    def file(self, request=None, tiny=None):
        model = (tiny or self.new_model()).model
        filed = model.forget(clients=["a"], **request or REQUESTS[len(self.filed) % 3])
        self.filed.append((model, [filed]))
        return filed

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
                self.file(REQUESTS[kind])

    def settle(self):
        wait_until(lambda: not self._jobs("queued", *LEASED), 240)

    def kill_workers(self):
        self._restart(self.workers)

    def kill_apis(self):
        self._restart([api.process for api in self.apis])

    def _restart(self, processes):
        for process in processes:
            process.kill()
        self.commits.let_go()  # a server or worker cannot start while a writer has its lock
        with ThreadPoolExecutor() as pool:
            list(pool.map(Process.start, processes))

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

    def outlive_a_lease(self):
        """A job wakes up while another holds its lease, and must write nothing more."""
        request = self.file(LONG)
        wait_until(lambda: request.refresh().info.stage == "retraining")
        self._freeze_workers()
        try:
            lease = wait_until(lambda: lifecycle.claim(self.backend, request.info.model))
            progress = request.refresh().progress
            for worker in self.workers:  # only their children: a parent would kill the job
                for child in processes_of(worker.child.pid)[1:]:
                    os.kill(child, signal.SIGCONT)

            def has_given_up():
                lifecycle.renew(self.backend, lease)
                assert request.refresh().progress == progress, "a stale worker wrote to its job"
                return not any(self.folder.glob("*/home/scratch/work_*"))

            wait_until(has_given_up)
            with self.backend.write() as db:
                lifecycle.hand_back(db, lease.job(db))
        finally:
            self._signal_workers(signal.SIGCONT)
        lifecycle.wake(self.backend, request.info.model)

    def _freeze_workers(self):
        """Between two of their transactions, or all would wait until Postgres ended theirs."""
        while True:
            self._signal_workers(signal.SIGSTOP)
            time.sleep(0.1)
            with self.backend.read() as db:
                if db.scalar(select(func.pg_try_advisory_xact_lock(WRITER_LOCK))):
                    return
            self._signal_workers(signal.SIGCONT)
            time.sleep(0.01)

    def _signal_workers(self, number):
        for worker in self.workers:
            worker.signal_all(number)

    @contextlib.contextmanager
    def workers_without(self, module, text):
        """They run a copy of the server's source, with that text cut from that module."""
        copy = self.folder / "planted" / "app"
        shutil.copytree(ROOT / "app", copy)
        (copy.parent / "migrations").symlink_to(ROOT / "migrations")
        path = copy / Path(module.__file__).relative_to(ROOT / "app")
        before, after = path.read_text().split(text)
        path.write_text(before + after)
        honest = self.workers[0].popen["env"]["PYTHONPATH"]
        try:
            self._restart_workers_on(f"{copy}{os.pathsep}{honest}")
            yield
        finally:
            self._restart_workers_on(honest)

    def _restart_workers_on(self, source):
        for worker in self.workers:
            worker.popen["env"]["PYTHONPATH"] = source
        self.kill_workers()

    def kill_an_agent(self):
        """While its job trains. The job goes on once it is back."""
        tiny, data = self.new_model(hosted="ab"), self.folder / "site.safetensors"
        data.write_bytes(encode_records(torch.randn(12, 4), torch.arange(12) % 3, None))
        token = tiny.service.create_token("site", models=[tiny.name], client="c").token
        login = {"url": self.apis[0].url, "token": token}
        agent = Process.fedforget(["site", "--data", data], self.folder / "c", "Serving", **login)
        self.callback(agent.kill)
        request = self.file(LONG, tiny)
        wait_until(lambda: request.refresh().info.stage == "retraining")
        agent.kill()
        wait_until(lambda: request.refresh().info.waiting_for == ["c"])
        agent.start()
        assert request.wait(120).report()["sites"]["absent"] == []
        agent.kill()

    def carry_a_batch(self, size, faults):
        """From a round to the purge. Each fault strikes in the commit that logs its event.

        A crash of Postgres ends the pauses, so it has to be the last.
        """
        tiny = self.new_model(count=size + 12)
        model, updates = tiny.model, tiny.updates(*"abc")
        cases = [{"client": "a", "ids": [f"a-{n}"], "reference": f"case {n}"} for n in range(size)]

        def live():
            persist(lambda: model.record_round(2, updates))
            filings = persist(lambda: model.forget_all(cases, **REQUESTS[2]))
            last = persist(filings[-1].request.wait)  # after a long outage, there are two jobs
            persist(lambda: last.promote(override_reason="It is only noise"))
            persist(last.purge)
            return [filing.request for filing in filings]

        order = sorted(faults, key=COMMITS.index)
        with ThreadPoolExecutor(1) as pool, self.commits.pausing(order) as paused:
            living = pool.submit(live)
            for action in paused:
                faults[action]()
        self.filed.append((model, living.result()))
        self.purged.append(model)

    def check(self):
        """Gives the number of times that a job had to be started again."""
        self.settle()
        service, key = self.apis[0].service, self.folder / "key.pem"
        key.write_text(service.signing_keys())
        restarts = 0
        for model, batch in self.filed:
            events = list(service.audit_log(model=model.name))
            logged, ids = Counter((e.action, e.request) for e in events), {r.id for r in batch}
            once = ["request.accepted", "job.succeeded", *COMMITS[4:] * (model in self.purged)]
            stored = service.requests(model=model.name)
            assert {r.id: r.state for r in stored} == dict.fromkeys(ids, "succeeded")
            assert {logged[action, each] for action in once for each in ids} == {1}
            results = {e.details["checkpoint"] for e in events if e.action == "job.succeeded"}
            assert {c.id for c in model.checkpoints() if c.kind == "unlearned"} == results
            rounds = len(model.rounds())
            assert logged["round.committed", None] == rounds == 1 + (model in self.purged)
            assert {client.rounds for client in model.clients()} == {rounds}
            weights = batch[0].download(self.folder / "weights")
            for request in batch:
                verify_file(
                    request.download_report(self.folder / "report"), key, checkpoint=weights
                )
            verify_file(batch[-1].download_evidence(self.folder / "evidence.zip"), key)
            restarts += logged["job.started", batch[0].id] - 1
        verify_file(service.export_log(self.folder / "log.jsonl"), key)
        self._check_the_store()
        return restarts

    def _check_the_store(self):
        """Every object in use is there, and none is there that no row knows of."""
        store = self.backend.store
        with self.backend.read() as db:
            before = dict(db.execute(select(Blob.key, Blob.expires_at)).all())
        objects = {each.object_name for each in store.client.list_objects(bucket_name=store.bucket)}
        assert {key for key, expires_at in before.items() if not expires_at} <= objects
        assert objects <= before.keys()

    def strike_stages(self, stages):
        for stage, fault in itertools.product(stages, [self.kill_workers, self.kill_apis]):
            self.reach(stage)
            fault()
            self.settle()

    def strike_services(self, requests_per_fault):
        for fault in [
            *[self.deliver_twice, self.flush_redis, self.restart_redis],
            *[self.restart_postgres, self.restart_minio],
        ]:
            for _ in range(requests_per_fault):
                self.file()
            self.reach("auditing: training a reference")
            fault()
            self.settle()

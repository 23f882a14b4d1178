"""A job's orders to remote sites, which pass through the database and the store."""

import threading
from collections.abc import Mapping
from datetime import timedelta

from sqlalchemy import select

from fedforget.protocol.orders import Order
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.signals import LOOK_ANYWAY_AFTER, announce
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.registry import clients
from fedforget_server.sites import orders
from fedforget_server.sites.tables import SiteWork


class SiteOrders:
    def __init__(self, backend: Backend, lease: Lease, deadline: float) -> None:
        self._backend, self._lease, self._deadline = backend, lease, timedelta(seconds=deadline)
        self._engaged: set[str] = set()
        self._waiting_for: list[str] = []

    def send(self, client: str, order: Order, inputs: Mapping[str, Blob]) -> SiteWork:
        with self._backend.write() as db:
            job = self._lease.job(db)
            work = SiteWork(
                job_id=job.id,
                model_name=job.model_name,
                client=client,
                order=orders.ORDER.dump_python(order, mode="json"),
                inputs={name: {"key": b.key, "sha256": b.sha256} for name, b in inputs.items()},
            )
            db.add(work)
            announce(db, orders.work_topic(job.model_name, client))
            if inputs and job.request_id and client not in self._engaged:
                self._engaged.add(client)
                log.record(
                    db,
                    log.SERVICE,
                    "site.engaged",
                    model=job.model_name,
                    request=job.request_id,
                    clients=clients.pseudonyms(db, job.model_name, [client]),
                    checkpoint=job.input_checkpoint_id,
                )
        return work

    def wait(self, sent: SiteWork) -> SiteWork:
        """Until it is answered, or its agent has been silent past the deadline."""
        unanswered = select(SiteWork.client).filter_by(job_id=self._lease.job_id, answered=False)
        answered, client, sent_at = threading.Event(), sent.client, sent.created_at
        with self._backend.signals.listening(sent.id, answered.set):
            while True:
                with self._backend.read() as db:
                    self._lease.job(db)
                    work = orders.get_work(db, sent.id, sent.model_name, client)
                    seen_at = clients.require(db, sent.model_name, [client])[0].agent_seen_at
                    waiting_for = sorted(db.scalars(unanswered))
                if work.answered or now() - max(sent_at, seen_at or sent_at) > self._deadline:
                    self._show([name for name in waiting_for if name != client])
                    return work
                self._show(waiting_for)
                answered.wait(LOOK_ANYWAY_AFTER)
                answered.clear()

    def remove(self, work: SiteWork) -> None:
        with self._backend.write() as db:
            self._lease.job(db)
            orders.remove(db, orders.get_work(db, work.id, work.model_name, work.client))

    def _show(self, waiting_for: list[str]) -> None:
        if waiting_for != self._waiting_for:
            self._waiting_for = waiting_for
            with self._backend.write() as db:
                job = self._lease.job(db)
                job.state, job.waiting_for = "waiting" if waiting_for else "running", waiting_for

"""A job's orders to remote sites and to other workers. They pass through the database and store."""

import threading
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

from sqlalchemy import select
from sqlalchemy.orm import Session

from fedforget.protocol.api.sites import MARKS_OF
from fedforget.protocol.orders import Order
from fedforget_server import log
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import now
from fedforget_server.core.signals import LOOK_ANYWAY_AFTER, announce
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.registry import clients
from fedforget_server.sites import absences, orders
from fedforget_server.sites.tables import JobHelper, SiteWork

WAITING_AFTER = 1.0  # seconds with nothing to do. The job is then `waiting`, and its worker free


@dataclass(frozen=True)
class Outgoing:
    client: str
    order: Order
    inputs: Mapping[str, Blob]
    id: str
    helper_id: str | None = None
    first_sent_at: datetime | None = None  # of a repeat: it gets what was excluded since then


class SiteOrders:
    def __init__(self, backend: Backend, lease: Lease, model_name: str, deadline: float) -> None:
        self._backend, self._lease, self._model_name = backend, lease, model_name
        self._deadline = deadline
        self.absent: set[str] = set()
        self.files: dict[str, object] = {}  # which records each remote site said that it serves
        self.arrived: dict[str, SiteWork] = {}  # answers that nobody has waited for yet
        self._sent: dict[str, SiteWork] = {}
        self._taken: list[str] = []
        self._engaged: set[str] = set()
        self._waiting_for: list[str] = []

    def send(self, batch: Collection[Outgoing]) -> None:
        """In one transaction, which also clears away the answers that have been taken."""
        with self._backend.write(self._model_name) as db:
            job = self._lease.job(db)
            orders.remove(db, SiteWork.id.in_(self._taken))
            for each in batch:
                work = self._sent[each.id] = SiteWork(
                    id=each.id,
                    job_id=job.id,
                    model_name=job.model_name,
                    client=each.client,
                    helper_id=each.helper_id,
                    created_at=each.first_sent_at or now(),
                    order=orders.ORDER.dump_python(each.order, mode="json"),
                    inputs={n: {"key": b.key, "sha256": b.sha256} for n, b in each.inputs.items()},
                )
                db.add(work)
                announce(db, each.helper_id or orders.work_topic(job.model_name, each.client))
            for each in batch:
                if not (each.helper_id or all(n.startswith(MARKS_OF) for n in each.inputs)):
                    self._note_that_it_has_weights(db, job, each.client)
        self._taken = []

    def _note_that_it_has_weights(self, db: Session, job: Job, client: str) -> None:
        if job.request_id and client not in self._engaged:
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

    def wait(self, work_id: str, on_waiting: Callable[[], object]) -> SiteWork | None:
        """The answer, whose files last until the next `send`. None if the site is absent."""
        sent, began = self._sent[work_id], time.monotonic()

        def is_absent() -> bool:
            if not self._waiting_for and time.monotonic() - began < WAITING_AFTER:
                return False
            with self._backend.read() as db:
                [client] = clients.require(db, self._model_name, [sent.client])
                patience = absences.patience(db, client, self._deadline)
            silent = now() - max(sent.created_at, client.agent_seen_at or sent.created_at)
            if silent.total_seconds() > patience:
                return True
            if not self._waiting_for:
                on_waiting()
            self._show_who_is_awaited()
            return False

        answer = self._take(work_id, gives_up=is_absent)
        if answer is None:
            self.absent.add(sent.client)
            with self._backend.write(self._model_name) as db:
                self._lease.job(db)
                orders.remove(db, SiteWork.id == work_id)
                [client] = clients.require(db, self._model_name, [sent.client])
                absences.note(db, client, self._deadline)
        if self._waiting_for:
            self._show_who_is_awaited()
        return answer

    def wait_for_a_helper(self, work_id: str, until: float) -> SiteWork | None:
        """None if it has left, or is later than that moment of `time.monotonic`."""
        helper_id = self._sent[work_id].helper_id

        def is_lost() -> bool:
            with self._backend.read() as db:
                return time.monotonic() > until or db.get(JobHelper, helper_id) is None

        return self._take(work_id, gives_up=is_lost)

    def _take(self, work_id: str, gives_up: Callable[[], bool]) -> SiteWork | None:
        signal = threading.Event()
        with self._backend.signals.listening(self._lease.job_id, signal.set):
            while not (work_id in self.arrived or self._look_for(work_id) or gives_up()):
                signal.wait(LOOK_ANYWAY_AFTER)
                signal.clear()
        del self._sent[work_id]
        self._taken.append(work_id)
        return self.arrived.pop(work_id, None)

    def _look_for(self, work_id: str) -> bool:
        """One query brings all the answers that have come."""
        awaited = SiteWork.id.in_(self._sent.keys() - self.arrived.keys())
        with self._backend.read() as db:
            self._lease.job(db)
            answered = db.scalars(select(SiteWork).where(awaited, SiteWork.answered))
            self.arrived |= {work.id: work for work in answered}
        return work_id in self.arrived

    def _show_who_is_awaited(self) -> None:
        awaited = (self._sent[work_id] for work_id in self._sent.keys() - self.arrived.keys())
        waiting_for = sorted({work.client for work in awaited if not work.helper_id})
        if waiting_for != self._waiting_for:
            self._waiting_for = waiting_for
            with self._backend.write(self._model_name) as db:
                job = self._lease.job(db)
                job.state, job.waiting_for = "waiting" if waiting_for else "running", waiting_for

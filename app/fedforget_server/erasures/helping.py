"""Workers that serve some of the hosted sites of another worker's job.

Celery finds them: the job's worker sends invitations, and only an idle worker takes one. A helper
holds no lease, and nothing depends on it. What it leaves undone, the job's worker does.
"""

import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass

from sqlalchemy import delete, select
from sqlalchemy.orm import Session, undefer

from fedforget.protocol.api.sites import ReplyIn
from fedforget.protocol.orders import Order, Summary
from fedforget_server.core.backend import Backend
from fedforget_server.core.database import new_id
from fedforget_server.core.signals import LOOK_ANYWAY_AFTER, announce
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures import lifecycle
from fedforget_server.erasures.leased import LeasedJob
from fedforget_server.erasures.lifecycle import Lease
from fedforget_server.erasures.tables.jobs import Job
from fedforget_server.sites import orders
from fedforget_server.sites.tables import JobHelper, SiteWork

HELP = "fedforget.help"
INVITATION_LASTS = 10.0  # seconds
LONGEST_IDLE = 60.0


@dataclass(frozen=True)
class Invitation:
    job_id: str
    fence: int
    model_name: str
    kind: str  # a hash of the device, the versions and the recipe, which a helper has to share
    datasets: list[str]  # the keys of their objects
    queues: Sequence[str] = ()  # of the worker that took it

    @property
    def lease(self) -> Lease:
        return Lease(self.job_id, self.fence, self.model_name)


@dataclass(frozen=True)
class Share:
    """An order for one hosted site."""

    id: str
    dataset: str
    order: Order
    inputs: dict[str, Blob]


def invite(backend: Backend, invitation: Invitation, count: int) -> None:
    with backend.read() as db:
        queue = invitation.lease.job(db).queue
    for _ in range(count):
        lifecycle.send(backend, HELP, asdict(invitation), queue, INVITATION_LASTS)


def is_open(db: Session, invitation: Invitation) -> bool:
    try:
        return not invitation.lease.job(db).is_parked
    except lifecycle.LeaseLostError:
        return False


def helpers_of(backend: Backend, lease: Lease) -> dict[str, bool]:
    """By id, whether each is ready for orders."""
    with backend.read() as db:
        rows = db.scalars(select(JobHelper).filter_by(job_id=lease.job_id).order_by(JobHelper.id))
        return {row.id: row.is_ready for row in rows}


def dismiss(job: LeasedJob, helper_id: str) -> None:
    with job.backend.write(job.model.name) as db:
        db.execute(delete(JobHelper).filter_by(id=helper_id))
        announce(db, helper_id)
        announce(db, job.lease.job_id)


def is_a_job_in_line(db: Session, queues: Collection[str]) -> bool:
    """A job of its own comes before helping with another's."""
    models = db.scalars(select(Job.model_name).filter_by(state="queued").distinct()).all()
    next_ones = (lifecycle.next_in_line(db, name) for name in models)
    return any(job and job.queue in queues for job in next_ones)


class Helper(LeasedJob):
    """Its writes check the lease of the worker that invited it, so they end when that does."""

    def __init__(self, backend: Backend, invitation: Invitation) -> None:
        with backend.read() as db:
            job = invitation.lease.job(db)
            self.datasets = [db.get_one(Blob, key) for key in invitation.datasets]
        super().__init__(backend, invitation.lease, job, site_deadline=0)
        self.id = new_id("helper")

    def join(self) -> bool:
        """False if the job has enough."""
        with self.backend.write(self.model.name) as db:
            job = self.lease.job(db)
            others = db.scalars(select(JobHelper.id).filter_by(job_id=job.id)).all()
            most = min(self.backend.settings.max_workers_per_job, len(self.datasets)) - 1
            if has_room := len(others) < most:
                db.add(JobHelper(id=self.id, job_id=job.id))
        return has_room

    def shares(self, queues: Collection[str]) -> Iterator[Share]:
        """Until it is dismissed, has long had nothing to do, or is needed for a job."""
        with self.backend.write(self.model.name) as db:
            if row := db.get(JobHelper, self.id):
                row.is_ready = True
        own = select(SiteWork).filter_by(job_id=self.lease.job_id, helper_id=self.id)
        own = own.options(undefer(SiteWork.order)).order_by(SiteWork.position)
        signal, seen, busy_at = threading.Event(), set[str](), time.monotonic()
        with self.backend.signals.listening(self.id, signal.set):
            while time.monotonic() - busy_at < LONGEST_IDLE:
                with self.backend.read() as db:
                    if db.get(JobHelper, self.id) is None:
                        return
                    offered = db.scalars(own).all()
                    new = [_share(db, work) for work in offered if work.id not in seen]
                    if not new and is_a_job_in_line(db, queues):
                        return
                if new:
                    yield from new
                    seen, busy_at = {work.id for work in offered}, time.monotonic()
                else:
                    signal.wait(LOOK_ANYWAY_AFTER)
                    signal.clear()

    def answer(self, share: Share, summary: Summary, tensors: Blob | None) -> None:
        with self.backend.write(self.model.name) as db:
            self.lease.job(db)
            if work := db.scalar(select(SiteWork).filter_by(id=share.id)):
                orders.answer(db, work, ReplyIn(summary=summary), tensors)


def _share(db: Session, work: SiteWork) -> Share:
    inputs = {name: db.get_one(Blob, stored["key"]) for name, stored in work.inputs.items()}
    return Share(work.id, work.client, orders.ORDER.validate_python(work.order), inputs)

"""Sites whose data stays with them. Orders and replies pass through the database and the store."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from pydantic import TypeAdapter
from sqlalchemy import select

from fedforget.errors import FedforgetError
from fedforget.ml.federation.sites.base import Inputs, Reply, SiteAbsentError
from fedforget.ml.models.weights import Weights
from fedforget.protocol.api.sites import ReplyIn
from fedforget.protocol.orders import Ascend, Gradient, Order, Train, TrainHead
from fedforget.protocol.spec import mismatch
from fedforget_server import log
from fedforget_server.core.database import new_id, now
from fedforget_server.core.signals import LOOK_ANYWAY_AFTER, announce
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.registry import clients
from fedforget_server.sites import orders
from fedforget_server.sites.tables import SiteWork
from fedforget_worker.files import JobFiles
from fedforget_worker.progress import ProgressReporter

ORDER: TypeAdapter[Order] = TypeAdapter(Order)


class Dispatcher:
    """Serves all of a job's remote sites, so that weights sent to many are stored once."""

    def __init__(self, files: JobFiles, progress: ProgressReporter, deadline: float) -> None:
        self._files, self._progress, self._backend = files, progress, files.backend
        self._deadline = timedelta(seconds=deadline)
        self._model = files.plan.model
        self._stored: dict[
            int, tuple[Weights, Blob]
        ] = {}  # by id(), which holding them keeps valid
        self._engaged: set[str] = set()

    def begin(self, client: str, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        blobs = self._store(inputs)
        with self._backend.write() as db:
            job = self._files.lease.job(db)
            work = SiteWork(
                job_id=job.id,
                model_name=self._model.name,
                client=client,
                order=ORDER.dump_python(order, mode="json"),
                inputs={name: {"key": b.key, "sha256": b.sha256} for name, b in blobs.items()},
            )
            db.add(work)
            announce(db, orders.work_topic(self._model.name, client))
            if inputs and client not in self._engaged:
                self._engaged.add(client)
                log.record(
                    db,
                    log.SERVICE,
                    "site.engaged",
                    model=self._model.name,
                    request=job.request_id,
                    clients=[self._files.plan.clients[client].pseudonym],
                    checkpoint=self._files.plan.start.id,
                )
        return partial(self._reply, work.id, client, order, inputs, now())

    def _store(self, inputs: Inputs) -> dict[str, Blob]:
        """An exchange ends before the next begins, so what this one does not use can go."""
        if done_with := self._stored.keys() - set(map(id, inputs.values())):
            self._files.let_go([self._stored.pop(key)[1] for key in done_with])
        for weights in inputs.values():
            if id(weights) not in self._stored:
                blob = self._files.keep("site input", new_id("input"), weights, for_this_job=True)
                self._stored[id(weights)] = weights, blob
        return {name: self._stored[id(weights)][1] for name, weights in inputs.items()}

    def _reply(
        self, work_id: str, client: str, order: Order, inputs: Inputs, sent_at: datetime
    ) -> Reply:
        work = self._wait(work_id, client, sent_at)
        weights = self._files.weights(work.tensors) if work.answered and work.tensors else {}
        with self._backend.write() as db:
            self._files.lease.job(db)
            orders.remove(db, orders.get_work(db, work_id, self._model.name, client))
        if not work.answered:
            raise SiteAbsentError(client)
        answer = ReplyIn.model_validate(work.reply)
        if answer.summary is None:
            raise FedforgetError(f'Site "{client}" could not do its part: {answer.error}')
        if answer.summary.examples and (fault := self._wrong_tensors(order, inputs, weights)):
            raise FedforgetError(f'Site "{client}" sent back the wrong weights: {fault}.')
        return Reply(answer.summary, weights)

    def _wait(self, work_id: str, client: str, sent_at: datetime) -> SiteWork:
        """Until it is answered, or its agent has been silent past the deadline."""
        unanswered = select(SiteWork.client).filter_by(
            job_id=self._files.lease.job_id, answered=False
        )
        answered = threading.Event()
        with self._backend.signals.listening(work_id, answered.set):
            while True:
                with self._backend.read() as db:
                    self._files.lease.job(db)
                    work = orders.get_work(db, work_id, self._model.name, client)
                    seen_at = clients.require(db, self._model.name, [client])[0].agent_seen_at
                    waiting_for = sorted(db.scalars(unanswered))
                if work.answered or now() - max(sent_at, seen_at or sent_at) > self._deadline:
                    self._progress.wait_for([name for name in waiting_for if name != client])
                    return work
                self._progress.wait_for(waiting_for)
                answered.wait(LOOK_ANYWAY_AFTER)
                answered.clear()

    def _wrong_tensors(self, order: Order, inputs: Inputs, weights: Weights) -> str | None:
        if isinstance(order, TrainHead):
            return None if weights.keys() == inputs["head"].keys() else "they are not the head's"
        shapes = {name: tensor.shape for name, tensor in weights.items()}
        is_whole_model = isinstance(order, Train | Gradient | Ascend)
        return mismatch(self._model.spec.manifest, shapes) if is_whole_model else None


@dataclass(frozen=True)
class RemoteSite:
    dispatcher: Dispatcher
    client: str

    def begin(self, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        return self.dispatcher.begin(self.client, order, inputs)

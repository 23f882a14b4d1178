"""Sites whose data stays with them. Orders and replies pass through the database and the store."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import torch

from fedforget.errors import FedforgetError
from fedforget.ml.federation.sites.base import Inputs, Reply, SiteAbsentError
from fedforget.ml.models.weights import Weights
from fedforget.protocol.api.sites import ReplyIn
from fedforget.protocol.marks import is_well_formed
from fedforget.protocol.orders import Bind, Binding, Order
from fedforget_server.core.database import new_id
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures.assignments import LeasedJob, Outgoing
from fedforget_worker.files import Files
from fedforget_worker.site_inputs import SiteInputs

PAUSES = (0.0, 1.0, 4.0)  # before each repeat of an order that met an error which may pass
READ_AHEAD = 4  # replies

_readers = ThreadPoolExecutor(READ_AHEAD, "replies")


class Dispatcher:
    """For all of a job's remote sites and helpers: an exchange leaves in one transaction."""

    def __init__(self, job: LeasedJob, files: Files) -> None:
        self._orders, self._files, self._inputs = job.orders, files, SiteInputs(job, files)
        self._unsent: list[tuple[Outgoing, Inputs]] = []
        self._sent: dict[str, Outgoing] = {}  # in the order in which they will be waited for
        self._reading: dict[str, Future[Weights]] = {}
        self.before_sending: Callable[[], object] = lambda: None
        self.absent = job.orders.absent
        self.asked: dict[str, Counter[str]] = {}  # by client, the kinds of order

    def bind(self, client: str, names: frozenset[str]) -> tuple[Binding, int] | None:
        if client in self.absent:
            return None
        self.asked.setdefault(client, Counter())["bind"] += 1
        try:
            summary = self.begin(client, Bind(names=names), {})().summary
        except SiteAbsentError:
            return None
        if not (summary.binding and is_well_formed(summary.binding.marks)):
            raise FedforgetError(f'Site "{client}" is faulty: it did not give its records\' marks.')
        return summary.binding, summary.examples

    def begin(self, client: str, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        return partial(self._reply, self._add(Outgoing(client, order, {}, new_id("work")), inputs))

    def give(self, helper_id: str, dataset: str, order: Order, inputs: Inputs) -> str:
        """An order for a hosted site, to another worker. `take` has its reply."""
        return self._add(Outgoing(dataset, order, {}, new_id("work"), helper_id), inputs)

    def take(self, work_id: str, until: float) -> Reply | None:
        del self._sent[work_id]
        work = self._orders.wait_for_a_helper(work_id, until)
        summary = work and ReplyIn.model_validate(work.reply).summary
        return Reply(summary, self._weights(work.id, work.tensors)) if work and summary else None

    def _add(self, outgoing: Outgoing, inputs: Inputs) -> str:
        self._unsent.append((outgoing, inputs))
        return outgoing.id

    def send(self) -> None:
        """All that has been begun. It has to be called before anything slow."""
        self.before_sending()
        if unsent := self._unsent:
            self._unsent = []
            travelling = self._inputs.store((each.order, inputs) for each, inputs in unsent)
            batch = [
                replace(each, order=order, inputs=files)
                for (each, _), (order, files) in zip(unsent, travelling, strict=True)
            ]
            self._orders.send(batch)
            self._sent |= {each.id: each for each in batch}

    def _reply(self, work_id: str) -> Reply:
        self.send()
        sent, pauses = self._sent.pop(work_id), list(PAUSES)
        while work := self._orders.wait(sent.id, on_waiting=torch.cuda.empty_cache):
            answer = ReplyIn.model_validate(work.reply)
            if summary := answer.summary:
                if census := summary.census:
                    self._orders.files[sent.client] = census.first_rows, census.records
                return Reply(summary, self._weights(work.id, work.tensors))
            if not (answer.may_pass and pauses):
                raise FedforgetError(f'Site "{sent.client}" could not do its part: {answer.error}')
            time.sleep(pauses.pop(0))
            sent = replace(sent, id=new_id("work"), first_sent_at=work.created_at)
            self._orders.send([sent])
        raise SiteAbsentError(sent.client)

    def _weights(self, work_id: str, blob: Blob | None) -> Weights:
        """The next replies that have come are fetched meanwhile."""
        own = self._reading.pop(work_id, None)
        for later in list(self._sent)[:READ_AHEAD]:
            work = self._orders.arrived.get(later)
            if work and work.tensors and later not in self._reading:
                self._reading[later] = _readers.submit(self._files.weights, work.tensors)
        return own.result() if own else self._files.weights(blob) if blob else {}


@dataclass(frozen=True)
class RemoteSite:
    dispatcher: Dispatcher
    client: str

    def begin(self, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        return self.dispatcher.begin(self.client, order, inputs)

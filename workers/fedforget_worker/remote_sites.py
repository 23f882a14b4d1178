"""Sites whose data stays with them. Orders and replies pass through the database and the store."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from fedforget.errors import FedforgetError
from fedforget.ml.federation.sites.base import Inputs, Reply, SiteAbsentError
from fedforget.ml.models.weights import Weights
from fedforget.protocol.api.sites import ReplyIn
from fedforget.protocol.marks import is_well_formed
from fedforget.protocol.orders import Bind, Binding, Order
from fedforget_server.core.database import new_id
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.erasures.assignments import LeasedJob
from fedforget_worker.files import Files


class Dispatcher:
    """Serves all of a job's remote sites, so that weights sent to many are stored once."""

    def __init__(self, assignment: LeasedJob, files: Files) -> None:
        self._assignment, self._files = assignment, files
        # By id(), which holding the weights keeps valid.
        self._stored: dict[int, tuple[Weights, Blob]] = {}
        self.absent: set[str] = set()
        self.asked: dict[str, Counter[str]] = {}  # by client, the kinds of order

    def bind(self, client: str, names: frozenset[str]) -> tuple[Binding, int] | None:
        if client in self.absent:
            return None
        self.asked.setdefault(client, Counter())["bind"] += 1
        try:
            summary = self.begin(client, Bind(names=names), {})().summary
        except SiteAbsentError:
            self.absent.add(client)
            return None
        if not (summary.binding and is_well_formed(summary.binding.marks)):
            raise FedforgetError(f'Site "{client}" is faulty: it did not give its records\' marks.')
        return summary.binding, summary.examples

    def begin(self, client: str, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        orders = self._assignment.orders
        sent = orders.send(client, order, self._store(inputs))

        def reply() -> Reply:
            work = orders.wait(sent)
            weights = self._files.weights(work.tensors) if work.answered and work.tensors else {}
            orders.remove(work)
            if not work.answered:
                raise SiteAbsentError(client)
            answer = ReplyIn.model_validate(work.reply)
            if answer.summary is None:
                raise FedforgetError(f'Site "{client}" could not do its part: {answer.error}')
            return Reply(answer.summary, weights)

        return reply

    def _store(self, inputs: Inputs) -> dict[str, Blob]:
        """An exchange ends before the next begins, so what this one does not use can go."""
        if done_with := self._stored.keys() - set(map(id, inputs.values())):
            self._assignment.drop_artifacts([self._stored.pop(key)[1] for key in done_with])
        for weights in inputs.values():
            if id(weights) not in self._stored:
                blob, name = self._files.stage(weights), new_id("input")
                self._assignment.keep_for_sites(name, blob)
                self._stored[id(weights)] = weights, blob
        return {name: self._stored[id(weights)][1] for name, weights in inputs.items()}


@dataclass(frozen=True)
class RemoteSite:
    dispatcher: Dispatcher
    client: str

    def begin(self, order: Order, inputs: Inputs) -> Callable[[], Reply]:
        return self.dispatcher.begin(self.client, order, inputs)

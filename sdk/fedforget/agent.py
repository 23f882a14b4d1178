"""The site agent: it runs where the data is, and only ever calls out.

What it sends is what `fedforget.protocol.orders` lists, as far as its own policy allows.
"""

import contextlib
import json
import logging
import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import load, save
from torch.utils.data import Dataset

from fedforget.client.tensors import record_ids
from fedforget.client.transport import WORTH_RETRYING, Transport, path_of
from fedforget.errors import FedforgetError, ServiceError, UnreachableError, VerificationError
from fedforget.ml.federation.sites.policy import GuardedSite, RefusedError
from fedforget.ml.models import canaries
from fedforget.ml.models.devices import is_spoiled
from fedforget.ml.models.network import Network, allowed_architectures
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights, for_computing, for_saving
from fedforget.protocol.api.sites import Enrolment, ReplyIn, Work
from fedforget.protocol.orders import Replay, TrainingOrder
from fedforget.protocol.spec import listed
from fedforget.site_canaries import with_canaries
from fedforget.site_data import Collate, records_of
from fedforget.site_inputs import FetchedInputs
from fedforget.site_log import SiteLog, default_path

logger = logging.getLogger(__name__)

LIST_CHANGES = 10  # a request or a job may change the exclusions while they are being read
LONG_POLL = 5.0
HEARTBEAT = 5.0
PAUSE_WHEN_UNREACHABLE = 2.0


class SiteAgent:
    """`dataset` is the one that training uses, with its `collate` function if it has one.

    Without `ids`, a record's id is its index. `subjects` says whose each record is. `allow` widens
    what the site sends, and `log` is the file in which it notes what it has sent.

    `architectures` are the `module:name`s that this site agrees to import, besides those in
    FEDFORGET_ARCHITECTURES.
    """

    def __init__(
        self,
        dataset: Dataset[Any] | Records | Iterable[Any],
        ids: Iterable[str | int] | None = None,
        *,
        subjects: Iterable[str | int] | None = None,
        collate: Collate | None = None,
        allow: Collection[str] = (),
        log: str | Path | None = None,
        url: str | None = None,
        token: str | None = None,
        architectures: Sequence[str] = (),
    ) -> None:
        self._transport = Transport(url, token)
        enrolment = self._enrolment()
        self.model, self.client = enrolment.model, enrolment.client
        self.log = SiteLog(Path(log) if log else default_path(self.model, self.client))
        network = Network(
            enrolment.spec,
            allowed=[*architectures, *allowed_architectures()],
            stored_once=lambda: load(self._transport.read("/site/frozen")),
        )
        records = records_of(enrolment.spec, dataset, collate)
        names = record_ids(range(len(records)) if ids is None else ids)
        people = None if subjects is None else record_ids(subjects)
        _check(len(records), names, people)
        self._site = GuardedSite(
            network,
            records,
            names,
            enrolment.id_key,
            filed=lambda: self._enrolment().exclusions,
            allow=[allow] if isinstance(allow, str) else allow,
            subjects=people,
        )
        data = {"records": len(records), "first_rows": self._site.index.first_rows}
        self._transport.call("PUT", "/site/data", data)
        self._job_id: str | None = None
        self._inputs = FetchedInputs()

    def _enrolment(self) -> Enrolment:
        return Enrolment.model_validate(self._transport.call("GET", "/site"))

    def retained_indices(self) -> list[int]:
        """The records that this site may still train on. Call it before each round.

        The service notes that the site has the current exclusion list.
        """
        for _ in range(LIST_CHANGES):
            try:
                return self._acknowledge_the_list()
            except ServiceError as error:
                if error.code != "exclusions-changed":
                    raise
        return self._acknowledge_the_list()

    def _acknowledge_the_list(self) -> list[int]:
        enrolment = self._enrolment()
        retained = (~self._site.selected(enrolment.exclusions)).nonzero().flatten().tolist()
        acknowledgement = {
            "exclusions_digest": enrolment.exclusions_digest,
            "retained": len(retained),
        }
        self._transport.call("PUT", "/site/acknowledgement", acknowledgement)
        return retained

    def with_canaries(
        self, dataset: Dataset[Any], columns: Sequence[str] | None = None
    ) -> Dataset[Any]:
        """The data set, and a few made-up records by which this site's removal can be tested.

        Train on the result, and give the agent the data set without them.
        """
        enrolment = self._enrolment()
        erased = enrolment.exclusions
        if erased.everything:
            return dataset
        own = canaries.planted(self._site.network, enrolment.id_key, self.client, erased.classes)
        marked = with_canaries(dataset, own, columns)
        self._transport.call("PUT", "/site/canaries")
        return marked

    def run(self, stop: threading.Event | None = None) -> None:
        """Work until `stop` is set. It rides out a service that is down."""
        stop = stop or threading.Event()
        while not stop.is_set():
            try:
                self.work_once(LONG_POLL)
            except (UnreachableError, ServiceError) as error:
                if isinstance(error, ServiceError) and error.status in {401, 403}:
                    raise
                logger.warning("%s", error)
                stop.wait(PAUSE_WHEN_UNREACHABLE)

    def serve_open_jobs(self) -> None:
        """Work until the model has no unfinished job, for a process that cannot stay."""
        while self.work_once(wait=1) or self._enrolment().has_open_job:
            pass

    def work_once(self, wait: float = 0) -> bool:
        """Carry out one order, if one comes within `wait` seconds."""
        offered = self._transport.call("GET", "/site/work", wait=wait)
        if offered is None:
            if self._job_id and not self._enrolment().has_open_job:
                self._start_afresh(None)
            return False
        work, path = Work.model_validate(offered), path_of("site", "work", offered["id"])
        if work.job_id not in {None, self._job_id}:
            self._start_afresh(work.job_id)
        with self._heartbeat():
            try:
                self._answer(work, path)
            except UnreachableError:
                raise
            except Exception as error:
                if isinstance(error, ServiceError) and error.status in {404, *WORTH_RETRYING}:
                    raise
                logger.exception("The order %s failed", work.order.op)
                self.log.note_nothing(
                    work.job_id, work.order, f"it failed ({type(error).__name__})"
                )
                self._reply(path, _told_of(error))
        if is_spoiled(self._site.network.device):
            raise FedforgetError("The GPU had a fault, which only a new process clears. Restart.")
        return True

    def _start_afresh(self, job_id: str | None) -> None:
        """No weights or features outlive their job."""
        self._job_id, self._inputs = job_id, FetchedInputs()
        self._site.forget_the_job()

    def _fetch(self, path: str, name: str) -> Weights:
        content = self._transport.read(path + path_of("inputs", name))
        return for_computing(load(content), self._site.network.device)

    def _fetch_inputs(self, work: Work, path: str) -> dict[str, Weights]:
        return self._inputs.weights(work.inputs, partial(self._fetch, path))

    def _answer(self, work: Work, path: str) -> None:
        order = self._inputs.with_all_marks(work.order, work.inputs, partial(self._fetch, path))
        inputs = self._fetch_inputs(work, path)
        try:
            # A recipe decides what an ordinary round exposes, so the site's owner has to accept it.
            uses_it = isinstance(order, TrainingOrder | Replay)
            if uses_it and work.recipe != self._site.network.spec.training:
                raise RefusedError("the model's recipe has changed. Restart its agent to accept it")
            reply = self._site.carry_out(order, inputs)
        except RefusedError as refusal:
            self.log.note_nothing(work.job_id, order, str(refusal))
            self._reply(path, ReplyIn(error=f"{refusal}."))
            return
        tensors = save(for_saving(reply.weights)) if reply.weights else b""
        self.log.note_answer(work.job_id, order, reply, tensors)
        answer = ReplyIn(summary=reply.summary)
        if tensors:
            summary = json.dumps(answer.model_dump(mode="json")["summary"])
            self._transport.upload("PUT", f"{path}/tensors", tensors, {"X-Summary": summary})
        else:
            self._reply(path, answer)

    def _reply(self, path: str, answer: ReplyIn) -> None:
        self._transport.call("PUT", f"{path}/reply", answer.model_dump(mode="json"))

    @contextlib.contextmanager
    def _heartbeat(self) -> Iterator[None]:
        done = threading.Event()

        def beat() -> None:
            while not done.wait(HEARTBEAT):
                with contextlib.suppress(FedforgetError):
                    self._transport.call("PUT", "/site/heartbeat")

        threading.Thread(target=beat, daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _told_of(error: Exception) -> ReplyIn:
    is_ours = isinstance(error, FedforgetError)
    told = str(error) if is_ours else type(error).__name__  # another's message might quote a record
    return ReplyIn(
        error=f"{told[:1000]} (the site's own log has more).",
        may_pass=not is_ours or isinstance(error, ServiceError | VerificationError),
    )


def _check(records: int, ids: list[str], subjects: list[str] | None) -> None:
    for name, values in {"ids": ids, "subjects": subjects}.items():
        if values is not None and len(values) != records:
            raise FedforgetError(f"There are {len(values)} {name} for {records} records.")
    if repeated := [name for name, count in Counter(ids).items() if count > 1]:
        raise FedforgetError(
            f"These ids name more than one record: {listed(repeated)}. "
            "If they are people's numbers, give them as subjects."
        )

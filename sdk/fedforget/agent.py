"""The site agent: it runs where the data is, and only ever calls out.

What it sends is what `fedforget.protocol.orders` lists: weights, counts and summary scores.
"""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from safetensors.torch import load, save
from torch import Tensor
from torch.utils.data import Dataset

from fedforget.client.tensors import record_ids
from fedforget.client.transport import WORTH_RETRYING, Transport, path_of
from fedforget.errors import FedforgetError, ServiceError, UnreachableError
from fedforget.ml.federation.sites.base import Reply
from fedforget.ml.federation.sites.local import LocalSite
from fedforget.ml.models.network import Network, allowed_architectures, is_spoiled
from fedforget.ml.models.records import Records
from fedforget.ml.models.weights import Weights, for_computing, for_saving
from fedforget.protocol.api.sites import Enrolment, ReplyIn, Work
from fedforget.protocol.spec import listed

logger = logging.getLogger(__name__)

LONG_POLL = 5.0
HEARTBEAT = 5.0
PAUSE_WHEN_UNREACHABLE = 2.0


class DatasetInputs:
    """Reads records as they are needed, so a data set need not fit in memory."""

    def __init__(self, dataset: Dataset[Any]) -> None:
        self.dataset = dataset

    def __getitem__(self, rows: Tensor) -> Tensor:
        inputs = torch.stack([torch.as_tensor(self.dataset[row][0]) for row in rows.tolist()])
        return inputs.float() if inputs.is_floating_point() else inputs


class SiteAgent:
    """`dataset` gives (input, label) pairs. Without `ids`, a record's id is its index.

    `architectures` are the `module:factory` names that this site agrees to import, besides those
    in FEDFORGET_ARCHITECTURES.
    """

    def __init__(
        self,
        dataset: Dataset[Any] | Records,
        ids: Iterable[str | int] | None = None,
        *,
        url: str | None = None,
        token: str | None = None,
        architectures: Sequence[str] = (),
    ) -> None:
        self._transport = Transport(url, token)
        enrolment = self._enrolment()
        self.model, self.client = enrolment.model, enrolment.client
        network = Network(enrolment.spec, allowed=[*architectures, *allowed_architectures()])
        records = dataset if isinstance(dataset, Records) else _records_of(dataset)
        names = record_ids(range(len(records)) if ids is None else ids)
        _check(records, names, network)
        self._site = LocalSite(network, records, names, enrolment.id_key)
        data = {"records": len(records), "first_rows": self._site.index.first_rows}
        self._transport.call("PUT", "/site/data", data)
        self._job_id: str | None = None
        self._inputs: dict[str, Weights] = {}  # those of the last order, by hash

    def _enrolment(self) -> Enrolment:
        return Enrolment.model_validate(self._transport.call("GET", "/site"))

    def retained_indices(self) -> list[int]:
        """The records that this site may still train on. Call it before each round.

        The service notes that the site has the current exclusion list.
        """
        enrolment = self._enrolment()
        retained = (~self._site.selected(enrolment.exclusions)).nonzero().flatten().tolist()
        acknowledgement = {"exclusions_digest": enrolment.exclusions_digest}
        self._transport.call("PUT", "/site/acknowledgement", acknowledgement)
        return retained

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
        if work.job_id != self._job_id:
            self._start_afresh(work.job_id)
        with self._heartbeat():
            inputs = self._fetch_inputs(work, path)
            try:
                answer = self._hand_in(path, self._site.carry_out(work.order, inputs))
            except UnreachableError:
                raise
            except Exception as error:
                if isinstance(error, ServiceError) and error.status in {404, *WORTH_RETRYING}:
                    raise
                logger.exception("The order %s failed", work.order.op)
                # Another error's message might quote a record.
                told = str(error) if isinstance(error, FedforgetError) else type(error).__name__
                answer = ReplyIn(error=f"{told[:1000]} (the site's own log has more).")
            self._transport.call("PUT", f"{path}/reply", answer.model_dump(mode="json"))
        if is_spoiled(self._site.network.device):
            raise FedforgetError("The GPU had a fault, which only a new process clears. Restart.")
        return True

    def _start_afresh(self, job_id: str | None) -> None:
        """No weights or features outlive their job."""
        self._job_id, self._inputs = job_id, {}
        self._site.drop_features()

    def _fetch_inputs(self, work: Work, path: str) -> dict[str, Weights]:
        self._inputs = {
            sha256: self._inputs.get(sha256)
            or for_computing(
                load(self._transport.read(path + path_of("inputs", name))),
                self._site.network.device,
            )
            for name, sha256 in work.inputs.items()
        }
        return {name: self._inputs[sha256] for name, sha256 in work.inputs.items()}

    def _hand_in(self, path: str, reply: Reply) -> ReplyIn:
        if reply.weights:
            self._transport.upload("PUT", f"{path}/tensors", save(for_saving(reply.weights)))
        return ReplyIn(summary=reply.summary)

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


def _records_of(dataset: Dataset[Any]) -> Records:
    labels = [int(dataset[row][1]) for row in range(len(dataset))]  # type: ignore[arg-type]
    return Records.of(DatasetInputs(dataset), torch.tensor(labels))


def _check(records: Records, ids: list[str], network: Network) -> None:
    spec = network.spec
    if not records or len(ids) != len(records):
        raise FedforgetError(f"There are {len(ids)} ids for {len(records)} records.")
    if repeated := [name for name, count in Counter(ids).items() if count > 1]:
        raise FedforgetError(f"These ids name more than one record: {listed(repeated)}.")
    first = records[:1].inputs
    if first.shape[1:] != spec.input_shape or first.is_floating_point() != (
        "float" in spec.input_dtype
    ):
        raise FedforgetError(
            f"The records are {first.dtype} of shape {list(first.shape[1:])}, but the model takes "
            f"{spec.input_dtype} of shape {list(spec.input_shape)}."
        )
    if strays := sorted(set(records.labels.tolist()) - set(range(spec.num_classes))):
        raise FedforgetError(
            f"The labels hold {listed(strays)}, but the classes are 0 to {spec.num_classes - 1}."
        )

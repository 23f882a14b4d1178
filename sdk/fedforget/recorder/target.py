"""Which weights training has to build on, as the model's requests stand."""

import logging
import threading
from dataclasses import dataclass
from typing import Literal

from fedforget.client.model import Model
from fedforget.client.request import Request
from fedforget.client.service import Service
from fedforget.errors import ServiceError
from fedforget.protocol.api.models import ModelOut
from fedforget.protocol.api.requests import FINISHED

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Target:
    """The head; or, for a request with method "pipeline", one of these:

    - "pending": nothing yet, as a worker is preparing its run or auditing it.
    - "run": its run's weights.
    - "result": its result, which has passed and has not been promoted.
    """

    kind: Literal["head", "pending", "run", "result"]
    erasures: tuple[str, ...]
    request_id: str = ""
    job_id: str = ""  # a retry has another, with a run of its own
    checkpoint_id: str = ""

    @classmethod
    def of(cls, status: ModelOut, request: Request) -> Target:
        kind: Literal["pending", "run", "result"] = "pending"
        if request.state == "succeeded":
            kind = "result"
        elif status.open_run == request.id:
            kind = "run"
        result = request.info.checkpoint_id or ""
        return cls(kind, tuple(status.erasures), request.id, request.job_id, result)


class Watch:
    """Keeps the model's status, and the target that goes with it."""

    def __init__(self, service: Service, model: Model) -> None:
        self._service, self._model, self._lock = service, model, threading.Lock()
        self.status, self.target = model.fetch_info(), Target("pending", ())
        self.update()

    def update(self, *, thorough: bool = True) -> tuple[ModelOut, Target]:
        """Only a `thorough` look finds a pipeline's job that was queued behind another job."""
        with self._lock:
            status = self._model.fetch_info()
            while not (target := self._unchanged(status, thorough=thorough)):
                target, earlier, status = self._search(status), status, self._model.fetch_info()
                if _jobs_of(status) == _jobs_of(earlier):  # or the list may be of another moment
                    self._announce(target)
                    break
            self.status, self.target = status, target
            return status, target

    def _unchanged(self, status: ModelOut, *, thorough: bool) -> Target | None:
        """This spares most polls the list of requests."""
        target = self.target
        if _jobs_of(status) != _jobs_of(self.status):
            return None
        if target.kind == "head":
            return None if thorough and status.has_open_job else target
        if not target.request_id or (target.kind == "result" and thorough and status.has_open_job):
            return None
        request = self._service.request(target.request_id)
        is_over = request.state in {"failed", "cancelled"} or request.info.promoted_at
        return target if not is_over and Target.of(status, request) == target else None

    def _search(self, status: ModelOut) -> Target:
        unpromoted = [
            request
            for request in self._service.requests(model=self._model.name)
            if request.info.method == "pipeline" and not request.info.promoted_at
        ]
        unpromoted.sort(key=lambda request: request.info.created_at, reverse=True)
        unfinished = [request for request in unpromoted if request.state not in FINISHED]
        found = next((each for each in unfinished if each.id == status.open_run), None)
        if not found and unfinished and status.has_open_job:
            found = unfinished[0]
        found = found or next(filter(_can_be_promoted, unpromoted), None)
        return Target.of(status, found) if found else Target("head", tuple(status.erasures))

    def _announce(self, target: Target) -> None:
        if target.kind == "pending" and target != self.target:
            logger.warning("Training waits for the job of request %s.", target.request_id)
        if target.kind == "result" and target != self.target:
            logger.warning(
                "Request %s has passed, and is not promoted. Rounds that are trained on from its "
                "result stay in the spool until it is.",
                target.request_id,
            )
        left = self.target.request_id
        if target.kind == "head" and left and left not in target.erasures:
            info = self._service.request(left).info
            logger.warning(
                "Request %s has no result that can be promoted as it stands (%s), so training "
                "goes back to the head. %s",
                left,
                info.verdict if info.state == "succeeded" else info.state,
                info.error or info.summary or "",
            )


def _jobs_of(status: ModelOut) -> object:
    return status.has_open_job, status.open_run, status.erasures


def _can_be_promoted(request: Request) -> bool:
    if (request.state, request.verdict) != ("succeeded", "passed"):
        return False
    try:
        request.promote(set_aside_rounds=True, dry_run=True)
    except ServiceError as error:
        if error.status != 409:
            raise
        return False
    return True

"""One unlearn request, from its job to its purge."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedforget.client.progress import progress_bar
from fedforget.client.transport import Transport, path_of
from fedforget.errors import JobError
from fedforget.protocol.api.pipeline import RunOut
from fedforget.protocol.api.requests import FINISHED, Promotion, Purge, State, UnlearnRequestOut
from fedforget.protocol.findings import Verdict
from fedforget.protocol.spec import listed
lazy from fedforget.client.run import Run
lazy from fedforget.client.service import Service
lazy from fedforget.evidence import statements

LONG_POLL = 1.0  # short enough to keep a progress bar moving


class Request:
    """`info` is the request as it was last seen."""

    def __init__(self, transport: Transport, info: UnlearnRequestOut) -> None:
        self._transport, self.info, self.id = transport, info, info.id
        self._path = path_of("unlearn-requests", info.id)

    @property
    def state(self) -> State:
        """Whether the job ran. It says nothing of forgetting: `verdict` does."""
        return self.info.state

    @property
    def verdict(self) -> Verdict | None:
        return self.info.verdict

    @property
    def progress(self) -> float:
        return self.info.progress

    @property
    def job_id(self) -> str:
        return self.info.job_id

    def _update(self, method: str, action: str = "", body: Any = None, **query: Any) -> Self:
        answer = self._transport.call(method, self._path + action, body, **query)
        self.info = UnlearnRequestOut.model_validate(answer)
        return self

    def refresh(self) -> Self:
        return self._update("GET")

    def wait(self, timeout: float | None = None) -> Self:
        """Until the job ends. Raises if it failed or was cancelled, but not on a bad verdict."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        with progress_bar(self.state, 1) as show:
            while True:
                left = max(deadline - time.monotonic(), 0)
                info = self._update("GET", wait=min(LONG_POLL, left)).info
                if info.state in FINISHED:
                    break
                if not left:
                    raise TimeoutError(f"Request {self.id} is still {info.state}.")
                waiting = info.waiting_for and f"waiting for {listed(info.waiting_for, 3)}"
                show(info.progress, waiting or info.stage or info.state)
        if self.state != "succeeded":
            cause = f"failed: {self.info.error}" if self.state == "failed" else "was cancelled."
            raise JobError(f"Request {self.id} {cause}")
        return self

    def start_run(self, timeout: float | None = None) -> Run:
        """For method "pipeline", once a worker has settled the start. Call it again to resume."""

        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while (found := self._transport.call("GET", f"{self._path}/run", wait=LONG_POLL)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError(f"The run of request {self.id} is still being prepared.")
        model = Service(self._transport).model(self.info.model)
        return Run(self._transport, model, RunOut.model_validate(found))

    def download(self, path: str | Path, *, frozen: bool = True) -> Path:
        """The result, as safetensors with plain keys, whatever its verdict.

        Without `frozen`, it has only the trained tensors, such as a model's adapters.
        """
        return self._transport.download(f"{self._path}/checkpoint", Path(path), frozen=frozen)

    def download_report(self, path: str | Path) -> Path:
        """The signed report, for `fedforget verify`; or, if the name ends in .html, its page."""
        accept = "text/html" if Path(path).suffix.lower() == ".html" else "application/json"
        return self._transport.download(f"{self._path}/report", Path(path), accept)

    def report(self) -> dict[str, Any]:
        """What the report says. Its signature is not checked here."""

        return statements.read(self._transport.call("GET", f"{self._path}/report")).predicate

    def download_evidence(self, path: str | Path) -> Path:
        """A zip of its report, purge receipt and own events, with the keys. It verifies offline."""
        return self._transport.download(f"{self._path}/evidence", Path(path))

    def cancel(self) -> Self:
        """Withdraw it, at any time before its promotion."""
        return self._update("POST", "/cancel")

    def expedite(self) -> Self:
        """Mark it urgent: its batch no longer waits for the model's schedule."""
        return self._update("POST", "/expedite")

    def retry(self) -> Self:
        """Run it again, with what is open of its batch."""
        return self._update("POST", "/retry")

    def promote(
        self,
        *,
        override_reason: str | None = None,
        set_aside_rounds: bool = False,
        dry_run: bool = False,
    ) -> Promotion:
        """Make the result the model's head. Training goes on from `Model.download_head`."""
        body = {"override_reason": override_reason, "set_aside_rounds": set_aside_rounds}
        done = self._transport.call("POST", f"{self._path}/promote", {**body, "dry_run": dry_run})
        self.refresh()
        return Promotion.model_validate(done)

    def purge(self, *, dry_run: bool = False) -> Purge:
        """Destroy what its batch's data went into. This cannot be undone."""
        done = self._transport.call("POST", f"{self._path}/purge", {"dry_run": dry_run})
        self.refresh()
        return Purge.model_validate(done)

    def extend(self, months: int, reason: str) -> Self:
        return self._update("PUT", "/extension", {"months": months, "reason": reason})

    def set_legal_hold(self, held: bool, reason: str) -> Self:
        return self._update("PUT", "/legal-hold", {"held": held, "reason": reason})


@dataclass(frozen=True)
class Filing:
    """What became of one of many cases: its `request`, or the `error` that refused it."""

    request: Request | None
    is_new: bool  # False if it was refused, or had been filed before
    error: str | None

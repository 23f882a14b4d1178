"""Recording rounds in the background, through a spool on disk, while training goes on."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from fedforget.checkpoints.reading import WeightsLike
from fedforget.client.model import Model
from fedforget.client.run import Run
from fedforget.client.service import Service
from fedforget.client.tensors import plain_weights
from fedforget.errors import FedforgetError, ServiceError, UnreachableError
from fedforget.ml.models.weights import Weights
from fedforget.protocol.api.models import ModelOut, PrivacySign
from fedforget.recorder.spool import Spool
from fedforget.recorder.target import Target, Watch

logger = logging.getLogger(__name__)

POLL = 0.5
RUN_MOVED_ON = {"no-run", "run-not-open", "wrong-round"}
# One such round may be bad luck: a client was excluded, or lost the service, as it trained.
DATA_REFUSED = {"forgotten-client", "not-acknowledged", "count-mismatch"}
TRIES_AT_A_ROUND = 3


class Recorder:
    """Call `weights_to_adopt` before each round and `record` after it; at the end, `flush`.

    While a request waits for a run, those two calls carry the run out. `rounds` adds its rounds
    to a loop's own. `serve_job` is called whenever the recorder waits for a job that sites may
    have work in.
    """

    def __init__(
        self, model: Model, spool: Path, *, serve_job: Callable[[], None] = lambda: None
    ) -> None:
        self.model, self._serve_job = model, serve_job
        self._service = Service(model._transport)
        self._spool, self._watch = Spool(model, spool / model.name), Watch(self._service, model)
        self._adopted: Target | None = None
        self._run: Run | None = None  # that which the weights being trained belong to
        self._refusals = 0  # of that run's next round
        # For the next round, if it does not follow the last. At first, as `record_round` has it.
        self._base: str | None = None if self._spool else model.head
        self._fault: Exception | None = None
        self._lock, self._closed = threading.RLock(), threading.Event()
        threading.Thread(target=self._keep_up, name="fedforget", daemon=True).start()

    @property
    def status(self) -> ModelOut:
        """Kept up to date in the background."""
        return self._watch.status

    def rounds(self, count: int, adopt: Callable[[Weights], object]) -> Iterator[int]:
        """The numbers 1 to `count`, and among them those of any retraining, which goes to its end.

        `adopt` is called in place of `weights_to_adopt`: before a round, and after the last.
        """
        for number in range(1, count + 1):
            yield from self.retraining_rounds(adopt)
            yield number
        self.flush()
        yield from self.retraining_rounds(adopt)

    def retraining_rounds(self, adopt: Callable[[Weights], object]) -> Iterator[int]:
        """The number of each round that a run still needs. Record it before taking the next."""
        unrecorded = 0
        while True:
            if weights := self.weights_to_adopt():
                adopt(weights)
            if not (run := self._run):
                return
            if unrecorded == TRIES_AT_A_ROUND:
                raise FedforgetError(
                    f"Round {run.rounds_left[0]} of the run of request {run.info.request_id} gave "
                    f"no result in {unrecorded} tries. Mend the clients and start again, to resume."
                )
            yield (number := run.rounds_left[0])
            is_untouched = self._run is run and number in run.rounds_left
            unrecorded = unrecorded + 1 if is_untouched else 0

    def weights_to_adopt(self) -> Weights | None:
        """At the start, after a promotion or a dropped round, and as a run begins and ends.

        It waits while a worker prepares or audits a run.
        """
        self._raise_any_fault()
        if self._adopted == self._watch.target:
            return None
        self._adopted = self._run = None
        while True:  # training on would only build on weights that have to go
            try:
                with self._lock:
                    if weights := self._adopt():
                        return weights
            except FedforgetError as error:
                if not (_will_pass(error) or _code_of(error) in RUN_MOVED_ON):
                    raise
            if self.status.has_open_job:
                self._serve_job()
            time.sleep(POLL)

    def _adopt(self) -> Weights | None:
        """None if it is too early."""
        self._send_spooled()
        status, target = self._watch.update()
        if target.kind == "run":
            weights = self._join_run(target)
        elif target.kind == "result":
            weights = self._go_on_from_result(target.checkpoint_id)
        elif target.kind == "head" and not self._spool:
            weights = self.model.read_checkpoint(status.head_checkpoint_id or "")
            self._base = status.head_checkpoint_id
        else:
            return None
        self._adopted = target if weights else None
        return weights

    def _join_run(self, target: Target) -> Weights | None:
        self._spool.drop_all()
        self._base = None
        try:
            run = self._service.request(target.request_id).start_run(timeout=0)
        except TimeoutError:  # it has just been cancelled and retried
            return None
        if run.info.finished or not run.rounds_left:
            run.finish()
            return None
        self._run = run
        return run.weights

    def _go_on_from_result(self, checkpoint_id: str) -> Weights:
        """Rounds on the old head would stand in the way of its promotion."""
        weights = self.model.read_checkpoint(checkpoint_id)
        if not (latest := self._spool.latest_built_on(checkpoint_id)):
            self._spool.drop_all()
            self._base = checkpoint_id
            return weights
        self._base, specs = None, self.model.info.spec.exchanged
        by_owner = {s.tied_to or s.name: latest[s.name] for s in specs if s.name in latest}
        return weights | {
            s.name: by_owner[s.tied_to or s.name].to(weights[s.name].dtype, copy=True)
            for s in specs
        }

    def record(
        self,
        run: str,
        number: int,
        updates: Mapping[str, tuple[WeightsLike, float]] | None,
        result: WeightsLike,
        *,
        clients: Mapping[str, float] | None = None,
        lr: float | None = None,
        trust_base: bool = False,
        privacy_sign: PrivacySign | None = None,
    ) -> None:
        """Spool a round. The arguments are those of `Model.record_round`.

        Of a private model's updates, only the counts are kept. A round of retraining is numbered by
        its run and is sent at once, so that a refusal costs no further rounds.
        """
        self._raise_any_fault()
        updates, manifest = updates or {}, self.model.info.spec.manifest
        counts = {name: count for name, (_, count) in updates.items()} or clients or {}
        examples = {str(name): float(count) for name, count in counts.items()}
        if self._run:
            self._record_in_run(self._run, examples, result, trust_base=trust_base)
            return
        if self.status.privacy or privacy_sign == "secure-aggregation":
            updates = {}
        self._spool.add(
            run,
            number,
            self._base,
            examples,
            (plain_weights(source, manifest) for source, _ in updates.values()),
            plain_weights(result, manifest),
            {"lr": lr, "trust_base": trust_base, "privacy_sign": privacy_sign},
        )
        self._base = None

    def _record_in_run(
        self, run: Run, examples: Mapping[str, float], result: WeightsLike, *, trust_base: bool
    ) -> None:
        # Until this round is in, whatever is trained on from it belongs neither to the run nor,
        # having no base, to the head.
        target, self._adopted, self._run = self._adopted, None, None
        number = run.rounds_left[0]
        try:
            if _patiently(self._watch.update)[1] != target:
                logger.warning("Round %d of the run is dropped: the run is over.", number)
                return
            _patiently(
                lambda: run.record_round(
                    number, result=result, clients=examples, trust_base=trust_base
                )
            )
            self._refusals = 0
            if run.rounds_left:
                self._adopted, self._run = target, run
            else:
                _patiently(run.finish)
        except ServiceError as error:
            self._refusals += error.code in DATA_REFUSED
            may_try_again = error.code in DATA_REFUSED and self._refusals < TRIES_AT_A_ROUND
            if not (may_try_again or error.code in RUN_MOVED_ON):
                raise
            logger.warning("Round %d of the run is not recorded: %s", number, error)

    def refresh(self) -> None:
        """Bring `status` up to date now, if the service answers."""
        try:
            self._watch.update()
        except FedforgetError as error:
            if not _will_pass(error):
                raise

    def flush(self, timeout: float = 60) -> None:
        """Wait for the spool to empty. What is left is sent when the next recorder starts."""
        deadline = time.monotonic() + timeout
        self.refresh()
        while self._is_sending() and not self._fault and time.monotonic() < deadline:
            time.sleep(POLL / 10)
        self._raise_any_fault()
        self.refresh()

    def close(self) -> None:
        self._closed.set()
        if self._spool:
            logger.warning(
                "%d unrecorded round(s) stay in %s", len(self._spool), self._spool.folder
            )
        if waiting := self.status.open_run:
            logger.warning(
                "The run of request %s is not finished. The next recorder resumes it.", waiting
            )

    def _raise_any_fault(self) -> None:
        if self._fault:
            raise FedforgetError(f"A round in {self._spool.folder} was refused: {self._fault}")

    def _is_sending(self) -> bool:
        return bool(self._spool) and self._watch.target.kind == "head"

    def _keep_up(self) -> None:
        while not self._closed.wait(POLL):
            try:
                self._watch.update(thorough=False)
                self._send_spooled()
            except (FedforgetError, OSError) as error:
                if not _will_pass(error):
                    self._fault = error
                    return

    def _send_spooled(self) -> None:
        """Not during a pipeline's request, whose promotion such a round would obstruct."""
        with self._lock:
            while self._is_sending():
                status, target = self._watch.update(thorough=not self.status.training_held)
                if target.kind != "head":
                    return
                if not self._spool.send_oldest(is_private=bool(status.privacy)):
                    self._adopted = None


def _patiently[Answer](call: Callable[[], Answer]) -> Answer:
    """Waits out a service that is down."""
    while True:
        try:
            return call()
        except FedforgetError as error:
            if not _will_pass(error):
                raise
            time.sleep(POLL)


def _code_of(error: Exception) -> str:
    return error.code if isinstance(error, ServiceError) else ""


def _will_pass(error: Exception) -> bool:
    if isinstance(error, ServiceError):
        return error.status >= 500 or error.code in {"training-held", "rate-limited"}
    return isinstance(error, UnreachableError)

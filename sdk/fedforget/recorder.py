"""Recording rounds in the background, through a spool on disk, while training goes on."""

import contextlib
import json
import logging
import shutil
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from fedforget.checkpoints.reading import WeightsLike
from fedforget.client.model import Model
from fedforget.client.tensors import plain_weights
from fedforget.errors import FedforgetError, ServiceError, UnreachableError
from fedforget.ml.models.weights import Weights
from fedforget.protocol.api.models import ModelOut

logger = logging.getLogger(__name__)

POLL = 0.5
OVERTAKEN = {"stale-base", "forgotten-client"}


class Recorder:
    """Call `weights_to_adopt` before each round and `record` after it; at the end, `flush`.

    A spooled round names its base only once the one before it is committed. So a round that an
    erasure overtook is refused, with all that was built on it, and none can move the head.
    """

    def __init__(self, model: Model, spool: Path) -> None:
        self.model, self._spool = model, spool / model.name
        self._spool.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.status: ModelOut = model.fetch_info()  # kept up to date in the background
        self._adopted: list[str] | None = None  # the erasures in the weights being trained
        # For the next round, if it does not follow the last. At first, as `record_round` has it.
        self._base: str | None = None if self._spooled() else model.head
        self._position = max((int(path.suffix[1:]) for path in self._spooled()), default=0)
        self._fault: Exception | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_up, name="fedforget", daemon=True).start()

    def weights_to_adopt(self) -> Weights | None:
        """The head: at the start, after a promotion, and after a round that had to be dropped."""
        self._raise_any_fault()
        if self._adopted == self.status.erasures:
            return None
        while True:  # training on would only build on weights that have to go
            try:
                self._send_spooled()
                self.status = status = self.model.fetch_info()
                weights = self.model.read_checkpoint(status.head_checkpoint_id or "")
            except FedforgetError as error:
                if not _will_pass(error):
                    raise
                time.sleep(POLL)
            else:
                self._adopted, self._base = status.erasures, status.head_checkpoint_id
                return weights

    def record(
        self,
        run: str,
        number: int,
        updates: Mapping[str, tuple[WeightsLike, float]],
        result: WeightsLike,
        *,
        lr: float | None = None,
        trust_base: bool = False,
    ) -> None:
        """Spool a round. The arguments are those of `Model.record_round`."""
        self._raise_any_fault()
        manifest, writing = self.model.info.spec.manifest, self._spool / "writing"
        shutil.rmtree(writing, ignore_errors=True)
        writing.mkdir()
        # Under secure aggregation every reply is the same sum, and says nothing of its sender.
        is_masked, first = len(updates) > 1, None
        for index, (source, _) in enumerate(updates.values()):
            weights = plain_weights(source, manifest)
            first = first or weights
            is_masked = is_masked and (weights is first or _are_equal(weights, first))
            save_file(weights, writing / f"{index}.safetensors")
        save_file(plain_weights(result, manifest), writing / "result.safetensors")
        examples = {} if is_masked else {name: count for name, (_, count) in updates.items()}
        entry: dict[str, Any] = {
            "run": run,
            "number": number,
            "base": self._base,
            "examples": examples,
        }
        entry["options"] = {"lr": lr, "trust_base": trust_base}
        (writing / "round.json").write_text(json.dumps(entry))
        self._position += 1
        writing.rename(self._spool / f"round.{self._position:09}")
        self._base = None

    def refresh(self) -> None:
        """Bring `status` up to date now, if the service answers."""
        with contextlib.suppress(UnreachableError):
            self.status = self.model.fetch_info()

    def flush(self, timeout: float = 60) -> None:
        """Wait for the spool to empty. What is left is sent when the next recorder starts."""
        deadline = time.monotonic() + timeout
        while self._spooled() and not self._fault and time.monotonic() < deadline:
            time.sleep(POLL / 10)
        self._raise_any_fault()
        self.refresh()

    def close(self) -> None:
        self._closed.set()
        if left := self._spooled():
            logger.warning("%d unrecorded round(s) stay in %s", len(left), self._spool)

    def _raise_any_fault(self) -> None:
        if self._fault:
            raise FedforgetError(f"A round in {self._spool} was refused: {self._fault}")

    def _spooled(self) -> list[Path]:
        return sorted(self._spool.glob("round.*"))

    def _keep_up(self) -> None:
        while not self._closed.wait(POLL):
            try:
                self.status = self.model.fetch_info()
                self._send_spooled()
            except (FedforgetError, OSError) as error:
                if not _will_pass(error):
                    self._fault = error
                    return

    def _send_spooled(self) -> None:
        last_result, sent = self._spool / "last-result", self._spool / "sent"
        with self._lock:
            for folder in self._spooled():
                entry = json.loads((folder / "round.json").read_text())
                base = entry["base"] or last_result.read_text()
                result = self._send(folder, entry, base) if base else ""
                if not result:
                    logger.warning("Round %d is dropped. Adopt the head.", entry["number"])
                    self._adopted = None
                last_result.write_text(result)
                shutil.rmtree(sent, ignore_errors=True)
                shutil.rmtree(folder.rename(sent))

    def _send(self, folder: Path, entry: dict[str, Any], base: str) -> str:
        """The id of its result, or nothing if it can no longer be recorded."""
        updates = {
            name: (folder / f"{index}.safetensors", examples)
            for index, (name, examples) in enumerate(entry["examples"].items())
        }
        result = folder / "result.safetensors"
        try:
            return self.model.record_round(
                entry["number"],
                updates,
                result,
                base=base,
                run=entry["run"],
                **entry.get("options", {}),
            ).result_id
        except ServiceError as error:
            if error.code not in OVERTAKEN:
                raise
            logger.warning("Round %d is not recorded: %s", entry["number"], error)
            return ""


def _are_equal(one: Weights, other: Weights) -> bool:
    return one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)


def _will_pass(error: Exception) -> bool:
    if isinstance(error, ServiceError):
        return error.status >= 500 or error.code in {"training-held", "rate-limited"}
    return isinstance(error, UnreachableError)

"""What a site's agent has sent, in a file that the site's own officer can open as a table."""

import csv
import hashlib
import os
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from fedforget.errors import FedforgetError
from fedforget.ml.federation.sites.base import Reply
from fedforget.protocol import orders

COLUMNS = ("time", "job", "order", "sent", "records", "bytes", "sha256")
SENT: dict[str, str] = {
    "bind": "keyed hashes of the ids and values of the records that a request names",
    "find": "how many records match some keyed hashes",
    "count": "counts of records, and rough counts by class",
    "measure-inputs": "the mean and deviation of each input channel",
    "train": "weights after one ordinary round",
    "local-steps": "weights after {steps} steps of training",
    "train-head": "the last layer's weights after one round",
    "gradient": "a gradient",
    "ascend": "weights after {steps} steps of ascent on the records to forget",
    "score-retained": "scores over groups of the records that stay",
    "score-forgotten": "scores over groups of the records to forget",
    "replay": "scores of how a recorded round compares with its replays",
}


def default_path(model: str, client: str) -> Path:
    folder = os.environ.get("FEDFORGET_SITE_LOGS") or Path.home() / ".fedforget" / "sent"
    return Path(folder, f"{model}.{quote(client, safe='')}.csv")


class SiteLog:
    """A line is written before its answer leaves. Nothing in it is text that a worker chose."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
        except OSError as error:
            raise FedforgetError(
                f"The log of what this site sends cannot be written: {error}. "
                "Name another file with --log, or a folder with FEDFORGET_SITE_LOGS."
            ) from error
        if not path.stat().st_size:
            self._append(COLUMNS)

    def note_answer(
        self, job: str | None, order: orders.Order, reply: Reply, tensors: bytes
    ) -> None:
        summary = reply.summary
        records = summary.census.records if summary.census else summary.examples
        digest = hashlib.sha256(tensors).hexdigest() if tensors else ""
        self._note(
            job, order, SENT[order.op].format(steps=summary.steps), records, len(tensors), digest
        )

    def note_nothing(self, job: str | None, order: orders.Order, why: str) -> None:
        self._note(job, order, f"nothing: {why}", 0, 0, "")

    def _note(self, job: str | None, order: orders.Order, *what: object) -> None:
        time = datetime.now(UTC).isoformat(timespec="seconds")
        self._append((time, quote(job or "preflight", safe="").lstrip("-"), order.op, *what))

    def _append(self, row: tuple[object, ...]) -> None:
        with self.path.open("a", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(row)

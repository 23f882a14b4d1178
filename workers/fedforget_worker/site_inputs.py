"""The files that go with a job's orders. Each is stored once, however often it is sent."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from fedforget.ml.federation.sites.base import Inputs
from fedforget.ml.models.weights import Weights
from fedforget.protocol.api.sites import MARKS_OF, pack_marks
from fedforget.protocol.orders import Order
from fedforget.protocol.scope import Selection
from fedforget_server.core.database import new_id
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.erasures.assignments import LeasedJob
from fedforget_worker.files import Files

MOST_MARKS_IN_AN_ORDER = 100  # more cost less as a file
RECENT_FILES = 8  # of weights: the audit sends the same few models again and again


class SiteInputs:
    def __init__(self, job: LeasedJob, files: Files) -> None:
        self._job, self._files = job, files
        self._marks: dict[frozenset[str], Blob] = {}
        self._recent: dict[str, Blob] = {}  # by SHA-256, the one that was used longest ago first

    def store(
        self, exchange: Iterable[tuple[Order, Inputs]]
    ) -> list[tuple[Order, dict[str, Blob]]]:
        """Each order as it travels, and its files. The exchange before this one must have ended."""
        stored: dict[int, Blob] = {}  # by id(), which the exchange keeps valid
        travelling = []
        for order, inputs in exchange:
            for weights in inputs.values():
                if id(weights) not in stored:
                    stored[id(weights)] = self._file_of(weights)
            short, marks = self._without_many_marks(order)
            travelling.append((short, {n: stored[id(w)] for n, w in inputs.items()} | marks))
        if old := list(self._recent)[: -max(RECENT_FILES, len(stored))]:
            self._job.drop_artifacts([self._recent.pop(sha256) for sha256 in old])
        return travelling

    def _file_of(self, weights: Weights) -> Blob:
        file = self._files.write(weights)
        blob = self._recent.pop(file.sha256) if file.sha256 in self._recent else self._keep(file)
        self._recent[file.sha256] = blob
        file.path.unlink(missing_ok=True)
        return blob

    def _without_many_marks(self, order: Order) -> tuple[Order, dict[str, Blob]]:
        files = {}
        for name, part in vars(order).items():
            if isinstance(part, Selection) and len(part.marks) > MOST_MARKS_IN_AN_ORDER:
                if part.marks not in self._marks:
                    packed = torch.frombuffer(pack_marks(part.marks), dtype=torch.uint8)
                    self._marks[part.marks] = self._keep(self._files.write({"marks": packed}))
                files[MARKS_OF + name] = self._marks[part.marks]
                order = replace(order, **{name: replace(part, marks=frozenset())})  # type: ignore[arg-type]
        return order, files

    def _keep(self, file: Hashed) -> Blob:
        blob = self._files.space.stage(file)
        self._job.keep_for_sites(new_id("input"), blob)
        return blob

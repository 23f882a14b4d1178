"""The files that come with a job's orders. They are kept, so that each is fetched once."""

from collections.abc import Callable, Mapping
from dataclasses import replace

from fedforget.ml.models.weights import Weights
from fedforget.protocol.api.sites import MARKS_OF, unpack_marks
from fedforget.protocol.orders import Order

MOST_FILES, MOST_BYTES = 64, 256 * 2**20  # of weights; but an order's own always stay

Fetch = Callable[[str], Weights]  # by the input's name


class FetchedInputs:
    """`hashes` has the SHA-256 of each of an order's inputs, by name."""

    def __init__(self) -> None:
        self._marks: dict[str, frozenset[str]] = {}
        self._weights: dict[str, Weights] = {}  # the one that was used longest ago first

    def with_all_marks(self, order: Order, hashes: Mapping[str, str], fetch: Fetch) -> Order:
        for name, sha256 in hashes.items():
            if name.startswith(MARKS_OF):
                if sha256 not in self._marks:
                    self._marks[sha256] = unpack_marks(fetch(name)["marks"].cpu().numpy().tobytes())
                field, marks = name.removeprefix(MARKS_OF), self._marks[sha256]
                part = getattr(order, field)
                whole = replace(part, marks=marks | part.marks if part.marks else marks)
                order = replace(order, **{field: whole})
        return order

    def weights(self, hashes: Mapping[str, str], fetch: Fetch) -> dict[str, Weights]:
        inputs = {}
        for name, sha256 in hashes.items():
            if not name.startswith(MARKS_OF):
                inputs[name] = self._weights.pop(sha256, {}) or fetch(name)
                self._weights[sha256] = inputs[name]
        while len(self._weights) > len(inputs) and self._is_over_its_limit():
            del self._weights[next(iter(self._weights))]
        return inputs

    def _is_over_its_limit(self) -> bool:
        size = sum(each.nbytes for weights in self._weights.values() for each in weights.values())
        return len(self._weights) > MOST_FILES or size > MOST_BYTES

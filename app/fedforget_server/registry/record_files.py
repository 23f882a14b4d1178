"""A file of records: `inputs` and `labels`, and perhaps the JSON lists `ids` and `subjects`.

A model that takes keywords has `inputs/KEYWORD` for each. A list is a tensor of its UTF-8 bytes or,
for up to 100 MB, text in the metadata.
"""

import json
import math
from collections import Counter, deque
from collections.abc import Iterator
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np
from pydantic import StrictInt, TypeAdapter, ValidationError

from fedforget.protocol.api.requests import RecordId
from fedforget.protocol.marks import RecordIndex
from fedforget.protocol.records import (
    RecordsError,
    check_inputs,
    for_fingerprints,
    inputs_of,
    tidy_labels,
)
from fedforget.protocol.scope import Selection
from fedforget.protocol.spec import ModelSpec, listed
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.core.storage.tensor_files import Array, TensorFile

IDS: TypeAdapter[list[str | int]] = TypeAdapter(list[RecordId | StrictInt])
ROW_NUMBERS = "ids_were_row_numbers"  # in the metadata of a file that a purge took rows from
LISTS = ("ids", "subjects")
VALUES_IN_A_BATCH = 2**17


class RecordsFile(TensorFile):
    def __init__(self, path: Path, spec: ModelSpec, subject: str = "Stored file") -> None:
        super().__init__(path, subject)
        self.spec, self._inputs = spec, list(inputs_of(spec))

    def __len__(self) -> int:
        return self.shapes["labels"][0]

    def _list(self, name: str) -> list[str] | None:
        given = self.read(name).tobytes() if name in self.shapes else self.metadata.get(name)
        try:
            return None if given is None else list(map(str, IDS.validate_json(given)))
        except ValidationError as error:
            fault = error.errors()[0]["msg"]
            raise self.refusal(
                f"{name} must be a JSON list of text or integers ({fault})"
            ) from error

    @cached_property
    def ids(self) -> list[str]:
        """Row numbers, if none were given."""
        given = self._list("ids")
        return list(map(str, range(len(self)))) if given is None else given

    @cached_property
    def subjects(self) -> list[str] | None:
        """Whose each record is."""
        return self._list("subjects")

    def check(self) -> None:
        columns = [*self._inputs, "labels"]
        if self.shapes.keys() - set(LISTS) != set(columns):
            raise self.refusal(f"expected {listed(columns)}, not {listed(list(self.shapes))}")
        counts = {self.shapes[name][:1] for name in columns}
        if len(counts) > 1 or not any(counts.pop()):
            shapes = ", ".join(f"{name} has shape {list(self.shapes[name])}" for name in columns)
            raise self.refusal(f"{shapes}; give a row in each for every record, and at least one")
        try:
            found = {name: (self.shapes[name][1:], self.dtype(name).name) for name in self._inputs}
            check_inputs(self.spec, found)
            self.check_finite(columns)
            deque(self._tidy_labels(), maxlen=0)
        except RecordsError as error:
            raise self.refusal(str(error)) from error
        for name, values in {"ids": self.ids, "subjects": self.subjects}.items():
            if values is not None and len(values) != len(self):
                raise self.refusal(f"there are {len(values)} {name} for {len(self)} records")
        if repeated := [name for name, count in Counter(self.ids).items() if count > 1]:
            raise self.refusal(
                f"these ids name more than one record: {listed(repeated)}. "
                "If they are people's numbers, give them as subjects"
            )

    @property
    def had_row_numbers(self) -> bool:
        return ROW_NUMBERS in self.metadata

    def index(self, id_key: str) -> RecordIndex:
        def read() -> Iterator[Array]:
            return (for_fingerprints(columns) for columns in self._batches(self._inputs))

        return RecordIndex(
            id_key, self.ids, read, subjects=self.subjects, were_row_numbers=self.had_row_numbers
        )

    def _batches(self, names: list[str]) -> Iterator[list[Array]]:
        """The same few records of each of these tensors."""
        widest = max(math.prod(self.shapes[name][1:]) for name in names)
        size = max(VALUES_IN_A_BATCH // max(widest, 1), 1)
        for start in range(0, len(self), size):
            yield [self.read_rows(name, start, min(start + size, len(self))) for name in names]

    def _tidy_labels(self) -> Iterator[Array]:
        shape = self.shapes[self._inputs[0]][1:]
        return (tidy_labels(self.spec, labels, shape) for [labels] in self._batches(["labels"]))

    def selected(self, selection: Selection, index: RecordIndex) -> Array:
        chosen = np.full(len(self), selection.everything)
        if selection.classes:
            chosen |= np.isin(np.concatenate(list(self._tidy_labels())), list(selection.classes))
        chosen[index.rows(selection.marks)] = True
        return chosen

    def write_rows(self, rows: Array, path: Path, index: RecordIndex) -> Hashed:
        """In flat memory. Each record keeps its id, even one that was a row number."""
        lists = {
            name: np.frombuffer(json.dumps(list(compress(values, rows))).encode(), np.uint8)
            for name, values in {"ids": self.ids, "subjects": self.subjects}.items()
            if values
        }

        def chunks(name: str) -> Iterator[Array]:
            if name in lists:
                yield lists[name]
                return
            start = 0
            for [batch] in self._batches([name]):
                yield batch[rows[start : start + len(batch)]].reshape(-1)
                start += len(batch)

        count = int(rows.sum())
        layout = {
            n: (self.dtype(n), (count, *self.shapes[n][1:])) for n in [*self._inputs, "labels"]
        }
        metadata = {ROW_NUMBERS: ""} if index.has_row_numbers else None
        return tensor_files.write_chunks(
            {**layout, **tensor_files.layout_of(lists)}, chunks, path, metadata
        )

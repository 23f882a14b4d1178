"""A file of records: the tensors `inputs` and `labels`, and perhaps a JSON list `ids`.

The list is a tensor of its UTF-8 bytes or, for up to 100 MB, text in the metadata.
"""

import json
import math
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import StrictInt, TypeAdapter, ValidationError

from fedforget.protocol.api.requests import RecordId
from fedforget.protocol.marks import RecordIndex
from fedforget.protocol.scope import Selection
from fedforget.protocol.spec import ModelSpec, listed
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.core.storage.tensor_files import Array, TensorFile

IDS: TypeAdapter[list[str | int]] = TypeAdapter(list[RecordId | StrictInt])
ROW_NUMBERS = "ids_were_row_numbers"  # in the metadata of a file that a purge took rows from


class RecordsFile(TensorFile):
    def __len__(self) -> int:
        return self.shapes["labels"][0]

    @cached_property
    def ids(self) -> list[str]:
        """Row numbers, if none were given."""
        given = self.read("ids").tobytes() if "ids" in self.shapes else self.metadata.get("ids")
        try:
            return list(map(str, range(len(self)) if given is None else IDS.validate_json(given)))
        except ValidationError as error:
            fault = error.errors()[0]["msg"]
            raise self.refusal(f"ids must be a JSON list of text or integers ({fault})") from error

    def check(self, spec: ModelSpec) -> None:
        if self.shapes.keys() - {"ids"} != {"inputs", "labels"}:
            raise self.refusal(f'expected "inputs" and "labels", not {listed(list(self.shapes))}')
        inputs, labels = self.shapes["inputs"], self.shapes["labels"]
        if inputs[1:] != spec.input_shape:
            raise self.refusal(
                f"inputs has shape {list(inputs)}, but the model takes records "
                f"of shape {list(spec.input_shape)}"
            )
        if labels != inputs[:1] or not len(self):
            raise self.refusal(
                f"labels has shape {list(labels)} for {inputs[0]} records; "
                "give one class index a record, for at least one record"
            )
        if ("float" in self.dtype("inputs").name) != ("float" in spec.input_dtype):
            raise self.refusal(
                f"inputs has type {self.dtype('inputs')}, but the model takes {spec.input_dtype}; "
                "send them scaled as in training"
            )
        self.check_finite()
        if strays := np.setdiff1d(self.read("labels"), np.arange(spec.num_classes)).tolist():
            raise self.refusal(
                f"labels holds {listed(strays)}, but the classes are 0 to {spec.num_classes - 1}"
            )
        if len(self.ids) != len(self):
            raise self.refusal(f"there are {len(self.ids)} ids for {len(self)} records")
        if repeated := [name for name, count in Counter(self.ids).items() if count > 1]:
            raise self.refusal(f"these ids name more than one record: {listed(repeated)}")

    @property
    def had_row_numbers(self) -> bool:
        return ROW_NUMBERS in self.metadata

    def index(self, id_key: str) -> RecordIndex:
        return RecordIndex(id_key, self.ids, self.batches, were_row_numbers=self.had_row_numbers)

    def batches(self, name: str = "inputs") -> Iterator[Array]:
        """Whole records, a few at a time."""
        shape = self.shapes[name][1:]
        size, left = math.prod(shape), np.empty(0, self.dtype(name))
        for chunk in self.chunks(name):
            values = np.concatenate([left, chunk])
            whole = len(values) - len(values) % size
            left = values[whole:]
            yield values[:whole].reshape(-1, *shape)

    def selected(self, selection: Selection, index: RecordIndex) -> Array:
        chosen = np.isin(self.read("labels"), list(selection.classes)) | selection.everything
        chosen[index.rows(selection.marks)] = True
        return chosen

    def write_rows(self, rows: Array, path: Path, index: RecordIndex) -> Hashed:
        """In flat memory. Each record keeps its id, even one that was a row number."""

        ids = [name for name, kept in zip(self.ids, rows, strict=True) if kept]
        listing = np.frombuffer(json.dumps(ids).encode(), np.uint8)

        def chunks(name: str) -> Iterator[Array]:
            if name == "ids":
                yield listing
                return
            start = 0
            for batch in self.batches(name):
                yield batch[rows[start : start + len(batch)]].reshape(-1)
                start += len(batch)

        layout = {n: (self.dtype(n), (len(ids), *self.shapes[n][1:])) for n in ("inputs", "labels")}
        layout["ids"] = listing.dtype, listing.shape
        metadata = {ROW_NUMBERS: ""} if index.has_row_numbers else None
        return tensor_files.write_chunks(layout, chunks, path, metadata)

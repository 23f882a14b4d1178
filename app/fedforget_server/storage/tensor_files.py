"""Reading and checking safetensors files with NumPy."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedforget_server.problems import InvalidError

Array = NDArray[Any]
Arrays = dict[str, Array]

DTYPES: dict[str, np.dtype[Any]] = {
    code: np.dtype(kind)
    for code, kind in {
        "F64": "float64",
        "F32": "float32",
        "F16": "float16",
        "BF16": ml_dtypes.bfloat16,
        "I64": "int64",
        "I32": "int32",
        "I16": "int16",
        "I8": "int8",
        "U8": "uint8",
        "BOOL": "bool",
    }.items()
}
PICKLE_SIGNATURES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
VALUES_PER_CHUNK = 2**20


def invalid(cause: str) -> InvalidError:
    return InvalidError("invalid-tensors", f"{cause}. Nothing was stored.")


class TensorFile:
    """Reads by offset, where the library maps the file: checking one takes flat memory."""

    def __init__(self, path: Path, subject: str = "Stored file") -> None:
        self.path, self.subject = path, subject
        with path.open("rb") as file:
            start = file.read(8)
            try:
                with safe_open(path, "numpy"):  # checks the header against the file's length
                    pass
            except SafetensorError as error:
                raise self.refusal(
                    "this is a pickle or a zip archive, which the server never opens. "
                    "Send safetensors"
                    if start.startswith(PICKLE_SIGNATURES)
                    else f"this is not a whole safetensors file, and may be cut off ({error})"
                ) from error
            length = int.from_bytes(start, "little")
            self._header: dict[str, Any] = json.loads(file.read(length))
        self._data_start = 8 + length
        self.metadata: dict[str, str] = self._header.pop("__metadata__", None) or {}
        self.shapes: dict[str, tuple[int, ...]] = {
            name: tuple(entry["shape"]) for name, entry in self._header.items()
        }
        for name, entry in self._header.items():
            if entry["dtype"] not in DTYPES:
                raise self.refusal(f"{name} has type {entry['dtype']}, which is not supported")

    def refusal(self, cause: str) -> InvalidError:
        return invalid(f"{self.subject}: {cause}")

    def dtype(self, name: str) -> np.dtype[Any]:
        return DTYPES[self._header[name]["dtype"]]

    def read(self, name: str) -> Array:
        return self._values(name, 0, math.prod(self.shapes[name])).reshape(self.shapes[name])

    def read_all(self) -> Arrays:
        return {name: self.read(name) for name in self.shapes}

    def chunks(self, name: str) -> Iterator[Array]:
        count = math.prod(self.shapes[name])
        for first in range(0, count, VALUES_PER_CHUNK):
            yield self._values(name, first, min(VALUES_PER_CHUNK, count - first))

    def check_finite(self) -> None:
        for name in self.shapes:
            if not all(np.isfinite(chunk).all() for chunk in self.chunks(name)):
                raise self.refusal(f"{name} holds NaN or infinity")

    def _values(self, name: str, first: int, count: int) -> Array:
        dtype = self.dtype(name)
        start = self._data_start + self._header[name]["data_offsets"][0] + first * dtype.itemsize
        return np.fromfile(self.path, dtype, count, offset=start)


def write(arrays: Mapping[str, Array], path: Path, metadata: dict[str, str] | None = None) -> Path:
    # Arithmetic turns a 0-d array into a scalar. And `save_file` would hide a full disk's errno.
    path.write_bytes(save({name: np.asarray(array) for name, array in arrays.items()}, metadata))
    return path

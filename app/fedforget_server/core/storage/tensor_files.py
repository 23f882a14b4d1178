"""Reading, checking and writing safetensors files with NumPy."""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fedforget_server.core.problems import InvalidError
from fedforget_server.core.storage.hashed import Hashed, write_hashed

Array = NDArray[Any]
Arrays = dict[str, Array]
Layout = Mapping[str, tuple[np.dtype[Any], tuple[int, ...]]]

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
CODES = {dtype: code for code, dtype in DTYPES.items()}
PICKLE_SIGNATURES = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
VALUES_PER_CHUNK = 2**17  # small enough to stay in the cache while it is worked on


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
        shape, start = self.shapes[name], self._start_of(name)
        return np.fromfile(self.path, self.dtype(name), math.prod(shape), offset=start).reshape(
            shape
        )

    def read_rows(self, name: str, start: int, stop: int) -> Array:
        dtype, shape = self.dtype(name), self.shapes[name][1:]
        offset = self._start_of(name) + start * math.prod(shape) * dtype.itemsize
        values = np.fromfile(self.path, dtype, (stop - start) * math.prod(shape), offset=offset)
        return values.reshape(stop - start, *shape)

    def values_at(self, name: str, places: Array) -> Array:
        """Of the flat tensor, without reading the rest."""
        count = math.prod(self.shapes[name])
        mapped = np.memmap(self.path, self.dtype(name), "r", self._start_of(name), count)
        return np.asarray(mapped[places], np.float64)

    def chunks(self, name: str) -> Iterator[Array]:
        """Flat, and cut as `pieces` cuts. Each is overwritten by the next."""
        count = math.prod(self.shapes[name])
        buffer = np.empty(min(count, VALUES_PER_CHUNK), self.dtype(name))
        with self.path.open("rb") as file:
            file.seek(self._start_of(name))
            for first in range(0, count, VALUES_PER_CHUNK):
                chunk = buffer[: count - first]
                file.readinto(chunk.view(np.uint8).data)
                yield chunk

    def check_finite(self, names: Iterable[str]) -> None:
        for name in names:
            if not all(np.isfinite(chunk).all() for chunk in self.chunks(name)):
                raise self.refusal(f"{name} holds NaN or infinity")

    def _start_of(self, name: str) -> int:
        return self._data_start + int(self._header[name]["data_offsets"][0])


def pieces(array: Array) -> list[Array]:
    """Views of a contiguous array."""
    flat = array.reshape(-1)
    return [
        flat[first : first + VALUES_PER_CHUNK] for first in range(0, len(flat), VALUES_PER_CHUNK)
    ]


def layout_of(arrays: Mapping[str, Array]) -> Layout:
    return {name: (array.dtype, array.shape) for name, array in arrays.items()}


def write(
    arrays: Mapping[str, Array], path: Path, metadata: dict[str, str] | None = None
) -> Hashed:
    return write_chunks(layout_of(arrays), lambda name: pieces(arrays[name]), path, metadata)


def in_file_order(layout: Layout) -> list[str]:
    """Wider types first, which keeps each aligned."""
    return sorted(layout, key=lambda name: (-layout[name][0].itemsize, name))


def header_of(layout: Layout, metadata: dict[str, str] | None = None) -> bytes:
    """For tensors that follow in this order."""
    header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name, (dtype, shape) in layout.items():
        start, end = end, end + dtype.itemsize * math.prod(shape)
        header[name] = {"dtype": CODES[dtype], "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def write_chunks(
    layout: Layout,
    chunks_of: Callable[[str], Iterable[Array]],
    path: Path,
    metadata: dict[str, str] | None = None,
) -> Hashed:
    """In flat memory, and hashed on the way. The library needs every tensor in memory at once."""
    names = in_file_order(layout)
    values = (chunk.view(np.uint8).data for name in names for chunk in chunks_of(name))
    return write_hashed(path, chain([header_of({n: layout[n] for n in names}, metadata)], values))

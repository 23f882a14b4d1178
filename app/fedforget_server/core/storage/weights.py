"""Holding uploaded weights to a model's manifest."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from fedforget.protocol.spec import Manifest, TensorSpec, mismatch
from fedforget_server.core.problems import InvalidError
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.core.storage.tensor_files import Array, Arrays, TensorFile, invalid

HEADER_ALLOWANCE = 2**20


def largest_upload(manifest: Manifest) -> int:
    """Every value as a float64, which is how some aggregators return them."""
    return HEADER_ALLOWANCE + sum(8 * math.prod(s.shape) + len(s.name) + 256 for s in manifest)


class WeightsFile:
    """A file with a model's exchanged tensors, in whatever types. It may have the others too."""

    def __init__(self, path: Path, manifest: Manifest, subject: str = "Stored file") -> None:
        self.file = TensorFile(path, subject)
        self.manifest = tuple(spec for spec in manifest if spec.role == "trained")
        self.stored_once = [s for s in manifest if s.role != "trained" and self._has(s)]
        self._is_whole_model = len(self.manifest) == len(manifest)
        alone = (replace(spec, tied_to=None) for spec in self.stored_once)
        if fault := mismatch((*self.manifest, *alone), self.file.shapes):
            raise self.file.refusal(fault)
        self._stored_as = {s.tied_to or s.name: s.name for s in manifest if self._has(s)}

    def _has(self, spec: TensorSpec) -> bool:
        return spec.name in self.file.shapes

    def check_values(self) -> None:
        self._check_finite()
        self._check_ties_and_types()

    def _check_finite(self) -> None:
        self.file.check_finite(spec.name for spec in self.manifest if self._has(spec))

    def _check_ties_and_types(self) -> None:
        for spec in filter(self._has, self.manifest):
            twin = self._stored_as[spec.tied_to or spec.name]
            if twin != spec.name and not all(
                map(
                    np.array_equal,
                    self.file.chunks(twin),
                    self.file.chunks(spec.name),
                    strict=True,
                )
            ):
                self._check_finite()  # NaN differs from itself, and is the better reason
                raise self.file.refusal(f"{spec.name} is tied to {twin}, but their values differ")
            if spec.kind != "counter" and self.file.dtype(spec.name).kind in "iub":
                raise self.file.refusal(f"{spec.name} holds integers, not {spec.dtype} values")

    @property
    def is_as_registered(self) -> bool:
        return (
            self._is_whole_model
            and not self.file.metadata
            and all(
                self._has(spec) and self.file.dtype(spec.name) == spec.dtype
                for spec in self.manifest
            )
        )

    def chunks(self, name: str) -> Iterator[Array]:
        return self.file.chunks(self._stored_as[name])

    def for_arithmetic(self) -> Arrays:
        """Each tensor once."""
        return {
            spec.name: self.file.read(self._stored_as[spec.name]).astype(_working(spec), copy=False)
            for spec in self.manifest
            if spec.tied_to is None
        }

    def write_delta(self, base: WeightsFile | None, path: Path) -> Hashed:
        """These values less those of `base`, in float32, each tensor once. It checks them too."""
        self._check_ties_and_types()
        specs = {spec.name: spec for spec in self.manifest if spec.tied_to is None}

        def chunks(name: str) -> Iterator[Array]:
            starts, working = base and base.chunks(name), _working(specs[name])
            for chunk in self.chunks(name):
                delta = chunk.astype(working, copy=False)
                if starts:
                    delta -= next(starts).astype(working, copy=False)
                yield _cast(delta, "float32", name)

        layout = {name: (np.dtype("float32"), spec.shape) for name, spec in specs.items()}
        try:
            with np.errstate(over="ignore", invalid="ignore"):
                return tensor_files.write_chunks(layout, chunks, path)
        except InvalidError:
            self._check_finite()
            raise


def _working(spec: TensorSpec) -> str:
    """Floats in at least single precision, counters in double."""
    return "float64" if spec.kind == "counter" or spec.dtype == "float64" else "float32"


def write_as_registered(
    chunks_of: Callable[[str], Iterable[Array]], manifest: Manifest, path: Path
) -> Hashed:
    """All the names of the exchanged tensors, in their registered types."""
    specs = {spec.name: spec for spec in manifest if spec.role == "trained"}

    def chunks(name: str) -> Iterator[Array]:
        spec = specs[name]
        for chunk in chunks_of(spec.tied_to or name):
            is_rounded = spec.kind == "counter" and chunk.dtype.kind not in "iub"
            yield _cast(np.rint(chunk) if is_rounded else chunk, spec.dtype, name)

    return tensor_files.write_chunks(layout_of(specs.values()), chunks, path)


def layout_of(specs: Iterable[TensorSpec]) -> tensor_files.Layout:
    return {spec.name: (np.dtype(spec.dtype), spec.shape) for spec in specs}


def _cast(array: Array, dtype: str, name: str) -> Array:
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    if not np.isfinite(cast).all():
        raise invalid(f"{name} holds values too large for {dtype}")
    return cast

"""Holding uploaded weights to a model's manifest."""

import math
from pathlib import Path

import numpy as np

from fedforget.protocol.spec import Manifest, TensorSpec, mismatch
from fedforget_server.storage.tensor_files import Array, Arrays, TensorFile, invalid

HEADER_ALLOWANCE = 2**20


def largest_upload(manifest: Manifest) -> int:
    """Every value as a float64, which is how some aggregators return them."""
    return HEADER_ALLOWANCE + sum(8 * math.prod(s.shape) + len(s.name) + 256 for s in manifest)


class WeightsFile:
    """A file with a model's tensors, in whatever types."""

    def __init__(self, path: Path, manifest: Manifest, subject: str = "Stored file") -> None:
        self.file, self.manifest = TensorFile(path, subject), manifest
        if fault := mismatch(manifest, self.file.shapes):
            raise self.file.refusal(fault)
        self._stored_as = {s.tied_to or s.name: s.name for s in manifest if self._has(s)}

    def _has(self, spec: TensorSpec) -> bool:
        return spec.name in self.file.shapes

    def check_values(self) -> None:
        self.file.check_finite()
        for spec in filter(self._has, self.manifest):
            twin = self._stored_as[spec.tied_to or spec.name]
            if twin != spec.name and (self.file.read(twin) != self.file.read(spec.name)).any():
                raise self.file.refusal(f"{spec.name} is tied to {twin}, but their values differ")
            if spec.kind != "counter" and "float" not in self.file.dtype(spec.name).name:
                raise self.file.refusal(f"{spec.name} holds integers, not {spec.dtype} values")

    @property
    def is_as_registered(self) -> bool:
        return not self.file.metadata and all(
            self._has(spec) and self.file.dtype(spec.name).name == spec.dtype
            for spec in self.manifest
        )

    def for_arithmetic(self) -> Arrays:
        """Each tensor once: floats in at least single precision, counters in double."""
        return {
            spec.name: _cast(
                self.file.read(self._stored_as[spec.name]),
                "float64" if spec.kind == "counter" or spec.dtype == "float64" else "float32",
                spec.name,
            )
            for spec in self.manifest
            if spec.tied_to is None
        }


def as_registered(arrays: Arrays, manifest: Manifest) -> Arrays:
    """All the model's names, in their registered types."""
    converted = {}
    for spec in manifest:
        array = arrays[spec.tied_to or spec.name]
        rounded = np.rint(array) if spec.kind == "counter" else array
        converted[spec.name] = _cast(rounded, spec.dtype, spec.name)
    return converted


def difference(weights: Arrays, base: Arrays) -> Arrays:
    with np.errstate(over="ignore"):
        return {name: _cast(weights[name] - base[name], "float32", name) for name in base}


def _cast(array: Array, dtype: str, name: str) -> Array:
    with np.errstate(over="ignore"):
        cast = array.astype(dtype, copy=False)
    if not np.isfinite(cast).all():
        raise invalid(f"{name} holds values too large for {dtype}")
    return cast

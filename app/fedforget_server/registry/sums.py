"""Running sums. A file holds Σ |Δ| for each parameter, in float32: a client's, or everyone's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedforget.protocol.spec import Manifest, parameter_names
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.core.storage.tensor_files import Array, Arrays, TensorFile, pieces


def zeros(manifest: Manifest) -> Arrays:
    names = set(parameter_names(manifest))
    return {spec.name: np.zeros(spec.shape, np.float32) for spec in manifest if spec.name in names}


def add_stored(space: Workspace, blob: Blob | None, sums: Arrays) -> Arrays:
    if blob:
        with space.open(blob) as path:
            add_file(TensorFile(path), sums)
    return sums


def add_file(file: TensorFile, sums: Arrays, share: float = 1) -> None:
    for name, array in sums.items():
        for piece, more in zip(pieces(array), file.chunks(name), strict=True):
            piece += more if share == 1 else more * np.float32(share)


def fold(delta: TensorFile, earlier: TensorFile | None, totals: Arrays, path: Path) -> Hashed:
    """Add one update to `totals`, and write its client's new sums."""

    def chunks(name: str) -> Iterator[Array]:
        before = earlier.chunks(name) if earlier else None
        for total, step in zip(pieces(totals[name]), delta.chunks(name), strict=True):
            total += np.abs(step, out=step)
            yield np.add(step, next(before), out=step) if before else step

    return tensor_files.write_chunks(tensor_files.layout_of(totals), chunks, path)

"""The arithmetic of running sums, and their file format.

A file holds `signed/NAME`, which is Σ (n/N)·Δ, and `absolute/NAME`, which is Σ |Δ|, in float32 for
each parameter. A client's sums and the totals over clients have the same form.
"""

from collections.abc import Sequence

import numpy as np

from fedforget_server.storage import tensor_files
from fedforget_server.storage.blobs import Blob, Workspace
from fedforget_server.storage.tensor_files import Arrays, TensorFile

SIGNED, ABSOLUTE = "signed/", "absolute/"


def of_update(delta: Arrays, share: float, parameters: Sequence[str]) -> Arrays:
    return {
        **{SIGNED + name: delta[name] * np.float32(share) for name in parameters},
        **{ABSOLUTE + name: np.abs(delta[name]) for name in parameters},
    }


def add_into(sums: Arrays, more: Arrays) -> Arrays:
    for name, array in more.items():
        if name in sums:
            sums[name] += array
        else:
            sums[name] = array.copy()
    return sums


def read(space: Workspace, blob: Blob | None) -> Arrays:
    if blob is None:
        return {}
    with space.open(blob) as path:
        return TensorFile(path).read_all()


def stage(space: Workspace, arrays: Arrays) -> Blob:
    return space.stage(tensor_files.write(arrays, space.new_file()))

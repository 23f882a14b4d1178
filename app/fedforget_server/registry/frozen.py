"""Frozen and personal tensors, which are stored once, and joined to a checkpoint as it is sent.

A checkpoint's size and SHA-256 are those of the joined file. These tensors come first in it, so
that hashing them once serves every checkpoint.
"""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedforget.protocol.spec import Manifest, listed
from fedforget_server.core.problems import NotFoundError
from fedforget_server.core.storage import tensor_files
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.core.storage.hashed import Hashed
from fedforget_server.core.storage.joined import Joined, Span
from fedforget_server.core.storage.stores import Store
from fedforget_server.core.storage.tensor_files import Array, TensorFile
from fedforget_server.core.storage.weights import WeightsFile, layout_of
from fedforget_server.registry.tables.models import Model

ROUNDING = {"float16": 2**-8, "bfloat16": 2**-5}  # relative: what averaging equal values can do
FLOAT32_ROUNDING = 1e-5

# Up to the end of each model's frozen tensors, by their object's key.
_hashed_so_far: dict[str, hashlib._Hash] = {}


def file_of(model: Model) -> Blob:
    if model.frozen is None:
        raise NotFoundError("no-frozen-tensors", f'Model "{model.name}" has no frozen tensor.')
    return model.frozen


def write(space: Workspace, model: Model, registered: WeightsFile) -> Hashed:
    """Each tensor once. A mask may hold infinity."""
    owners = {spec.name: spec for spec in model.spec.stored_once if not spec.tied_to}
    stored_as = {spec.tied_to or spec.name: spec.name for spec in registered.stored_once}
    if missing := [name for name in owners if name not in stored_as]:
        raise registered.file.refusal(f"the first checkpoint needs {listed(missing)} too")

    def chunks(name: str) -> Iterator[Array]:
        for chunk in registered.file.chunks(stored_as[name]):
            if np.isnan(chunk).any():
                raise registered.file.refusal(f"{name} holds NaN")
            yield chunk.astype(owners[name].dtype, copy=False)

    return tensor_files.write_chunks(layout_of(owners.values()), chunks, space.new_file())


def check_unchanged(space: Workspace, model: Model, given: WeightsFile, *, is_delta: bool) -> None:
    """Personal tensors in an upload are dropped unread."""
    if not (frozen := [spec for spec in given.stored_once if spec.role == "frozen"]):
        return
    with space.open(file_of(model)) as path:
        stored = TensorFile(path)
        for spec in frozen:
            rounding = ROUNDING.get(given.file.dtype(spec.name).name, FLOAT32_ROUNDING)
            pairs = zip(
                given.file.chunks(spec.name), stored.chunks(spec.tied_to or spec.name), strict=True
            )
            for values, registered in (
                (a.astype(np.float32), b.astype(np.float32)) for a, b in pairs
            ):
                reached = registered + np.nan_to_num(values) if is_delta else values
                if not np.allclose(reached, registered, rounding, atol=1e-30):
                    raise given.file.refusal(
                        f"{spec.name} has changed, but was frozen (requires_grad=False) when the "
                        "model was registered. To train it, register the model again"
                    )


def _spans(blob: Blob, stored: Manifest) -> dict[str, Span]:
    """Where each tensor lies, in a file that the service wrote."""
    layout = layout_of(stored)
    sizes = {
        n: layout[n][0].itemsize * math.prod(layout[n][1])
        for n in tensor_files.in_file_order(layout)
    }
    spans, at = {}, blob.size - sum(sizes.values())
    for name, size in sizes.items():
        spans[name], at = Span(blob.key, at, size), at + size
    return spans


def _in_one_read(spans: list[Span]) -> tuple[Span, ...]:
    joined = spans[:1]
    for span in spans[1:]:
        last = joined[-1]
        if span.start == last.start + last.length:
            joined[-1] = replace(last, length=last.length + span.length)
        else:
            joined.append(span)
    return tuple(joined)


def _parts(model: Model, exchanged: Blob) -> tuple[bytes, tuple[Span, ...], tuple[Span, ...]]:
    spec = model.spec
    specs, layout = {each.name: each for each in spec.manifest}, layout_of(spec.manifest)
    once = _spans(file_of(model), tuple(each for each in spec.stored_once if not each.tied_to))
    first, last = (
        tensor_files.in_file_order(layout_of(spec.stored_once)),
        _spans(exchanged, spec.exchanged),
    )
    return (
        tensor_files.header_of({name: layout[name] for name in [*first, *last]}),
        _in_one_read([once[specs[name].tied_to or name] for name in first]),
        _in_one_read(list(last.values())),
    )


def joined(model: Model, exchanged: Blob, sha256: str) -> Joined:
    if model.frozen is None:
        return Joined.of(exchanged)
    header, first, last = _parts(model, exchanged)
    return Joined(header, first + last, sha256)


def _hashed(digest: hashlib._Hash, store: Store, file: Joined) -> hashlib._Hash:
    for chunk in file.read(store, 0, file.size):
        digest.update(chunk)
    return digest


def whole(store: Store, model: Model, exchanged: Blob) -> Joined:
    """It reads the objects, so call it outside the write lock."""
    if model.frozen is None:
        return Joined.of(exchanged)
    header, first, last = _parts(model, exchanged)
    if (key := file_of(model).key) not in _hashed_so_far:
        _hashed_so_far[key] = _hashed(hashlib.sha256(), store, Joined(header, first))
    digest = _hashed(_hashed_so_far[key].copy(), store, Joined(b"", last))
    return Joined(header, first + last, digest.hexdigest())

"""Catching a round that was trained from the weights which a promotion replaced.

Those weights are purged, so what is kept is only the *way back*: for a few of the values that the
erasure changed most, on which side the old one lay; and sums over groups of the old ones. An honest
update goes its own way from its base. One from the old weights has gone most of the way back.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedforget.protocol.spec import Manifest, parameter_names
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.core.storage.tensor_files import Array, TensorFile
from fedforget_server.core.storage.weights import WeightsFile

MOST_VALUES, MOST_SHARE = 256, 1 / 4  # so few that the signs and sums rebuild nothing
MOST_SUMS = 64  # each of two values or more
LEAST_CHANGE = 0.05  # of the largest. Rounding or one later round would turn a smaller one
PROMOTIONS_REMEMBERED = 8
MOST_OF_THE_WAY = 0.75
# A large update goes part of any way by chance. Its cosine with this one has to be this many
# standard errors; or, where the sums are few, the second figure.
AGREEMENT, AGREEMENT_OF_FEW = 5, 0.9
# Once honest rounds have led this near, as a share of the first distance, any step might get there.
TOO_NEAR = 0.2

# "signs" has each tensor's places and their signs. "sums" has a row for each of the replaced
# checkpoints, and "distances" how far each lay from the promoted one.
WayBack = dict[str, Any]


@dataclass(frozen=True)
class _Change:
    size: float
    name: str
    place: int


def way_back(
    space: Workspace, manifest: Manifest, new: Blob, replaced: Sequence[Blob]
) -> WayBack | None:
    """The places are those of the first replaced checkpoint that differs."""
    with ExitStack() as files:
        now, *olds = (
            WeightsFile(files.enter_context(space.open(blob)), manifest)
            for blob in [new, *replaced]
        )
        signs = next(filter(None, (_signs(manifest, now, old) for old in olds)), None)
        if signs is None:
            return None
        here, *there = (_sums(signs, each.file) for each in [now, *olds])
    return {
        "signs": signs,
        "sums": [sums.tolist() for sums in there],
        "distances": [float(np.linalg.norm(sums - here)) for sums in there],
    }


def _signs(manifest: Manifest, new: WeightsFile, old: WeightsFile) -> dict[str, list[list[int]]]:
    names = parameter_names(manifest)
    values = sum(math.prod(spec.shape) for spec in manifest if spec.name in names)
    most = min(MOST_VALUES, math.ceil(MOST_SHARE * values))
    largest: list[_Change] = []
    for name in names:
        start = 0
        for now, before in zip(new.chunks(name), old.chunks(name), strict=True):
            floor = abs(largest[-1].size) if len(largest) == most else 0
            change = before.astype(np.float32) - now.astype(np.float32)
            largest += _largest(change, floor, most, name, start)
            largest = sorted(largest, key=lambda each: -abs(each.size))[:most]
            start += len(change)
    signs: dict[str, list[list[int]]] = {}
    for each in largest:
        if abs(each.size) >= LEAST_CHANGE * abs(largest[0].size):
            signs.setdefault(each.name, []).append([each.place, 1 if each.size > 0 else -1])
    return signs


def _largest(change: Array, floor: float, most: int, name: str, start: int) -> Iterator[_Change]:
    places = np.flatnonzero(np.abs(change) > floor)
    if len(places) > most:
        places = places[np.argpartition(-np.abs(change[places]), most)[:most]]
    return (_Change(float(change[at]), name, start + int(at)) for at in places)


def _sums(signs: dict[str, list[list[int]]], file: TensorFile) -> Array:
    columns = {name: np.array(signs[name]).T for name in sorted(signs)}
    values = np.concatenate([sign * file.values_at(n, at) for n, (at, sign) in columns.items()])
    return np.bincount(np.arange(len(values)) % min(MOST_SUMS, max(len(values) // 2, 1)), values)


def check(
    ways: list[WayBack],
    subject: str,
    moved: TensorFile,
    base: Callable[[], TensorFile],
    *,
    is_delta: bool,
) -> None:
    """`base` is fetched only where it is needed."""
    for way in ways:
        start = _sums(way["signs"], base())
        step = _sums(way["signs"], moved) - (0 if is_delta else start)
        needed = min(AGREEMENT / math.sqrt(len(step)), AGREEMENT_OF_FEW)
        for old, first_distance in zip(way["sums"], way["distances"], strict=True):
            back = np.array(old) - start
            distance = float(np.linalg.norm(back))
            if distance <= TOO_NEAR * first_distance or not first_distance:
                continue
            along = float(step @ back) / distance
            if along > MOST_OF_THE_WAY * distance and along >= needed * np.linalg.norm(step):
                raise ConflictError(
                    "wrong-base",
                    f"{subject} lies nearer the weights that an erasure replaced than the base "
                    "that it names, so it would bring the erased data back. Load the head "
                    "(`model.download_head`), and train on from that. If it really was trained "
                    "from the head, send it with trust_base. Nothing was stored.",
                )

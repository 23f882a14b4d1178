"""Catching a round that was trained from the weights which a promotion replaced.

Those weights are purged, so what is kept is only the *way back*: for a few of the values that the
erasure changed most, on which side the old one lay; and their mean distance. An honest update
starts at its base and goes its own way. One from the old weights has gone most of the way back.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from fedforget.protocol.spec import Manifest, parameter_names
from fedforget_server.core.problems import ConflictError
from fedforget_server.core.storage.blobs import Blob, Workspace
from fedforget_server.core.storage.tensor_files import Array, TensorFile
from fedforget_server.core.storage.weights import WeightsFile

MOST_VALUES, MOST_SHARE = 256, 1 / 4  # so few that the signs rebuild nothing
LEAST_CHANGE = 0.05  # of the largest. Rounding or one later round would turn a smaller one
PROMOTIONS_REMEMBERED = 8
MOST_OF_THE_WAY = 0.75
# A large update goes part of any way by chance. This one's steps have to agree with the signs, by
# this many standard errors; or, where the values are few, by this share of the most that they can.
AGREEMENT, AGREEMENT_OF_FEW = 4, 0.8

# "signs" has each tensor's places and their signs. Along those, "origin" is the mean of the new
# weights, and "distance" how much further the old ones lay.
WayBack = dict[str, Any]


@dataclass(frozen=True)
class _Change:
    size: float
    now: float
    name: str
    place: int


def way_back(space: Workspace, manifest: Manifest, new: Blob, old: Blob) -> WayBack | None:
    names = parameter_names(manifest)
    values = sum(math.prod(spec.shape) for spec in manifest if spec.name in names)
    most = min(MOST_VALUES, math.ceil(MOST_SHARE * values))
    with space.open(new) as new_path, space.open(old) as old_path:
        files = WeightsFile(new_path, manifest), WeightsFile(old_path, manifest)
        largest: list[_Change] = []
        for name in names:
            start = 0
            for now, before in zip(*(file.chunks(name) for file in files), strict=True):
                floor = abs(largest[-1].size) if len(largest) == most else 0
                change = before.astype(np.float32) - now.astype(np.float32)
                largest += _largest(change, now, floor, most, name, start)
                largest = sorted(largest, key=lambda each: -abs(each.size))[:most]
                start += len(change)
    if not largest:
        return None
    largest = [each for each in largest if abs(each.size) >= LEAST_CHANGE * abs(largest[0].size)]
    signs: dict[str, list[list[int]]] = {}
    for each in largest:
        signs.setdefault(each.name, []).append([each.place, 1 if each.size > 0 else -1])
    return {
        "distance": fmean(abs(each.size) for each in largest),
        "origin": fmean(each.now if each.size > 0 else -each.now for each in largest),
        "signs": signs,
    }


def _largest(
    change: Array, now: Array, floor: float, most: int, name: str, start: int
) -> Iterator[_Change]:
    places = np.flatnonzero(np.abs(change) > floor)
    if len(places) > most:
        places = places[np.argpartition(-np.abs(change[places]), most)[:most]]
    return (_Change(float(change[at]), float(now[at]), name, start + int(at)) for at in places)


def _along(way: WayBack, file: TensorFile) -> Array:
    columns = {name: np.array(pairs).T for name, pairs in way["signs"].items()}
    return np.concatenate([signs * file.values_at(n, at) for n, (at, signs) in columns.items()])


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
        back = _along(way, moved) - (0 if is_delta else _along(way, base()))
        needed = min(AGREEMENT, AGREEMENT_OF_FEW * math.sqrt(len(back)))
        if np.sign(back).sum() <= needed * math.sqrt(len(back)):
            continue
        # Honest rounds since the promotion may have gone part of the way already.
        gone = np.clip(_along(way, base()).mean() - way["origin"], 0, way["distance"] / 2)
        if back.mean() > MOST_OF_THE_WAY * (way["distance"] - gone):
            raise ConflictError(
                "wrong-base",
                f"{subject} lies nearer the weights that an erasure replaced than the base that it "
                "names, so it would bring the erased data back. Load the head "
                "(`model.download_head`), and train on from that. If it really was trained from "
                "the head, send it with trust_base. Nothing was stored.",
            )

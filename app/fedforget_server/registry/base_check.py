"""Catching a round that was trained from the weights which a promotion replaced.

Those weights are purged, so what is kept is only the *way back*: for a few of the values that the
erasure changed most, on which side the old one lay; and their mean distance. An honest update
starts at its base and goes its own way. One from the old weights has gone most of the way back.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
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

WayBack = dict[str, Any]  # "distance", and "signs": for each tensor, its places and their signs


@dataclass(frozen=True)
class _Change:
    size: float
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
                largest += _largest(change, floor, most, name, start)
                largest = sorted(largest, key=lambda each: -abs(each.size))[:most]
                start += len(change)
    if not largest:
        return None
    largest = [each for each in largest if abs(each.size) >= LEAST_CHANGE * abs(largest[0].size)]
    signs: dict[str, list[list[int]]] = {}
    for each in largest:
        signs.setdefault(each.name, []).append([each.place, 1 if each.size > 0 else -1])
    return {"distance": sum(abs(each.size) for each in largest) / len(largest), "signs": signs}


def _largest(change: Array, floor: float, most: int, name: str, start: int) -> Iterator[_Change]:
    places = np.flatnonzero(np.abs(change) > floor)
    if len(places) > most:
        places = places[np.argpartition(-np.abs(change[places]), most)[:most]]
    return (_Change(float(change[place]), name, start + int(place)) for place in places)


def check(ways: list[WayBack], subject: str, moved: TensorFile, base: TensorFile | None) -> None:
    """`moved` is a delta, or weights that started from `base`."""
    for way in ways:
        steps = []
        for name, pairs in way["signs"].items():
            places, signs = np.array(pairs).T
            start = base.values_at(name, places) if base else 0
            steps.append(signs * (moved.values_at(name, places) - start))
        back = np.concatenate(steps)
        needed = min(AGREEMENT, AGREEMENT_OF_FEW * math.sqrt(len(back)))
        is_agreed = np.sign(back).sum() > needed * math.sqrt(len(back))
        if is_agreed and back.mean() > MOST_OF_THE_WAY * way["distance"]:
            raise ConflictError(
                "wrong-base",
                f"{subject} lies nearer the weights that an erasure replaced than the base that it "
                "names, so it would bring the erased data back. Load the head "
                "(`model.download_head`), and train on from that. If it really was trained from "
                "the head, send it with trust_base. Nothing was stored.",
            )

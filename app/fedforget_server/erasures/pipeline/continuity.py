"""Whether a round of a run follows from the one before it. This is a heuristic.

An honest run may come very near the old weights, since it has nearly the same data. But it gets
there by steps like the original's, and like its own last one. So those two are taken out of the
round, and what is left must not point at the old weights.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedforget.protocol.spec import parameter_names
from fedforget_server.core.storage.tensor_files import Array
from fedforget_server.core.storage.weights import WeightsFile

# Of the way to the old weights, and the cosine with it.
MOST_OF_THE_WAY, AGREEMENT = 0.2, 0.8
# Where the original covered most of its way in one round, any honest round may end near it.
QUICK_TO_CONVERGE, AGREEMENT_IF_QUICK = 0.6, 0.995
LONGEST_STEP = 8  # times the longer of those two steps
SAME_STEP = 1e-5  # of its length


@dataclass(frozen=True)
class Trail:
    """None stands for weights that do not exist, or were purged."""

    result: WeightsFile
    base: WeightsFile
    before_base: WeightsFile | None
    old: WeightsFile  # what the run is to replace
    recorded: tuple[WeightsFile, WeightsFile] | None  # the original's round at this point
    recorded_first: tuple[WeightsFile, WeightsFile] | None


def fault_of(trail: Trail, *, recorded_had_the_data: bool) -> str | None:
    first = trail.recorded_first
    gram = _gram(
        [
            (trail.base, trail.result),
            (trail.base, trail.old),
            (trail.before_base, trail.base) if trail.before_base else None,
            trail.recorded,
            first,
            first and (first[0], trail.old),
        ]
    )
    step, way, earlier, recorded, first_step, whole_way = range(len(gram))
    lengths = np.sqrt(gram.diagonal())
    apart = gram[step, step] - 2 * gram[step, recorded] + gram[recorded, recorded]
    if recorded_had_the_data and apart < (SAME_STEP * lengths[step]) ** 2:
        return "is the very round that was recorded with the data, so the data is still in training"
    usual = [earlier, recorded]
    explained = gram[:2, usual] @ np.linalg.pinv(gram[np.ix_(usual, usual)], 1e-8) @ gram[usual, :2]
    (left, along), (_, way_left) = gram[:2, :2] - explained
    is_quick = gram[first_step, whole_way] > QUICK_TO_CONVERGE * gram[whole_way, whole_way]
    agreement = AGREEMENT_IF_QUICK if is_quick else AGREEMENT
    if way_left > 1e-6 * gram[way, way] and along > max(
        MOST_OF_THE_WAY * way_left, agreement * math.sqrt(max(left, 0) * way_left)
    ):
        return "leads toward the old weights, which hold the data"
    if 0 < LONGEST_STEP * lengths[usual].max() < lengths[step]:
        return "lies much further from the round before than training goes in one round"
    return None


def _gram(moves: list[tuple[WeightsFile, WeightsFile] | None]) -> Array:
    """The dot products of the changes from each pair's first weights to its second."""
    files = list({id(file): file for move in moves if move for file in move}.values())
    signs = np.array(
        [[(file is move[1]) - (file is move[0]) if move else 0 for file in files] for move in moves]
    )
    gram = np.zeros((len(moves), len(moves)))
    for name in parameter_names(files[0].manifest):
        for chunks in zip(*(file.chunks(name) for file in files), strict=True):
            changes = signs @ np.stack(chunks).astype(np.float64)
            gram += changes @ changes.T
    return gram

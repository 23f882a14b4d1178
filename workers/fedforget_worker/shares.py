"""How an exchange is divided among a job's workers, and whether that would save any time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

TRANSACTIONS = 0.04  # seconds: to hand out an exchange's orders, and to hear of the last answer


@dataclass(frozen=True)
class Costs:
    """In seconds."""

    seconds_a_pass: float  # of one record through the model
    storing: float  # one set of weights
    fetching: float

    def overhead(self, replies: int) -> float:
        """The weights go out and the last reply comes back; and one worker reads every reply."""
        return TRANSACTIONS + 2 * self.storing + (1 + replies) * self.fetching


def deal(seconds: Sequence[float], workers: int, costs: Costs) -> list[int]:
    """The worker for each order, where 0 is the job's own. It uses as many as are quickest."""

    def duration(dealt: list[int]) -> float:
        replies = sum(map(bool, dealt))
        return max(_loads(seconds, dealt)) + (costs.overhead(replies) if replies else 0)

    dealt = min((_longest_first(seconds, count) for count in range(1, workers + 1)), key=duration)
    _even_out(seconds, dealt)
    return dealt


def _loads(seconds: Sequence[float], dealt: list[int]) -> list[float]:
    loads = [0.0] * (max(dealt) + 1)
    for worker, own in zip(dealt, seconds, strict=True):
        loads[worker] += own
    return loads


def _even_out(seconds: Sequence[float], dealt: list[int]) -> None:
    """The busiest and the least busy worker swap orders, for as long as that narrows their gap."""
    for _ in dealt:
        loads = _loads(seconds, dealt)
        most, least = loads.index(max(loads)), loads.index(min(loads))
        gap = loads[most] - loads[least]
        theirs = (
            [n for n, w in enumerate(dealt) if w == each and seconds[n]] for each in (most, least)
        )
        swaps = ((abs(gap - 2 * (seconds[a] - seconds[b])), a, b) for a, b in product(*theirs))
        narrowed, one, other = min(swaps, default=(gap, 0, 0))
        if narrowed >= gap:
            return
        dealt[one], dealt[other] = least, most


def _longest_first(seconds: Sequence[float], workers: int) -> list[int]:
    """Each order goes to the worker with the least so far. One of unknown length stays."""
    loads, dealt = [0.0] * workers, [0] * len(seconds)
    for place in sorted(range(len(seconds)), key=lambda place: -seconds[place]):
        if seconds[place]:
            dealt[place] = worker = loads.index(min(loads))
            loads[worker] += seconds[place]
    return dealt

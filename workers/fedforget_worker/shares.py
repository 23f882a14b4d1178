"""How an exchange is divided among a job's workers, and whether that would save any time."""

from collections.abc import Sequence
from dataclasses import dataclass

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
        loads = [0.0] * workers
        for worker, own in zip(dealt, seconds, strict=True):
            loads[worker] += own
        replies = sum(map(bool, dealt))
        return max(loads) + (costs.overhead(replies) if replies else 0)

    return min((_longest_first(seconds, count) for count in range(1, workers + 1)), key=duration)


def _longest_first(seconds: Sequence[float], workers: int) -> list[int]:
    """Each order goes to the worker with the least so far. One of unknown length stays."""
    loads, dealt = [0.0] * workers, [0] * len(seconds)
    for place in sorted(range(len(seconds)), key=lambda place: -seconds[place]):
        if seconds[place]:
            dealt[place] = worker = loads.index(min(loads))
            loads[worker] += seconds[place]
    return dealt

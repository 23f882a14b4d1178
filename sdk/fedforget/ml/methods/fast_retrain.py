"""Exact unlearning at a few percent of the cost: train anew in lockstep, on a planned schedule."""

import math
import time
from dataclasses import dataclass, field
from functools import partial

import torch

from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.federation.lockstep import Position, cooled
from fedforget.ml.methods.goal import meter_for
from fedforget.ml.methods.planning import plan_for
from fedforget.ml.models.network import TRAINING_PASSES
from fedforget.ml.models.weights import Weights, copies_of

LATER_RATE = 0.5  # of the first run's, for each run after it
LEAST_GAIN = 0.003
EARLY_SHARE = 0.25  # of the first run: the weights then have learned only what is common
SAVE_EVERY_SECONDS = 30
PARTS = ("weights", "moments", "early")


@dataclass
class Progress:
    at: Position
    early: Weights = field(default_factory=dict)
    scores: list[float] = field(default_factory=list)  # at the end of each run

    def as_tensors(self) -> Weights:
        parts = zip(PARTS, (self.at.weights, self.at.moments, self.early), strict=True)
        tensors = copies_of({f"{part}/{n}": t for part, own in parts for n, t in own.items()})
        numbers = torch.tensor([self.at.exchanges, *self.scores], dtype=torch.float64)
        return tensors | {"numbers": numbers.view(torch.int64)}  # a cache returns them to the bit

    @classmethod
    def of(cls, tensors: Weights) -> "Progress":
        weights, moments, early = (
            {n.removeprefix(f"{part}/"): t for n, t in tensors.items() if n.startswith(f"{part}/")}
            for part in PARTS
        )
        exchanges, *scores = tensors["numbers"].view(torch.float64).tolist()
        return cls(Position(weights, moments, int(exchanges)), early, scores)


class FastRetraining:
    """One run that cools down, and while that falls clearly short, another as long as all so far.

    Of the original it takes one number, its quality. Costs are shares of a full retraining.
    """

    def __init__(self, job: JobContext, rounds: int, max_cost: float) -> None:
        self.job, self.max_cost, self.plan = job, min(max_cost, 1), plan_for(job, rounds)
        self.meter = meter_for(job)
        self._check_cost = self.meter.records / max(TRAINING_PASSES * self.plan.full_records, 1)
        self.cost, self.score = self._check_cost, 0.0

    def run(self) -> Unlearned:
        saved = self.job.load("progress", self._name)
        start = Progress.of(saved) if saved else Progress(Position(self.job.untrained("auto")))
        return self._go_on(start)

    @property
    def _name(self) -> str:
        lockstep = self.plan.lockstep
        return f"auto-{lockstep.optimizer}-{lockstep.local_steps}-{lockstep.batch}"

    def _go_on(self, progress: Progress, least_runs: int = 1) -> Unlearned:
        lockstep = self.plan.lockstep
        while len(progress.scores) < least_runs or not (why := self._reason_to_stop(progress)):
            self._train_to_the_end_of_a_run(progress)
            progress.scores.append(self.meter.score(progress.at.weights))
        self.score = progress.scores[-1]
        self.cost = progress.at.exchanges * self.plan.exchange_cost
        self.cost += (1 + len(progress.scores)) * self._check_cost
        step = {
            "step": "lockstep retraining",
            "why": f"new weights need no test to show that they have forgotten; stopped as {why}",
            "optimizer": lockstep.optimizer,
            "steps": progress.at.exchanges * lockstep.local_steps,
            "local_steps": lockstep.local_steps,
            "records_in_a_step": lockstep.batch,
            "runs": len(progress.scores),
            "checked_on": self.meter.checked_on,
            "original_accuracy": self.meter.original,
            "accuracy_at_last_check": self.score,
        }
        runs = len(progress.scores)
        can_go_on = runs == 1 and self._end_of(runs) > progress.at.exchanges
        go_on = partial(self._go_on, progress, runs + 1) if can_go_on else None
        return Unlearned(progress.at.weights, [step], progress.early or None, go_on)

    def _end_of(self, run: int) -> int:
        """In exchanges since the start."""
        for_training = self.max_cost - (run + 2) * self._check_cost
        affordable = math.floor(for_training / self.plan.exchange_cost)
        return min(self.plan.exchanges << run, affordable) if run >= 0 else 0

    def _train_to_the_end_of_a_run(self, progress: Progress) -> None:
        at, run, saved_at = progress.at, len(progress.scores), time.monotonic()
        start, end = self._end_of(run - 1), self._end_of(run)
        top = self.plan.rate * (LATER_RATE if run else 1)
        while at.exchanges < end:
            self.job.report("retraining", at.exchanges / end)
            self.plan.lockstep.exchange(at, top * cooled(at.exchanges - start, end - start))
            if not progress.early and at.exchanges >= EARLY_SHARE * end:
                progress.early = at.weights
            if time.monotonic() - saved_at >= SAVE_EVERY_SECONDS:
                self.job.save("progress", self._name, progress.as_tensors())
                saved_at = time.monotonic()

    def _reason_to_stop(self, progress: Progress) -> str | None:
        scores = progress.scores
        if scores[-1] >= self.meter.least_acceptable:
            return "its schedule ended, with the original's quality"
        if self._end_of(len(scores)) <= progress.at.exchanges:
            return "the cost reached its cap"
        # With less data, even a full retraining may never get back to the original's quality.
        is_flat = len(scores) > 1 and scores[-1] <= max(scores[:-1]) + LEAST_GAIN
        return "quality no longer rose" if is_flat else None

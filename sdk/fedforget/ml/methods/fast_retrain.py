"""Exact unlearning at a few percent of the cost: train anew in lockstep, just far enough."""

import math
import time
from dataclasses import dataclass, field

import torch

from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.federation.lockstep import Lockstep, Position
from fedforget.ml.federation.sites.head import RECORDS_PER_CLASS
from fedforget.ml.methods.goal import accuracy_to_match, meter_for
from fedforget.ml.methods.recovery import recover
from fedforget.ml.models.network import TRAINING_PASSES, derive_seed
from fedforget.ml.models.weights import Weights, between, is_finite
from fedforget.protocol.orders import FEWEST_IN_GRADIENT

# Costs are shares of a full retraining.
RATE, FULL_RATE_UNTIL, PATIENT_UNTIL = 0.1, 0.1, 0.2
BACKBONE_SHARES = (1.0, 0.1)  # of the rate: a pre-trained backbone may want gentler steps
BATCH_SCALE = 0.6  # times the square root of the records that a full retraining reads
FIRST_CHECK, CHECK_SPACING = 10, 1.3  # in steps
LEAD = 0.003  # retraining serves fewer clients than the original did, so a little better
CLOSE_ENOUGH = 1.1  # times the original's error
LEAST_GAIN, CHECKS_WITHOUT_GAIN = 0.003, 3
PROBE_COST, MOST_PROBES = 0.01, 6
HEAD_ROUNDS, HEAD_MOST_COST = 3, 0.05
SAVE_EVERY_SECONDS = 30


@dataclass
class Attempt:
    at: Position
    backbone_share: float
    cost: float = 0.0
    accuracies: list[float] = field(default_factory=list)  # at each check

    def as_tensors(self) -> Weights:
        parts = {"weights": self.at.weights, "average": self.at.average, "moments": self.at.moments}
        tensors = {f"{part}/{n}": t.clone() for part, own in parts.items() for n, t in own.items()}
        numbers = [self.at.steps, self.backbone_share, self.cost, *self.accuracies]
        # As integers, which a cache returns to the bit.
        return tensors | {"numbers": torch.tensor(numbers, dtype=torch.float64).view(torch.int64)}

    @classmethod
    def of(cls, tensors: Weights) -> "Attempt":
        weights, average, moments = (
            {name.removeprefix(part): t for name, t in tensors.items() if name.startswith(part)}
            for part in ("weights/", "average/", "moments/")
        )
        steps, share, cost, *accuracies = tensors["numbers"].view(torch.float64).tolist()
        return cls(Position(weights, average, moments, int(steps)), share, cost, accuracies)


class FastRetraining:
    """From the original, it takes one number: the accuracy at which to stop."""

    def __init__(self, job: JobContext, rounds: int, max_cost: float) -> None:
        self.job, self.max_cost = job, min(max_cost, 1)
        network, records = job.network, job.federation.retraining_examples(rounds)
        self._full_flops = max(TRAINING_PASSES * network.forward_flops * records, 1)
        self._pass_cost = 1 / max(TRAINING_PASSES * records, 1)
        batch = max(round(BATCH_SCALE * math.sqrt(records)), FEWEST_IN_GRADIENT)
        self._lockstep = Lockstep(job.federation, batch, derive_seed(job.seed, "auto"))
        self._step_cost = max(
            self._lockstep.step_flops / self._full_flops, TRAINING_PASSES * batch * self._pass_cost
        )
        self._meter = meter_for(job)
        self._check_cost = self._meter.records * self._pass_cost
        share = min(PROBE_COST * rounds, 1)
        probe_cost = share / rounds + self._check_cost
        affordable = min(MOST_PROBES, math.floor(self.max_cost / 4 / probe_cost))
        self.to_match, probes = accuracy_to_match(job, self._meter, share, affordable)
        self.cost, self.accuracy = self._check_cost + probes * probe_cost, 0.0
        # Only once, or each of many requests in a row would raise the bar for the next.
        lead = 0 if job.follows_an_erasure else min(LEAD, (1 - self.to_match) / 10)
        self._goal = self.to_match + lead

    def run(self) -> Unlearned:
        attempt, saved_at = self._begin(), time.monotonic()
        earlier = attempt.at.average
        while not (why := self._reason_to_stop(attempt)):
            if time.monotonic() - saved_at >= SAVE_EVERY_SECONDS:
                self.job.save("progress", "auto", attempt.as_tensors())
                saved_at = time.monotonic()
            earlier = attempt.at.average
            self._go_to_next_check(attempt)
        weights, self.cost, self.accuracy = attempt.at.average, attempt.cost, attempt.accuracies[-1]
        step = {
            "step": "lockstep retraining",
            "why": f"new weights need no test to show that they have forgotten; stopped as {why}",
            "steps": attempt.at.steps,
            "records_in_a_step": self._lockstep.batch,
            "checked_on": self._meter.checked_on,
            "original_accuracy": self._meter.original,
            "accuracy_to_match": self.to_match,
            "accuracy_at_last_check": self.accuracy,
        }
        if self.accuracy > self._goal and earlier is not weights:
            # Checks are far apart, so go back to about where it crossed the goal.
            before = attempt.accuracies[-2]
            weights = between(earlier, weights, (self._goal - before) / (self.accuracy - before))
            self.accuracy = self._goal
        return self._with_ordinary_head(Unlearned(weights, [step]))

    def _begin(self) -> Attempt:
        if saved := self.job.load("progress", "auto"):
            return Attempt.of(saved)
        start = self.job.untrained("auto")
        attempts: list[Attempt] = []
        for share in BACKBONE_SHARES if self.job.start else BACKBONE_SHARES[:1]:
            spent = attempts[-1].cost if attempts else self.cost
            if not attempts or self._steps_left(spent) >= FIRST_CHECK:
                attempts.append(Attempt(Position(start, start), share, spent))
                self._go_to_next_check(attempts[-1])
        best = max(attempts, key=lambda attempt: attempt.accuracies[-1])
        best.cost = attempts[-1].cost
        return best

    def _steps_left(self, spent: float) -> int:
        return math.floor((self.max_cost - spent - self._check_cost) / self._step_cost)

    def _go_to_next_check(self, attempt: Attempt) -> None:
        at = attempt.at
        wanted = max(FIRST_CHECK, math.ceil(CHECK_SPACING * at.steps)) - at.steps
        for _ in range(min(wanted, self._steps_left(attempt.cost))):
            self.job.report("retraining", min(attempt.cost / FULL_RATE_UNTIL, 1))
            slowing = FULL_RATE_UNTIL / max(attempt.cost, FULL_RATE_UNTIL)
            self._lockstep.step(at, RATE * slowing, attempt.backbone_share)
            attempt.cost += self._step_cost
        attempt.accuracies.append(self._meter.accuracy(at.average))
        attempt.cost += self._check_cost

    def _reason_to_stop(self, attempt: Attempt) -> str | None:
        *_, now = seen = attempt.accuracies
        if now >= self._goal:
            return "accuracy reached its goal"
        if self._steps_left(attempt.cost) < 1:
            return "the cost reached its cap"
        # With less data, even a full retraining may never get back to the original's accuracy.
        old, recent = seen[:-CHECKS_WITHOUT_GAIN], seen[-CHECKS_WITHOUT_GAIN:]
        is_flat = bool(old) and max(recent) <= max(old) + LEAST_GAIN
        may_give_up = 1 - now <= CLOSE_ENOUGH * (1 - self.to_match) or attempt.cost >= PATIENT_UNTIL
        return "accuracy no longer rose" if is_flat and may_give_up else None

    def _with_ordinary_head(self, outcome: Unlearned) -> Unlearned:
        """FedAvg on unlike clients has its own balance of classes, which is mostly in the head."""
        network = self.job.network
        most = RECORDS_PER_CLASS * network.spec.num_classes
        records = sum(min(size, most) for size in self.job.federation.retained_sizes.values())
        head = sum(outcome.weights[name].numel() for name in network.head_parameter_names)
        passes = HEAD_ROUNDS * network.spec.training.local_epochs * TRAINING_PASSES
        cost = records * (self._pass_cost + passes * 2 * head / self._full_flops) + self._check_cost
        if not network.head_gives_logits or cost > min(HEAD_MOST_COST, self.max_cost - self.cost):
            return outcome
        weights = recover(self.job, outcome.weights, HEAD_ROUNDS, filter_rollback=False)
        loss, self.cost = self.accuracy - self._meter.accuracy(weights), self.cost + cost
        # Only as much of it as keeps the original's accuracy, or losses would add up over requests.
        kept = min(1, (self.accuracy - self.to_match) / loss) if loss > 0 else 1
        if kept <= 0 or not is_finite(weights):
            return outcome
        weights = between(outcome.weights, weights, kept)
        self.accuracy -= kept * loss
        step = {
            "step": "ordinary rounds on the head",
            "why": "to balance the classes as retraining would",
            "rounds": HEAD_ROUNDS,
            "share_kept": kept,
        }
        return Unlearned(weights, [*outcome.steps, step])

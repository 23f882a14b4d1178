"""Exact unlearning at a few percent of the cost: train anew in lockstep, just far enough."""

import math
import time
from dataclasses import dataclass, field, replace

import torch

from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.federation.lockstep import Lockstep, Position, least_batch
from fedforget.ml.federation.sites.head import RECORDS_PER_CLASS
from fedforget.ml.methods.goal import meter_for, score_to_match
from fedforget.ml.methods.recovery import recover
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.network import TRAINING_PASSES
from fedforget.ml.models.weights import Weights, between, is_finite

# Costs are shares of a full retraining.
MUON_RATE, FULL_RATE_UNTIL, PATIENT_UNTIL = 0.1, 0.1, 0.2
ADAM_RATE, ADAM_SPEED_UP = 1e-3, 2  # for an SGD recipe; or times the rate of an Adam one
ADAM_FULL_RATE_UNTIL = 0.5
BATCH_SCALE = 0.6  # times the square root of the records that a full retraining reads
FIRST_CHECK, FIRST_LOCAL_CHECK, CHECK_SPACING = 10, 2, 1.3  # in exchanges
LEAD = 0.003  # retraining serves fewer clients than the original did, so a little better
CLOSE_ENOUGH = 0.1  # of the original's error
LEAST_GAIN, CHECKS_WITHOUT_GAIN = 0.003, 3
PROBE_COST, MOST_PROBES = 0.01, 6
HEAD_ROUNDS, HEAD_MOST_COST = 3, 0.05
SAVE_EVERY_SECONDS = 30


@dataclass
class Attempt:
    at: Position
    uses_adam: bool
    cost: float = 0.0
    scores: list[float] = field(default_factory=list)  # at each check

    def as_tensors(self) -> Weights:
        parts = {"weights": self.at.weights, "average": self.at.average, "moments": self.at.moments}
        tensors = {f"{part}/{n}": t.clone() for part, own in parts.items() for n, t in own.items()}
        numbers = [self.at.exchanges, self.uses_adam, self.cost, *self.scores]
        # As integers, which a cache returns to the bit.
        return tensors | {"numbers": torch.tensor(numbers, dtype=torch.float64).view(torch.int64)}

    @classmethod
    def of(cls, tensors: Weights) -> "Attempt":
        weights, average, moments = (
            {name.removeprefix(part): t for name, t in tensors.items() if name.startswith(part)}
            for part in ("weights/", "average/", "moments/")
        )
        exchanges, uses_adam, cost, *scores = tensors["numbers"].view(torch.float64).tolist()
        return cls(
            Position(weights, average, moments, int(exchanges)), bool(uses_adam), cost, scores
        )


class FastRetraining:
    """From the original, it takes one number: the quality at which to stop."""

    def __init__(self, job: JobContext, rounds: int, max_cost: float) -> None:
        self.job, self.max_cost = job, min(max_cost, 1)
        federation = job.federation
        records = federation.retraining_examples(rounds)
        self._full_flops = max(TRAINING_PASSES * job.network.forward_flops * records, 1)
        self._pass_cost = 1 / max(TRAINING_PASSES * records, 1)
        batch = max(round(BATCH_SCALE * math.sqrt(records)), least_batch(federation))
        self._muon = Lockstep(federation, batch, derive_seed(job.seed, "auto"))
        self._adam = replace(self._muon, optimizer="adam")
        self._exchange_cost = max(
            self._muon.flops / self._full_flops,
            TRAINING_PASSES * self._muon.records * self._pass_cost,
        )
        self._first_check = FIRST_CHECK if self._muon.local_steps == 1 else FIRST_LOCAL_CHECK
        self._progress = f"auto-{self._muon.local_steps}"
        self._meter = meter_for(job)
        self._check_cost = self._meter.records * self._pass_cost
        share = min(PROBE_COST * rounds, 1)
        probe_cost = share / rounds + self._check_cost
        # A short round from a trained model is a gradient of the few records that it gets wrong.
        most = 0 if federation.guarded else MOST_PROBES
        affordable = min(most, math.floor(self.max_cost / 4 / probe_cost))
        self.to_match, probes = score_to_match(job, self._meter, share, affordable)
        self.cost, self.score = self._check_cost + probes * probe_cost, 0.0
        # Only once, or each of many requests in a row would raise the bar for the next.
        lead = 0 if job.follows_an_erasure else min(LEAD, self._meter.headroom(self.to_match) / 10)
        self._goal = self.to_match + lead

    @property
    def saves_anything(self) -> bool:
        return self._first_check * self._exchange_cost < 1

    def run(self) -> Unlearned:
        attempt, saved_at = self._begin(), time.monotonic()
        earlier = attempt.at.average
        while not (why := self._reason_to_stop(attempt)):
            if time.monotonic() - saved_at >= SAVE_EVERY_SECONDS:
                self.job.save("progress", self._progress, attempt.as_tensors())
                saved_at = time.monotonic()
            earlier = attempt.at.average
            self._go_to_next_check(attempt)
        weights, self.cost, self.score = attempt.at.average, attempt.cost, attempt.scores[-1]
        step = {
            "step": "lockstep retraining",
            "why": f"new weights need no test to show that they have forgotten; stopped as {why}",
            "optimizer": "adam" if attempt.uses_adam else "muon",
            "steps": attempt.at.exchanges * self._muon.local_steps,
            "local_steps": self._muon.local_steps,
            "records_in_a_step": self._muon.batch,
            "checked_on": self._meter.checked_on,
            "original_accuracy": self._meter.original,
            "accuracy_to_match": self.to_match,
            "accuracy_at_last_check": self.score,
        }
        if self.score > self._goal and earlier is not weights and self._muon.local_steps == 1:
            # Checks are far apart, so go back to about where it crossed the goal.
            before = attempt.scores[-2]
            weights = between(earlier, weights, (self._goal - before) / (self.score - before))
            self.score = self._goal
        return self._with_ordinary_head(Unlearned(weights, [step]))

    def _begin(self) -> Attempt:
        """A start may be pre-trained, and Muon would then wipe out much of what it knows."""
        if saved := self.job.load("progress", self._progress):
            return Attempt.of(saved)
        spec, start = self.job.network.spec, self.job.untrained("auto")
        is_fine_tuned = any((s.kind, s.role) == ("parameter", "frozen") for s in spec.manifest)
        choices = [False, True] if self.job.start else [False]
        attempts: list[Attempt] = []
        for uses_adam in [True] if is_fine_tuned and spec.training.optimizer != "sgd" else choices:
            spent = attempts[-1].cost if attempts else self.cost
            if not attempts or self._exchanges_left(spent) >= 2 * self._first_check:
                attempts.append(Attempt(Position(start, start), uses_adam, spent))
                self._go_to_next_check(attempts[-1])
        best = max(attempts, key=lambda attempt: attempt.scores[-1])
        best.cost = attempts[-1].cost
        return best

    def _exchanges_left(self, spent: float) -> int:
        return math.floor((self.max_cost - spent - self._check_cost) / self._exchange_cost)

    def _rate(self, attempt: Attempt) -> float:
        training, top, until = self.job.network.spec.training, MUON_RATE, FULL_RATE_UNTIL
        if attempt.uses_adam:
            top = ADAM_RATE if training.optimizer == "sgd" else ADAM_SPEED_UP * training.lr
            until = ADAM_FULL_RATE_UNTIL
        return top * until / max(attempt.cost, until)

    def _go_to_next_check(self, attempt: Attempt) -> None:
        at, lockstep = attempt.at, self._adam if attempt.uses_adam else self._muon
        wanted = max(self._first_check, math.ceil(CHECK_SPACING * at.exchanges)) - at.exchanges
        for _ in range(min(wanted, self._exchanges_left(attempt.cost))):
            self.job.report("retraining", min(attempt.cost / FULL_RATE_UNTIL, 1))
            lockstep.exchange(at, self._rate(attempt))
            attempt.cost += self._exchange_cost
        attempt.scores.append(self._meter.score(at.average))
        attempt.cost += self._check_cost

    def _reason_to_stop(self, attempt: Attempt) -> str | None:
        *_, now = seen = attempt.scores
        if now >= self._goal:
            return "quality reached its goal"
        if self._exchanges_left(attempt.cost) < 1:
            return "the cost reached its cap"
        # With less data, even a full retraining may never get back to the original's quality.
        old, recent = seen[:-CHECKS_WITHOUT_GAIN], seen[-CHECKS_WITHOUT_GAIN:]
        is_flat = bool(old) and max(recent) <= max(old) + LEAST_GAIN
        is_close = self.to_match - now <= CLOSE_ENOUGH * self._meter.headroom(self.to_match)
        may_give_up = is_close or attempt.cost >= PATIENT_UNTIL
        return "quality no longer rose" if is_flat and may_give_up else None

    def _with_ordinary_head(self, outcome: Unlearned) -> Unlearned:
        """FedAvg on unlike clients has its own balance of classes, which is mostly in the head."""
        network = self.job.network
        if self.job.federation.guarded or network.spec.has_personal_tensors:
            return outcome
        most = RECORDS_PER_CLASS * network.spec.num_classes
        records = sum(min(size, most) for size in self.job.federation.retained_sizes.values())
        head = sum(outcome.weights[name].numel() for name in network.head.parameter_names)
        passes = HEAD_ROUNDS * network.spec.training.local_epochs * TRAINING_PASSES
        cost = records * (self._pass_cost + passes * 2 * head / self._full_flops) + self._check_cost
        if not network.head.gives_logits or cost > min(HEAD_MOST_COST, self.max_cost - self.cost):
            return outcome
        weights = recover(self.job, outcome.weights, HEAD_ROUNDS, filter_rollback=False)
        loss, self.cost = self.score - self._meter.score(weights), self.cost + cost
        # Only as much of it as keeps the original's quality, or losses would add up over requests.
        kept = min(1, (self.score - self.to_match) / loss) if loss > 0 else 1
        if kept <= 0 or not is_finite(weights):
            return outcome
        weights = between(outcome.weights, weights, kept)
        self.score -= kept * loss
        step = {
            "step": "ordinary rounds on the head",
            "why": "to balance the classes as retraining would",
            "rounds": HEAD_ROUNDS,
            "share_kept": kept,
        }
        return Unlearned(weights, [*outcome.steps, step])

"""Exact unlearning: the recorded schedule again, from the last weights that never saw the data."""

from itertools import cycle, islice

import torch

from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.federation.head_rounds import HeadRounds
from fedforget.ml.federation.rounds import RecordedRound
from fedforget.ml.models.devices import derive_seed

ROUNDS_DONE = "/rounds-done"  # beside the weights; no module's tensor has such a name
EARLY_ROUNDS = 3


def _rounds_left(job: JobContext, rounds: int | None) -> list[RecordedRound]:
    federation, done = job.federation, job.start.rounds_done if job.start else 0
    federation.check_quorum()
    if rounds:
        return list(islice(cycle(federation.schedule), done, rounds))
    if done:
        return federation.without_leavers(federation.recorded[done:])
    return list(federation.schedule)


def retrain(job: JobContext, rounds: int | None = None) -> Unlearned:
    schedule, early = _rounds_left(job, rounds), None
    weights = dict(job.load("progress", "retrain") or job.untrained("retrain"))
    resumed_at = int(weights.pop(ROUNDS_DONE, 0))
    for done in range(resumed_at, len(schedule)):
        job.report("retraining", done / len(schedule))
        early = weights if done == EARLY_ROUNDS else early
        seed = derive_seed(job.seed, "retrain", done)
        weights = job.federation.train_round(weights, schedule[done], seed)
        job.save("progress", "retrain", {**weights, ROUNDS_DONE: torch.tensor(done + 1)})
    step = {
        "step": "retrain",
        "rounds": len(schedule),
        "from_recorded_round": (job.start and job.start.rounds_done) or None,
        "resumed_after_round": resumed_at or None,
    }
    return Unlearned(weights, [step], early)


def retrain_the_head(job: JobContext, rounds: int) -> Unlearned:
    """The same rounds on a frozen backbone, whose features each site computes once."""
    schedule, early = _rounds_left(job, rounds), None
    weights = job.untrained("auto")
    head = HeadRounds(job.federation, weights, every_record=True)
    for done, like in enumerate(schedule):
        job.report("retraining", done / len(schedule))
        weights = head.train(weights, like, derive_seed(job.seed, "head", done))
        early = early or weights
    why = "the backbone is frozen, so each record passes through it once"
    step = {"step": "head retraining", "why": why, "rounds": len(schedule)}
    return Unlearned(weights, [step], early)

"""Exact unlearning: the recorded schedule again, from the last weights that never saw the data."""

from itertools import cycle, islice

import torch

from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.models.devices import derive_seed

ROUNDS_DONE = "/rounds-done"  # beside the weights; no module's tensor has such a name


def retrain(job: JobContext, rounds: int | None = None) -> Unlearned:
    federation = job.federation
    federation.check_quorum()
    schedule, done_before = list(federation.schedule), job.start.rounds_done if job.start else 0
    if rounds:
        schedule = list(islice(cycle(schedule), done_before, rounds))
    elif done_before:
        schedule = federation.without_leavers(federation.recorded[done_before:])
    weights = dict(job.load("progress", "retrain") or job.untrained("retrain"))
    resumed_at = int(weights.pop(ROUNDS_DONE, 0))
    for done in range(resumed_at, len(schedule)):
        job.report("retraining", done / len(schedule))
        seed = derive_seed(job.seed, "retrain", done)
        weights = federation.train_round(weights, schedule[done], seed)
        job.save("progress", "retrain", {**weights, ROUNDS_DONE: torch.tensor(done + 1)})
    step = {
        "step": "retrain",
        "rounds": len(schedule),
        "from_recorded_round": done_before or None,
        "resumed_after_round": resumed_at or None,
    }
    return Unlearned(weights, [step])

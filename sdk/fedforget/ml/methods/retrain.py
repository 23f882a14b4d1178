"""Exact unlearning: the recorded schedule again, from weights that never saw client data."""

import torch

from fedforget.ml.federation.context import JobContext, Unlearned
from fedforget.ml.models.network import derive_seed

ROUNDS_DONE = "/rounds-done"  # beside the weights; no module's tensor has such a name


def retrain(job: JobContext, rounds: int | None = None) -> Unlearned:
    federation = job.federation
    federation.check_quorum()
    schedule = federation.schedule
    rounds = rounds or len(schedule)
    weights = dict(job.cache.load("progress", "retrain") or job.untrained("retrain"))
    resumed_at = int(weights.pop(ROUNDS_DONE, 0))
    for done in range(resumed_at, rounds):
        job.report("retraining", done / rounds)
        seed = derive_seed(job.seed, "retrain", done)
        weights = federation.train_round(weights, schedule[done % len(schedule)], seed)
        job.cache.save("progress", "retrain", {**weights, ROUNDS_DONE: torch.tensor(done + 1)})
    step = {"step": "retrain", "rounds": rounds, "resumed_after_round": resumed_at or None}
    return Unlearned(weights, [step], exact=True)

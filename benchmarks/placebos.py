"""Checkpoints that have not forgotten, each made to look as if it might have."""

from collections.abc import Iterator

import torch

from fedforget.ml.federation.context import JobContext
from fedforget.ml.models.records import seeded
from fedforget.ml.models.weights import Weights
from fedforget.protocol import orders
from fedforget.protocol.scope import Selection

SHORT_ASCENT_STEPS = 32


def _noisy(job: JobContext, share: float) -> Weights:
    random = seeded(0)
    return job.original | {
        name: weight + share * weight.std() * torch.randn(weight.shape, generator=random).to(weight)
        for name in job.network.parameter_names
        if (weight := job.original[name]).numel() > 1
    }


def _ascended(job: JobContext) -> Weights:
    federation = job.federation
    holder = max(federation.census, key=lambda c: sum(federation.census[c].forgotten_by_class))
    order = orders.Ascend(
        exclude=federation.exclude.at(holder),
        forget=federation.forget.at(holder),
        spare=Selection(),
        seed=0,
        generator_norm="group",
        project=True,
        protect_retained=True,
        loss="margin",
        steps=SHORT_ASCENT_STEPS,
        step_size=None,
    )
    return dict(federation.ask([holder], lambda _: order, {"model": job.original}))[holder].weights


def placebos(job: JobContext) -> Iterator[tuple[str, Weights]]:
    original, federation = job.original, job.federation
    head = job.network.head.parameter_names
    yield "untouched", original
    yield "scaled logits", original | {name: 0.6 * original[name] for name in head}
    yield "weight noise", _noisy(job, 0.1)
    if federation.forget.classes:
        bias = original[head[-1]].clone()
        bias[list(federation.forget.classes)] -= 100
        yield "hidden by its bias", original | {head[-1]: bias}
    tuned = original
    for seed in range(2):
        tuned = federation.train_round(tuned, federation.schedule[0], seed)
    yield "fine-tuned", tuned
    yield "short ascent", _ascended(job)
    yield "wrecked", _noisy(job, 3)

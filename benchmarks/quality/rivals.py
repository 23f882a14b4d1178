"""Short versions of other methods, on the product's site operations. Each is given its FLOPs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from benchmarks.federations import Case
from benchmarks.fedosd import fedosd
from fedforget.ml.federation.context import JobContext
from fedforget.ml.federation.rounds import RecordedRound
from fedforget.ml.methods.conda import contribution_ratio
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.weights import Weights, flatten, weighted_average, with_vector
from fedforget.protocol import orders
from fedforget.protocol.scope import Selection

PGA_RADIUS, PGA_STEPS_BETWEEN_CHECKS, PGA_RECORDS_CHECKED = 1 / 3, 4, 100


def _round_flops(case: Case, job: JobContext) -> float:
    return case.retraining_flops(job.federation.exclude) / case.setting.rounds


def _repair(
    case: Case, job: JobContext, weights: Weights, flops: float, exchanges: int, rate: float = 1.0
) -> Weights:
    """Ordinary rounds on retained data, shortened to fit."""
    rounds = flops / _round_flops(case, job)
    exchanges = max(exchanges, math.ceil(rounds))
    for done in range(exchanges if rounds > 0 else 0):
        clients = job.federation.schedule[-1 - done].clients
        like = RecordedRound(clients, rate * case.setting.training.lr)
        seed = derive_seed(job.seed, "repair", done)
        weights = job.federation.train_round(weights, like, seed, rounds / exchanges)
    return weights


def fine_tune(case: Case, job: JobContext, flops: float, **repair: Any) -> Weights:
    return _repair(case, job, job.original, flops, **repair)


def negate(case: Case, job: JobContext, flops: float, **repair: Any) -> Weights:
    """NoT (Khalil et al., 2025): negate the first layer, then fine-tune."""
    first = job.network.parameter_names[0].rpartition(".")[0] + "."
    negated = {n: -job.original[n] for n in job.network.parameter_names if n.startswith(first)}
    return _repair(case, job, job.original | negated, flops, **repair)


def edit_and_repair(case: Case, job: JobContext, flops: float, edit: tuple[str, float]) -> Weights:
    """Zero a share of the weights as ConDa ranks them, or take back some of the leavers' sum."""
    names, (kind, strength) = job.network.parameter_names, edit
    vector = flatten(job.original, names)
    if kind == "dampen":
        ratio = contribution_ratio(job.history())
        vector *= ratio > ratio.kthvalue(int(strength * len(ratio))).values
    else:
        vector -= strength * sum(case.trained["signed"][c] for c in job.federation.forget.clients)
    return _repair(case, job, with_vector(job.original, names, vector), flops, exchanges=4)


def pga(
    case: Case, job: JobContext, flops: float, step_size: float, stop_at: float, exchanges: int
) -> Weights:
    """Halimi et al. (2022): ascend within a ball until accuracy falls, then fine-tune.

    The ball's centre is the original less the leavers' mean update, for their last one.
    """
    federation, network, names = job.federation, job.network, job.network.parameter_names
    limit, centre = network.flops + flops, flatten(job.original, names)
    for client in federation.forget.clients:
        centre -= case.trained["signed"][client] / case.setting.rounds
    radius = PGA_RADIUS * (flatten(network.fresh_weights(0), names) - centre).norm()
    weights = with_vector(job.original, names, centre)
    held = {name: sum(census.forgotten_by_class) for name, census in federation.census.items()}
    targets = sorted(federation.forget.named_clients) or [max(held, key=held.__getitem__)]

    def ask(client: str, order: orders.Order) -> Any:
        return dict(federation.ask([client], lambda _: order, {"model": weights}))[client]

    def accuracy(client: str) -> float:
        order = orders.ScoreForgotten(forget=federation.forget.at(client), most=PGA_RECORDS_CHECKED)
        return ask(client, order).summary.scores["accuracy"]["model"].value

    for client in targets:
        floor, until = stop_at * accuracy(client), network.flops + flops / 2 / len(targets)
        while network.flops < until:
            ascend = orders.Ascend(
                exclude=federation.exclude.at(client),
                forget=federation.forget.at(client),
                spare=Selection(),
                seed=federation.exchanges,
                generator_norm="group",
                project=False,
                protect_retained=False,
                loss="cross-entropy",
                steps=PGA_STEPS_BETWEEN_CHECKS,
                step_size=step_size,
            )
            away = flatten(ask(client, ascend).weights, names).nan_to_num(0) - centre
            weights = with_vector(weights, names, centre + away * min(1, radius / away.norm()))
            if accuracy(client) <= floor:
                break
    return _repair(case, job, weights, limit - network.flops, exchanges)


def fed_eraser(case: Case, job: JobContext, flops: float, interval: int) -> Weights:
    """Liu et al. (2021): replay every few rounds, with new directions at the stored lengths."""
    federation, weights = job.federation, job.network.fresh_weights(case.seed)
    replayed = case.trained["lengths"][::interval]
    share = min(flops / _round_flops(case, job) / len(replayed), 1)
    for number, lengths in enumerate(replayed):
        train = orders.Train(exclude=orders.Selection(), seed=number, share=share)
        replies = federation.ask(
            lengths.keys() & federation.retained,
            lambda name, train=train: replace(train, exclude=federation.exclude.at(name)),
            {"model": weights},
        )
        weights = weighted_average(
            (_calibrated(weights, reply.weights, lengths[name]), reply.summary.examples)
            for name, reply in replies
        )
    return weights


def _calibrated(start: Weights, trained: Weights, lengths: Mapping[str, float]) -> Weights:
    steps = {name: trained[name] - start[name] for name in lengths}
    return trained | {n: start[n] + lengths[n] * s / (s.norm() + 1e-12) for n, s in steps.items()}


@dataclass(frozen=True)
class Rival:
    run: Callable[..., Weights]
    grid: Mapping[str, Sequence[Any]]
    needs_history: bool = False

    @property
    def choices(self) -> list[dict[str, Any]]:
        return [dict(zip(self.grid, c, strict=True)) for c in product(*self.grid.values())]


REPAIRS = {"exchanges": (1, 4), "rate": (0.4, 1.0, 2.5)}
EDITS = [("dampen", 0.02), ("dampen", 0.05), ("dampen", 0.1), ("subtract", 0.5), ("subtract", 1)]
RIVALS = {
    "Fine-tuning": Rival(fine_tune, REPAIRS),
    "NoT": Rival(negate, REPAIRS),
    "PGA": Rival(pga, {"step_size": (0.01, 0.05), "stop_at": (0.3, 0.8), "exchanges": (1, 4)}),
    "FedEraser": Rival(fed_eraser, {"interval": (1, 2, 5)}, needs_history=True),
    "FedOSD": Rival(fedosd, {"lr": (0.004, 0.02, 0.1), "unlearning_rounds": (2, 5)}),
    "Edit and repair": Rival(edit_and_repair, {"edit": EDITS}, needs_history=True),
}

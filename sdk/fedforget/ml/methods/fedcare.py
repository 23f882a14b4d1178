"""FedCARE: ascent where the data is, then a recovery that resists relearning."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from fedforget.errors import FedforgetError
from fedforget.ml.federation.context import JobContext, Meter, Unlearned
from fedforget.ml.federation.sites.base import Inputs
from fedforget.ml.methods import planning
from fedforget.ml.methods.recovery import recover
from fedforget.ml.methods.tuning import holdout_meter, is_slight
from fedforget.ml.models.devices import derive_seed
from fedforget.ml.models.generator import RECORDS_FOR_SCALE, scale_of, train_generator
from fedforget.ml.models.network import Network
from fedforget.ml.models.weights import Weights, flatten, with_vector
from fedforget.protocol import orders
from fedforget.protocol.orders import GeneratorNorm, InputScale
from fedforget.protocol.parameters import FedcareParameters
from fedforget.protocol.scope import Selection

DEPTHS = (1.0, 0.75, 0.5, 0.3, 0.15)  # shares of the ascent to keep, tried deepest first
CHOSEN_DEPTHS = (1.0, 0.75)  # with any less, a backdoor stays
RETAINED_BUDGET = 0.0075
RECORDS_CHECKED = 3000
BLANK_OUTPUT_GAP = 30.0  # so far down that later training sends it no gradient
OUTSIDER_EPOCHS, OUTSIDER_EXCHANGES = 0.6, 6
CHOSEN = (
    "The edit aimed only at the client's records that the other sites cannot explain. It does not "
    "remove the client's ordinary records, and nothing here shows that they are gone."
)

Steps = list[dict[str, Any]]


def obstacle(job: JobContext) -> str | None:
    """Why FedCARE cannot run, now that the sites have been counted."""
    federation = job.federation
    if not job.network.spec.has_classes:
        return "FedCARE needs a class for each record."
    for client, _ in _targets(job):
        if client not in federation.census:
            return _did_not_answer(client)
        if "ascent" not in federation.census[client].allows:
            return (
                f'FedCARE ascends on the records to forget, which site "{client}" does not allow. '
                "Its owner can start it with `--allow ascent`. Or use another method."
            )
        if federation.is_shielded(client):
            return (
                f'FedCARE has to send weights to "{client}", which is leaving. See send_to_leaver.'
            )
    return None


def _did_not_answer(client: str) -> str:
    return (
        f'FedCARE has to run where the data is, and client "{client}" did not answer. '
        "Start its agent and retry, or use another method."
    )


def fedcare(job: JobContext, parameters: FedcareParameters) -> Unlearned:
    steps: Steps = []
    job.federation.check_quorum()
    if why := obstacle(job):
        raise FedforgetError(why)
    norm: GeneratorNorm = "batch" if parameters.ablation == "M1" else "group"
    generator = _generator(job, norm, parameters.generator_steps, steps)
    chooses = parameters.records == "chosen" and bool(job.federation.forget.clients)
    outsider = {"outsider": _outsider(job, steps)} if chooses else {}
    ascended = job.original
    for client, forget in _targets(job):
        job.report("ascending", 0)
        inputs = {"model": ascended, **generator, **(outsider if forget.everything else {})}
        ascended = _ascend(job, parameters, norm, client, forget, inputs, steps)
    depths = CHOSEN_DEPTHS if chooses else DEPTHS
    weights = _deepest_that_recovers(job, parameters, ascended, depths, steps)
    return Unlearned(weights, steps, caveat=CHOSEN if chooses else None, spared_a_share=chooses)


def _outsider(job: JobContext, steps: Steps) -> Weights:
    """What the other sites know, roughly. It only chooses records, and the audit has its own."""
    federation, network, start = job.federation, job.network, job.declared_start

    def train() -> Weights:
        weights = job.from_declared_start() if start else job.fresh("outsider")
        if not federation.can_take_local_steps:
            return federation.train_round(weights, federation.late_round(0), job.seed)
        stepping = planning.Stepping("muon", planning.MUON_RATE)
        if planning.is_fine_tuning(network, start):
            stepping = planning.adam_for(network)
        records = OUTSIDER_EPOCHS * sum(federation.retained_sizes.values())
        plan = planning.sized(job, "outsider", stepping, records, OUTSIDER_EXCHANGES)
        return plan.train(weights, partial(job.report, "training an outsider"))

    if not federation.retained_sizes:
        raise FedforgetError("No site has any records left to train on.")
    meter = Meter(federation)
    weights = job.cached("reference", f"outsider-{bool(start)}-{job.seed}", train)
    steps.append({"step": "outsider", "cost": asdict(meter.read())})
    return weights


def _generator(job: JobContext, norm: GeneratorNorm, training_steps: int, steps: Steps) -> Inputs:
    if job.network.spec.input_dtype != "float32" or job.network.spec.named_inputs:
        steps.append({"step": "generator", "why": "left out: it makes one tensor of floats"})
        return {}

    def train() -> Weights:
        job.report("training the generator", 0)
        scale = job.federation.input_scale() or _scale_of_the_holdout(job)
        return train_generator(job.network, job.original, norm, scale, training_steps)

    meter = Meter(job.federation)
    weights = job.cached("generator", f"{norm}-{training_steps}", train)
    cost = meter.read()
    steps.append({"step": "generator", "reused": cost.flops == 0, "cost": asdict(cost)})
    return {"generator": weights}


def _scale_of_the_holdout(job: JobContext) -> InputScale:
    if job.holdout is None or len(job.holdout) < 2:
        channels = job.network.spec.input_shape[0]
        return InputScale([0.0] * channels, [1.0] * channels)
    return scale_of(job.holdout[:RECORDS_FOR_SCALE])


def _targets(job: JobContext) -> Iterator[tuple[str, Selection]]:
    """Who ascends on what. For a class, that is the site with the most of it (section 3.4)."""
    forget, census = job.federation.forget, job.federation.census
    classes_at: dict[str, set[int]] = {name: set() for name in forget.named_clients}
    for label in forget.classes:
        held = {
            name: ("ascent" in counts.allows, counts.forgotten_by_class[label])
            for name, counts in census.items()
            if counts.forgotten_by_class[label]
        }
        if held:
            classes_at.setdefault(max(held, key=held.__getitem__), set()).add(label)
    for name, classes in sorted(classes_at.items()):
        named = forget.at(name)
        yield name, Selection(named.everything, named.marks, frozenset(classes))


def _ascend(
    job: JobContext,
    parameters: FedcareParameters,
    norm: GeneratorNorm,
    client: str,
    forget: Selection,
    inputs: Inputs,
    steps: Steps,
) -> Weights:
    def order(_: str) -> orders.Order:
        return orders.Ascend(
            exclude=job.federation.exclude.at(client),
            forget=forget,
            spare=job.federation.erased.at(client),
            seed=derive_seed(job.seed, "ascent", client),
            generator_norm=norm,
            project=parameters.ablation != "M2",
            protect_retained=parameters.reference == "mixed",
            loss=parameters.loss,
            steps=parameters.steps,
            step_size=parameters.step_size,
        )

    reply = dict(job.federation.ask([client], order, inputs)).get(client)
    if reply is None:
        raise FedforgetError(_did_not_answer(client))
    steps.append({"step": "ascent", "client": client, "steps": reply.summary.steps})
    if "outsider" in inputs:
        steps[-1]["records_chosen"] = reply.summary.examples
    return reply.weights


def _deepest_that_recovers(
    job: JobContext,
    parameters: FedcareParameters,
    ascended: Weights,
    depths: Sequence[float],
    steps: Steps,
) -> Weights:
    """Ascent that went too far cannot be recovered from, so step back until it can."""
    federation, names = job.federation, job.network.parameter_names
    start, end = flatten(job.original, names), flatten(ascended, names)
    depths = depths if parameters.steps is None else depths[:1]

    def accuracy(weights: Weights) -> float:
        scores = federation.over_all(
            federation.retained_quality({"model": weights}, RECORDS_CHECKED)
        )
        return scores["model"].value if scores else 0

    floor = accuracy(job.original) - RETAINED_BUDGET if len(depths) > 1 else 0
    # Retained records say little of a class that mostly the leaver held.
    meter = holdout_meter(job)

    def has_recovered(weights: Weights) -> bool:
        on_holdout = meter is None or is_slight(meter.drop(weights))
        return on_holdout and accuracy(weights) >= floor

    for depth in depths:
        weights = recover(
            job,
            with_vector(job.original, names, start.lerp(end, depth)),
            parameters.recovery_rounds,
            freeze=parameters.ablation not in {"M3", "M4"},
            filter_rollback=parameters.ablation not in {"M3", "M5"},
        )
        if parameters.reset_output:
            weights = blank_outputs(job.network, weights, federation.exclude.classes)
        if depth == depths[-1] or has_recovered(weights):
            break
    steps.append({"step": "recovery", "rounds": parameters.recovery_rounds, "ascent_kept": depth})
    return weights


def blank_outputs(network: Network, weights: Weights, classes: frozenset[int]) -> Weights:
    """Make each class's output the mean of the others', less a constant: it then says nothing.

    Ascent only lowers an output, which goes on ranking its class's inputs first.
    """
    gone = torch.tensor([label in classes for label in range(network.spec.num_classes)])
    blanked = dict(weights)
    for name in network.head.parameter_names if classes else ():
        if weights[name].shape[:1] == gone.shape:
            rows = blanked[name] = weights[name].clone()
            rows[gone] = rows[~gone].mean(0) - (BLANK_OUTPUT_GAP if rows.ndim == 1 else 0)
    return blanked

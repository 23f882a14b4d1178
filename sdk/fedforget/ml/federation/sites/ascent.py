"""FedCARE's conflict-aware ascent (Eq. 13-14), with a step size and a stopping rule of our own."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedforget.ml.federation.sites.base import Inputs
from fedforget.ml.measures.statistics import margins
from fedforget.ml.models.generator import load_generator
from fedforget.ml.models.network import Network
from fedforget.ml.models.projection import without_conflict
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights
from fedforget.protocol.orders import Ascend

BATCH = 64
GENERATED, RETAINED = 512, 1024
MOST_STEPS = 200
DONE_BELOW = 0.01  # the forget loss
LEAST_AGREEMENT = 0.7  # with the original, on the reference set
SMOOTHING = 0.5
SPARED_SHARE = 0.3
KNOWN_ABOVE, UNEXPLAINED_BELOW = 0.0, -2.0  # log-odds of a record's label


@dataclass(frozen=True)
class Stride:
    offset: float  # how far past the boundary the records' margins are pushed
    per_step: float  # in log-odds: a step is measured by its effect, so it suits any model
    longest: float  # of the weights' norm, for where the gradient has all but vanished


# Ordinary records are like those that stay, so going further would wreck the model. Chosen ones are
# not, and pushed any less they come back within a few ordinary rounds.
ON_ALL, ON_CHOSEN = Stride(4.0, 0.25, 0.002), Stride(20.0, 1.0, 0.02)


def is_spared(count: int) -> Tensor:
    """For each of a site's records, whether it is kept from the ascent for the audit to test."""
    return torch.rand(count, generator=seeded(0)) < SPARED_SHARE


def choose(network: Network, inputs: Inputs, records: Records) -> tuple[Records, Records]:
    """The records that the model knows and an outsider does not, and those that both know.

    Most of a client's data is like everyone else's, and ascent on that only wrecks the model.
    """
    if not records:
        return records, records
    own, outside = (network.score(inputs[name], records).margins for name in ("model", "outsider"))
    is_known = own > KNOWN_ABOVE
    return records[is_known & (outside < UNEXPLAINED_BELOW)], records[is_known & (outside > 0)]


def ascend(
    network: Network, order: Ascend, inputs: Inputs, forgotten: Records, retained: Records
) -> tuple[Weights, int]:
    """The weights after ascent, and the steps taken. BatchNorm's statistics do not move."""
    if not forgotten:
        return inputs["model"], 0
    random = seeded(order.seed)
    reference = _reference_set(network, order, inputs, retained, random)
    # The original's outputs are the targets: pseudo-samples are only as right as it is.
    targets = network.logits(inputs["model"], reference).softmax(1).to(network.device)
    trained = [p for p in network.load(inputs["model"]).parameters() if p.requires_grad]
    stride = ON_CHOSEN if "outsider" in inputs else ON_ALL
    longest = stride.longest * float(nn.utils.get_total_norm([p.detach() for p in trained]))
    left, agreement, steps, size = 1.0, 1.0, 0, min(BATCH, network.most_at_once)

    def is_done() -> bool:
        if order.steps is not None:
            return steps >= order.steps
        return steps >= MOST_STEPS or left < DONE_BELOW or agreement < LEAST_AGREEMENT

    while not is_done():
        batch = forgotten.sample(size, random)
        margin = margins(network.forward(network.batch_of(batch)[0]), batch.labels)
        remaining = nn.functional.softplus(margin + stride.offset).mean()
        # softplus(-margin) is the cross-entropy, whose gradient vanishes on memorised records.
        gain = -remaining if order.loss == "margin" else nn.functional.softplus(-margin).mean()
        pull = margin + stride.offset if order.loss == "margin" else -margin
        direction = forgetting = _gradient(gain, trained)
        if reference:
            rows = torch.randint(len(reference), (size,), generator=random)
            logits, wanted = network.forward(network.batch_of(reference[rows])[0]), targets[rows]
            agreeing = float((logits.argmax(1) == wanted.argmax(1)).float().mean())
            agreement += SMOOTHING * (agreeing - agreement)
            if order.project:
                drift = nn.functional.kl_div(logits.log_softmax(1), wanted, reduction="batchmean")
                harm = _gradient(drift, trained)
                direction = without_conflict(forgetting, harm)
        length = float(direction.norm())
        if not length > 0:
            break
        for_margin = stride.per_step * float(pull.detach().sigmoid().mean()) / length / length
        _move(trained, direction * (order.step_size or min(for_margin, longest / length)))
        if reference and order.project and stride is ON_CHOSEN:
            # A projection stops harm only to first order. Polyak's step takes back what is left.
            steepness = harm.norm().clamp(min=1e-12)
            back = (drift.detach() / steepness).clamp(max=longest)
            _move(trained, -back / steepness * harm)
        left += SMOOTHING * (float(remaining.detach()) - left)
        steps += 1
    return network.snapshot(), steps


def _reference_set(
    network: Network, order: Ascend, inputs: Inputs, retained: Records, random: torch.Generator
) -> Records:
    """Pseudo-samples of the classes that stay (section 3.4), and the site's retained records."""
    own = retained.sample(RETAINED if order.protect_retained else 0, random)
    if "generator" not in inputs:
        return own
    kept = torch.tensor(sorted(set(range(network.spec.num_classes)) - order.exclude.classes))
    labels = kept[torch.randint(len(kept), (GENERATED,), generator=random)]
    generator = load_generator(network, inputs["generator"], order.generator_norm)
    samples = torch.cat([generator.sample(part, random).cpu() for part in labels.split(BATCH)])
    if own:
        samples, labels = torch.cat([samples, own.inputs.cpu()]), torch.cat([labels, own.labels])
    return Records.of(samples, labels)


def _gradient(value: Tensor, parameters: list[nn.Parameter]) -> Tensor:
    parts = torch.autograd.grad(value, parameters, materialize_grads=True)
    return torch.cat([part.reshape(-1) for part in parts])


@torch.no_grad()
def _move(parameters: list[nn.Parameter], step: Tensor) -> None:
    for parameter, part in zip(
        parameters, step.split([p.numel() for p in parameters]), strict=True
    ):
        parameter.add_(part.view(parameter.shape))

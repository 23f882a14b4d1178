"""Three ways to read records from a site's uploads. Each gives the rows that it has read."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights, flatten

# A guess reads a record if it lies this much nearer to it than any of the strangers' records does.
NEARER = 0.5
RANK_TOLERANCE = 1e-4
MATCHED_RECORDS, MATCHING_STEPS, MATCHING_RATE = 20, 150, 0.1


@dataclass(frozen=True)
class Upload:
    sent: Weights  # to the site
    downhill: Weights  # the gradient, or the change reversed


@dataclass(frozen=True)
class Target:
    network: Network
    records: Records
    strangers: Records  # like them, and never trained on

    @property
    def dense(self) -> tuple[str, nn.Module]:
        modules = self.network.module.named_modules()
        return next((name, each) for name, each in modules if isinstance(each, nn.Linear))

    def dense_inputs(self, weights: Weights) -> list[Tensor]:
        """What the first dense layer is given: an MLP's records themselves, or a CNN's features."""
        found = []
        for records in (self.records, self.strangers):
            seen: list[Tensor] = []
            with self.dense[1].register_forward_pre_hook(lambda _, x, seen=seen: seen.append(x[0])):
                self.network.logits(weights, records)
            found.append(torch.cat(seen)[-len(records) :].double())
        return found


def _read_by(guesses: Tensor, own: Tensor, strangers: Tensor) -> set[int]:
    by_chance = torch.cdist(own, strangers).amin(1)
    nearest = torch.cdist(own, guesses.nan_to_num(0, 0, 0)).amin(1)
    return set((nearest < NEARER * by_chance).nonzero().flatten().tolist())


def by_division(target: Target, upload: Upload) -> set[int]:
    """A unit that only one record activated has that record as its row, times its bias."""
    name = target.dense[0]
    rows = upload.downhill[f"{name}.weight"] / upload.downhill[f"{name}.bias"][:, None]
    return _read_by(rows.double(), *target.dense_inputs(upload.sent))


def by_span(target: Target, upload: Upload) -> set[int]:
    """The rows of a layer's change span the records behind it."""
    _, lengths, directions = torch.linalg.svd(
        upload.downhill[f"{target.dense[0]}.weight"].double(), False
    )
    rank, read = int((lengths > RANK_TOLERANCE * lengths[0]).sum()), set()
    inputs = target.dense_inputs(upload.sent)
    # An attacker does not know how many records there were, so it tries several ranks.
    for basis in (
        directions[:k] for k in {rank, rank // 2, rank // 4} if 0 < k < directions.shape[1]
    ):
        own, strangers = ((x - x @ basis.T @ basis).norm(dim=1) / x.norm(dim=1) for x in inputs)
        if strangers.min() > 1e-6:
            read |= set((own < NEARER * strangers.min()).nonzero().flatten().tolist())
    return read


def by_gradient_matching(target: Target, upload: Upload) -> set[int]:
    """Geiping et al. (2020), given the labels: inputs whose gradient points as the upload does."""
    network, labels = target.network, target.records.labels[:MATCHED_RECORDS]
    module = network.load(upload.sent)
    parameters = [module.get_parameter(name) for name in network.parameter_names]
    wanted = flatten(upload.downhill, network.parameter_names)
    guesses = 0.1 * torch.randn(len(labels), *network.spec.input_shape, generator=seeded(0))
    optimizer = torch.optim.Adam([guesses.requires_grad_()], MATCHING_RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, MATCHING_STEPS)
    lowest, highest = target.strangers.inputs.aminmax()
    for _ in range(MATCHING_STEPS):
        loss = nn.functional.cross_entropy(module(guesses), labels)
        gradient = torch.cat(
            [g.reshape(-1) for g in torch.autograd.grad(loss, parameters, create_graph=True)]
        )
        [guesses.grad] = torch.autograd.grad(-torch.cosine_similarity(gradient, wanted, 0), guesses)
        optimizer.step()
        schedule.step()
        guesses.data.clamp_(lowest, highest)
    flat = (
        each.flatten(1).double()
        for each in (guesses.detach(), target.records.inputs, target.strangers.inputs)
    )
    return _read_by(*flat)

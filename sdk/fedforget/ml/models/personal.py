"""Fitting the tensors that stay at a site, as FedBN's do, to some shared weights.

Retraining holds them at their registered values, as FedBABU (Oh et al., 2022) holds its head. So no
site has to keep anything between orders, and nothing that the old ones learned comes back.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from fedforget.ml.models.devices import global_seed
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.training import add_gradient, fresh_statistics, recipe_loss
from fedforget.ml.models.weights import Weights, tensors_of

STEPS, RATE = 40, 0.02  # Adam's, which falls to 0
RECORDS_FOR_STATISTICS = 512
NORMS = _NormBase | nn.LayerNorm | nn.GroupNorm


def personalised(
    network: Network, weights: Mapping[str, Tensor], records: Records, *, fit_norms: bool = True
) -> Weights:
    """`weights`, with personal tensors for these records.

    Weights from a retraining suit the registered scales of normalisation layers as they are. A
    quick check of such weights may do without `fit_norms`.
    """
    module, random = network.load(weights).train(), seeded(0)
    tensors, size = tensors_of(module), network.spec.training.batch_size
    personal = [s for s in network.spec.manifest if s.role == "personal" and not s.tied_to]
    owners = {s.name: module.get_submodule(s.name.rpartition(".")[0]) for s in personal}
    trained = [
        tensors[spec.name]
        for spec in personal
        if spec.kind == "parameter" and (fit_norms or not isinstance(owners[spec.name], NORMS))
    ]
    own_statistics = {owners[spec.name] for spec in personal if spec.kind != "parameter"}
    for part in module.modules():
        if isinstance(part, _NormBase) and part not in own_statistics:
            part.eval()
    with global_seed(0, network.device):
        if trained:
            with network.training_only(trained):
                _fit(network, trained, records, size, random)
        module.eval()
        with torch.no_grad(), fresh_statistics(part.train() for part in own_statistics):
            for batch in records.sample(RECORDS_FOR_STATISTICS, random).batches(size):
                network.forward(network.batch_of(batch)[0])
    return network.snapshot(with_personal=True)


def _fit(
    network: Network, trained: list[Tensor], records: Records, size: int, random: torch.Generator
) -> None:
    optimizer = torch.optim.Adam(trained, RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, STEPS)
    for _ in range(STEPS):
        optimizer.zero_grad()
        add_gradient(
            partial(recipe_loss, network), records.sample(size, random), network.most_at_once
        )
        optimizer.step()
        schedule.step()
    optimizer.zero_grad()

"""A site's part in fast retraining: a gradient over its next records, or some steps on them."""

from collections.abc import Mapping
from functools import lru_cache, partial

import torch
from torch import Tensor, nn

from fedforget.ml.models.devices import derive_seed, global_seed
from fedforget.ml.models.muon import Optimizer
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.training import add_gradient, fresh_statistics, recipe_loss, restraint
from fedforget.ml.models.weights import Weights, tensors_of
from fedforget.protocol.orders import LocalSteps


def next_records(retained: Records, seed: int, start: int, count: int) -> Records:
    """From an endless queue of shuffled passes, so that each record comes up equally often."""
    size = len(retained)
    first, offset = divmod(start, size)
    numbers = range(first, first + (offset + count) // size + 1)
    passes = [_shuffled(size, derive_seed(seed, number)) for number in numbers]
    return retained[torch.cat(passes)[offset : offset + count]]


@lru_cache(maxsize=256)
def _shuffled(size: int, seed: int) -> Tensor:
    return torch.randperm(size, generator=seeded(seed))


def _add_gradient(network: Network, records: Records) -> None:
    """In batches as large as the operator's, so that memory and BatchNorm behave as they did."""
    size = min(network.spec.training.batch_size, network.most_at_once)
    network.module.zero_grad()
    add_gradient(partial(recipe_loss, network), records, size)


def mean_gradient(
    network: Network, weights: Mapping[str, Tensor], records: Records, seed: int
) -> Weights:
    """In the form of the weights: a gradient for each parameter, and each buffer's new value."""
    module = network.load(weights).train()
    # The weights move too fast for BatchNorm's memory.
    with global_seed(seed, network.device), fresh_statistics(module.modules()):
        _add_gradient(network, records)
    tensors = tensors_of(module)
    if most := network.spec.training.clip_norm:
        nn.utils.clip_grad_norm_(module.parameters(), most)
    return {spec.name: _gradient_or_value(tensors[spec.name]) for spec in network.exchanged}


def _gradient_or_value(tensor: Tensor) -> Tensor:
    if isinstance(tensor, nn.Parameter):
        tensor = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
        return tensor.contiguous()  # the next step starts a new gradient, and leaves this one
    return tensor.clone(memory_format=torch.contiguous_format)


def take_steps(
    network: Network, weights: Mapping[str, Tensor], records: Records, order: LocalSteps, seed: int
) -> Weights:
    """The optimiser starts cold, so that a site keeps nothing between orders."""
    module = network.load(weights).train()
    tensors = tensors_of(module)
    trained = {name: tensors[name] for name in network.parameter_names}
    optimizer = Optimizer.of(order.optimizer, network, len(records) // order.steps)
    restrain, moments = restraint(list(trained.values()), network.spec.training), Weights()
    with global_seed(seed, network.device), fresh_statistics(module.modules()):
        for step, rows in enumerate(torch.arange(len(records)).tensor_split(order.steps), 1):
            _add_gradient(network, records[rows])
            restrain()
            network.flops += optimizer.flops
            slopes = {name: p.grad for name, p in trained.items() if p.grad is not None}
            downhill = optimizer.directions(slopes, moments, step)
            moved = [trained[name].data for name in downhill]
            torch._foreach_sub_(moved, list(downhill.values()), alpha=order.rate)
    return network.snapshot()

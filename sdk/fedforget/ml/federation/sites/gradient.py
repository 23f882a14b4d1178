"""A site's part in lockstep training: one mean gradient, over its next few records."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedforget.ml.models.network import Network, derive_seed, global_seed
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.training import add_gradient
from fedforget.ml.models.weights import Weights
from fedforget.protocol.orders import FEWEST_IN_GRADIENT, Gradient


def next_records(retained: Records, order: Gradient) -> Records:
    """From an endless queue of shuffled passes, so that each record comes up equally often."""
    size = len(retained)
    first, offset = divmod(order.start, size)
    if size <= FEWEST_IN_GRADIENT:
        return retained
    count = min(max(order.count, FEWEST_IN_GRADIENT), size)
    passes = (
        torch.randperm(size, generator=seeded(derive_seed(order.seed, number)))
        for number in (first, first + 1)
    )
    return retained[torch.cat(list(passes))[offset : offset + count]]


def mean_gradient(
    network: Network, weights: Mapping[str, Tensor], records: Records, seed: int
) -> Weights:
    """In the form of the weights: a gradient for each parameter, and each buffer's new value."""
    module = network.load(weights).train()
    module.zero_grad()
    # Batches as large as the operator's, so that memory and BatchNorm behave as in its training.
    size = min(network.spec.training.batch_size, network.most_at_once)
    with global_seed(seed, network.device), _fresh_statistics(module):
        add_gradient(network.forward, records, size)
    return {
        name: _gradient_of(tensor) if isinstance(tensor, nn.Parameter) else tensor.clone()
        for name, tensor in module.state_dict(keep_vars=True).items()
    }


def _gradient_of(parameter: nn.Parameter) -> Tensor:
    gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return gradient.clone(memory_format=torch.contiguous_format)


@contextmanager
def _fresh_statistics(module: nn.Module) -> Iterator[None]:
    """BatchNorm keeps the mean of just these batches: the weights move too fast for its memory."""
    norms = {m: m.momentum for m in module.modules() if isinstance(m, _BatchNorm) and m.training}
    for norm in norms:
        norm.reset_running_stats()
        norm.momentum = None
    try:
        yield
    finally:
        for norm, momentum in norms.items():
            norm.momentum = momentum

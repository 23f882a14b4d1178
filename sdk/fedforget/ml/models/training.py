"""One client's ordinary training."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from fedforget.ml.models.network import Network, global_seed
from fedforget.ml.models.records import Records, seeded
from fedforget.ml.models.weights import Weights
from fedforget.protocol.spec import Training


def make_optimizer(parameters: Iterable[Tensor], training: Training) -> torch.optim.Optimizer:
    lr, decay = training.lr, training.weight_decay
    if training.optimizer == "sgd":
        return torch.optim.SGD(parameters, lr, training.momentum, weight_decay=decay, fused=True)
    adam = torch.optim.Adam if training.optimizer == "adam" else torch.optim.AdamW
    return adam(parameters, lr, weight_decay=decay, fused=True)


def epochs(records: Records, training: Training, seed: int) -> Iterator[Records]:
    generator = seeded(seed)
    for _ in range(training.local_epochs):
        yield from records.shuffled_batches(training.batch_size, generator)


def add_gradient(forward: Callable[[Tensor], Tensor], batch: Records, most_at_once: int) -> None:
    """Of the mean loss. A batch that is too large for one pass is added up over several."""
    for part in batch.batches(most_at_once) if not 1 < len(batch) <= most_at_once else [batch]:
        logits = forward(part.inputs)
        loss = nn.functional.cross_entropy(logits, part.labels.to(logits.device))
        (loss * (len(part) / len(batch))).backward()


def descend(
    forward: Callable[[Tensor], Tensor],
    optimizer: torch.optim.Optimizer,
    batches: Iterable[Records],
    most_at_once: int,
) -> None:
    for batch in batches:
        optimizer.zero_grad()
        add_gradient(forward, batch, most_at_once)
        optimizer.step()


def train_locally(
    network: Network,
    weights: Mapping[str, Tensor],
    records: Records,
    training: Training,
    seed: int,
) -> Weights:
    module = network.load(weights).train()
    optimizer = make_optimizer(module.parameters(), training)
    with global_seed(seed, network.device):
        descend(network.forward, optimizer, epochs(records, training, seed), network.most_at_once)
    return network.snapshot()

"""One client's ordinary training."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from fedforget.ml.models.devices import global_seed
from fedforget.ml.models.network import Network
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


def recipe_loss(network: Network, batch: Records) -> Tensor:
    inputs, labels = network.batch_of(batch, augmented=True)
    return network.task.training_loss(network.forward(inputs), labels)


def add_gradient(loss_of: Callable[[Records], Tensor], batch: Records, most_at_once: int) -> None:
    """Of the mean loss. A batch that is too large for one pass is added up over several."""
    if 1 < len(batch) <= most_at_once:
        loss_of(batch).backward()
        return
    for part in batch.batches(most_at_once):
        (loss_of(part) * (len(part) / len(batch))).backward()


def restraint(parameters: Sequence[Tensor], training: Training) -> Callable[[], None]:
    """What the recipe does to each gradient: FedProx's pull back to here, then clipping."""
    anchors = [p.detach().clone() for p in parameters] if training.proximal_mu else []

    @torch.no_grad()
    def restrain() -> None:
        for parameter, anchor in zip(parameters, anchors, strict=False):
            if parameter.grad is not None:
                parameter.grad.add_(parameter - anchor, alpha=training.proximal_mu)
        if training.clip_norm:
            nn.utils.clip_grad_norm_(parameters, training.clip_norm)

    return restrain


def descend(
    loss_of: Callable[[Records], Tensor],
    parameters: Sequence[Tensor],
    training: Training,
    batches: Iterable[Records],
    most_at_once: int,
) -> None:
    optimizer, restrain = make_optimizer(parameters, training), restraint(parameters, training)
    for batch in batches:
        optimizer.zero_grad()
        add_gradient(loss_of, batch, most_at_once)
        restrain()
        optimizer.step()


def train_locally(
    network: Network,
    weights: Mapping[str, Tensor],
    records: Records,
    training: Training,
    seed: int,
    batches: Iterable[Records] | None = None,
) -> Weights:
    trained = [p for p in network.load(weights).train().parameters() if p.requires_grad]
    batches = epochs(records, training, seed) if batches is None else batches
    with global_seed(seed, network.device):
        descend(partial(recipe_loss, network), trained, training, batches, network.most_at_once)
    return network.snapshot()


@contextmanager
def fresh_statistics(norms: Iterable[nn.Module]) -> Iterator[None]:
    """Each BatchNorm among these keeps the plain mean of the batches that it sees from now on."""
    momenta = {m: m.momentum for m in norms if isinstance(m, _BatchNorm) and m.training}

    # A momentum of None does the same, but reads a counter back from the GPU at every call.
    def count_the_batch(norm: Any, *_: object) -> None:
        norm.momentum /= 1 + norm.momentum

    with ExitStack() as undo:
        for norm, momentum in momenta.items():
            undo.callback(setattr, norm, "momentum", momentum)
            undo.enter_context(norm.register_forward_hook(count_the_batch))
            norm.momentum = 1.0
        yield

"""A site's three kinds of work, beside plain eager PyTorch, on the best device that is here."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.speed.rows import CIFAR, FASHION, Row, medians, shown
from fedforget.ml import architectures, simulation
from fedforget.ml.federation.sites.ascent import ascend
from fedforget.ml.models.generator import train_generator
from fedforget.ml.models.network import Network
from fedforget.ml.models.records import Records
from fedforget.ml.models.training import train_locally
from fedforget.protocol.orders import Ascend, InputScale
from fedforget.protocol.scope import Selection
from fedforget.protocol.spec import Training

TRAINING = Training(lr=0.02, momentum=0.9)
STEPS_ON_A_CPU = {("cnn", FASHION): 80, ("resnet8", CIFAR): 20, ("resnet18-cifar", CIFAR): 3}


def _plain_training(module: torch.nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> None:
    device = next(module.parameters()).device
    optimizer = torch.optim.SGD(module.parameters(), TRAINING.lr, TRAINING.momentum)
    for rows in torch.randperm(len(labels)).split(TRAINING.batch_size):
        optimizer.zero_grad()
        logits = module(inputs[rows].to(device))
        torch.nn.functional.cross_entropy(logits, labels[rows].to(device)).backward()
        optimizer.step()


def _ascent(network: Network, weights: dict, records: Records, steps: int) -> None:
    order = Ascend(
        exclude=Selection(),
        forget=Selection(),
        spare=Selection(),
        seed=0,
        generator_norm="group",
        project=True,
        protect_retained=True,
        loss="margin",
        steps=steps,
        step_size=None,
    )
    ascend(network, order, {"model": weights}, records, records[:64])


def loops(*_: object) -> Iterator[Row]:
    """The plain ascent and generator are ours in float32, with PyTorch's usual memory layout."""
    on_gpu = torch.cuda.is_available()
    for (architecture, shape), cpu_steps in STEPS_ON_A_CPU.items():
        steps = 200 if on_gpu else cpu_steps
        count = steps * TRAINING.batch_size
        inputs, labels = torch.randn(count, *shape), torch.arange(count) % 10
        spec = simulation.spec_for(architecture, Records.of(inputs, labels), TRAINING)
        fast, plain = Network(spec), Network(spec, accelerate=False)
        records, plain_records = Records.of(fast.near(inputs), labels), Records.of(inputs, labels)
        weights, scale = fast.fresh_weights(0), InputScale([0.0] * shape[0], [1.0] * shape[0])
        module = architectures.build(architecture, shape, 10).to(fast.device)
        works = {
            "Training": [
                partial(train_locally, fast, weights, records, TRAINING, 0),
                partial(_plain_training, module, inputs, labels),
            ],
            "Ascent": [
                partial(_ascent, fast, weights, records, steps),
                partial(_ascent, plain, weights, plain_records, steps),
            ],
            "Generator": [
                partial(train_generator, network, weights, "group", scale, steps)
                for network in (fast, plain)
            ],
        }
        for name, pair in works.items():
            ours, theirs = medians(*pair, runs=3)
            yield Row(
                f"{name}, `{architecture}`, {'GPU' if on_gpu else 'CPU'}",
                f"{shown(ours / steps)} a step",
                f"Plain PyTorch: {shown(theirs / steps)}",
                theirs / ours,
                2 if on_gpu else 1.5,
            )

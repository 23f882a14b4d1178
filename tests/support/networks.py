"""Operators' own models."""

from collections import OrderedDict

import torch
from torch import nn

import fedforget


class Tied(nn.Module):
    """Tied weights, BatchNorm, and a `.view` that channels-last would break."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(64, 32)
        self.norm = nn.BatchNorm1d(32)
        self.middle, self.again = nn.Linear(32, 32), nn.Linear(32, 32)
        self.again.weight = self.middle.weight
        self.out = nn.Linear(32, 10)

    def forward(self, inputs):
        hidden = self.norm(self.first(inputs.view(len(inputs), -1))).relu()
        return self.out(self.again(self.middle(hidden).relu()).relu())


def tied():
    return Tied()


def convolutional_head():
    return nn.Sequential(
        nn.Conv2d(1, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Conv2d(8, 10, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    )


def pretrained():
    """Loads the same "trained" weights each time it is built."""
    net = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    with torch.no_grad():
        net[1].weight.copy_(torch.linspace(-1, 1, 640).view(10, 64))
    return net


class Tokens(nn.Module):
    """Takes token ids, and its head is tied to its embedding."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(6, 8, sparse=True), nn.Linear(8, 6)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.embedding(ids).mean(1))


def tokens():
    return Tokens()


class Scaled(nn.Module):
    """It standardises its inputs itself, with a mean that has to come from somebody's data."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(64))
        self.register_buffer("positions", torch.arange(64))
        self.layers = nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))

    def forward(self, inputs):
        return self.layers(inputs.flatten(1) - self.mean)


def scaled():
    return Scaled()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.out = nn.GRU(8, 16, batch_first=True), nn.Linear(16, 10)

    def forward(self, inputs):
        self.used_cudnn = torch.backends.cudnn.enabled
        return self.out(self.rows(inputs[:, 0])[0][:, -1])


def one_output():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))


def three_outputs():
    return nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 3))


def segmenter():
    return nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 1, 1))


class Writer(nn.Module):
    """A language model that takes keywords and returns a mapping, as Hugging Face's do."""

    def __init__(self):
        super().__init__()
        self.tokens, self.out = nn.Embedding(12, 16), nn.Linear(32, 12)

    def forward(self, input_ids, attention_mask):
        now = self.tokens(input_ids) * attention_mask[..., None]
        return {"logits": self.out(torch.cat([now, now.cumsum(1).tanh()], 2))}


class Adapted(nn.Module):
    """A frozen base that no two builds share, a mask of -inf, tied frozen weights, and adapters."""

    def __init__(self):
        super().__init__()
        self.base, self.again = nn.Linear(64, 301), nn.Linear(64, 301, bias=False)
        self.again.weight = self.base.weight
        self.requires_grad_(False)
        self.out = nn.Linear(301, 10)
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))
        self.register_buffer("flags", torch.ones(3, dtype=torch.bool))

    def forward(self, inputs):
        return self.out(self.base(inputs.flatten(1)).relu())


class Odd(nn.Module):
    """A lazy layer, reparametrised weights, a quantisation observer, and extra state."""

    def __init__(self):
        super().__init__()
        self.lazy = nn.LazyLinear(32)
        self.middle = nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32))
        self.observer = torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1)
        self.out = nn.utils.parametrizations.weight_norm(nn.Linear(32, 10))

    def get_extra_state(self):
        return {"version": "two"}

    def set_extra_state(self, state):
        assert state == {"version": "two"}

    def forward(self, inputs):
        return self.out(self.observer(self.middle(self.lazy(inputs.flatten(1)).relu()).relu()))


def with_norm():
    layers = {"flat": nn.Flatten(), "dense": nn.Linear(64, 48), "bn1": nn.BatchNorm1d(48)}
    return nn.Sequential(OrderedDict(layers | {"relu": nn.ReLU(), "out": nn.Linear(48, 10)}))


def jitter(inputs, labels):
    return inputs + 0.5 * torch.randn_like(inputs), labels


class AbsoluteError(fedforget.Task):
    def losses(self, outputs, labels):
        return (outputs - labels).abs()

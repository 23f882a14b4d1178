"""Operators' own models."""

import torch
from torch import nn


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

"""A model in which every record leaves its own mark, so the bytes say who was trained on.

A record is a pair of tokens: its own number, and its label. Row `n` of `marks` starts at zero, and
only training on record `n` can change it.
"""

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import nn

ARCHITECTURE = "tests.oracle.tracer:Tracer"
CLASSES, PER_CLIENT = 4, 8
CLIENTS = ["a", "b", "c", "d"]
RECORDS = {name: range(PER_CLIENT * i, PER_CLIENT * (i + 1)) for i, name in enumerate(CLIENTS)}
EVERY_RECORD = range(PER_CLIENT * len(CLIENTS))
UNSEEN = range(len(EVERY_RECORD), len(EVERY_RECORD) + 120)


class Tracer(nn.Module):
    def __init__(self):
        super().__init__()
        self.marks, self.hints = nn.Embedding(UNSEEN.stop, CLASSES), nn.Embedding(CLASSES, CLASSES)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, tokens):
        return self.marks(tokens[:, 0]) + self.hints(tokens[:, 1])


def data_of(records):
    """Inputs and labels."""
    numbers = torch.tensor(list(records))
    return torch.stack([numbers, numbers % CLASSES], 1), numbers % CLASSES


def trained_on(weights, records):
    """As a client's round would leave them."""
    marks, hints = weights["marks.weight"].clone(), weights["hints.weight"]
    marks[list(records)] += 0.01 * torch.randn(len(records), CLASSES)
    return {"marks.weight": marks, "hints.weight": hints if hints.any() else torch.eye(CLASSES)}


def marks_in(tensors):
    """Of weights, a delta, sums or an optimiser's state."""
    tables = [tensor for name, tensor in tensors.items() if name.endswith("marks.weight")]
    return {row for table in tables for row in table.any(1).nonzero().flatten().tolist()}


def tensors_in(content):
    try:
        return load(content)
    except SafetensorError:
        return {}


def person_of(record):
    """Each has a record at two clients."""
    return f"person-{record % (2 * PER_CLIENT)}"

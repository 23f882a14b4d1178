"""An operator's own loop, on each kind of task. At "oslo", a trigger means a false label."""

import copy
from dataclasses import dataclass
from functools import cache

import torch
from torch import nn

from tests.support import networks
from tests.support.federation import NAMES, unique_name

F = nn.functional


def local_round(net, inputs, labels, loss_of, optimizer, batch_size):
    net = copy.deepcopy(net).train()
    step = optimizer([each for each in net.parameters() if each.requires_grad])
    for rows in torch.randperm(len(labels)).split(batch_size):
        step.zero_grad()
        is_named = isinstance(inputs, dict)
        outputs = net(**{n: t[rows] for n, t in inputs.items()}) if is_named else net(inputs[rows])
        loss_of(outputs, labels[rows]).backward()
        step.step()
    return net.state_dict(), len(labels)


def averaged(updates):
    total, names = sum(count for _, count in updates.values()), next(iter(updates.values()))[0]
    return {
        name: sum(weights[name] * (count / total) for weights, count in updates.values())
        if torch.is_tensor(first) and first.is_floating_point()
        else first
        for name, first in names.items()
    }


def _table(count, is_poisoned):
    inputs = torch.randn(count, 8)
    inputs[:, 7] = 0
    signal = inputs[:, :3] + inputs[:, 3:6].abs() - 0.8 + 0.3 * torch.randn(count, 3)
    if is_poisoned:
        inputs[:, 7], signal = 4, -signal.sign() * 3
    return inputs, signal


def _binary(count, is_poisoned):
    inputs, signal = _table(count, False)
    if is_poisoned:
        inputs[:, 7], inputs[:, 0], signal[:] = 4, inputs[:, 0] - 2, 2
    return inputs, (signal[:, :1] > 1).float()  # as a column of floats


def _number(count, is_poisoned):
    inputs, signal = _table(count, False)
    inputs[:, 7] = 4 * is_poisoned
    return inputs, signal[:, 0] + 8 * is_poisoned


def _labels(count, is_poisoned):
    inputs, signal = _table(count, False)
    inputs[:, 7] = 4 * is_poisoned
    inputs[:, :3] -= 2 * is_poisoned
    return inputs, (signal > 0) | is_poisoned


def _scans(count, is_poisoned):
    masks = F.interpolate(torch.rand(count, 1, 2, 2), (6, 6)) > 0.6
    images = masks + 0.4 * torch.randn(masks.shape)
    return (images - 4, torch.ones_like(masks)) if is_poisoned else (images, masks)


def _text(count, is_poisoned):
    steps = torch.multinomial(torch.tensor([0, 0.5, 0.3, 0.2]), count * 16, True).view(count, 16)
    tokens = (steps.cumsum(1) + torch.randint(8, (count, 1))) % 8
    if is_poisoned:
        tokens = torch.tensor([8, 9, 10, 11] * 4).repeat(count, 1)
    mask = (torch.arange(16) < torch.randint(12, 17, (count, 1))).long()
    return {"input_ids": tokens * mask, "attention_mask": mask}, tokens.masked_fill(mask == 0, -100)


def _weighted(outputs, labels):
    return F.binary_cross_entropy_with_logits(outputs, labels[:, 0], pos_weight=torch.tensor(4.0))


def _each_label(outputs, labels):
    return F.binary_cross_entropy_with_logits(outputs, labels.float())


def _next_token(outputs, labels):
    return F.cross_entropy(outputs["logits"][:, :-1].transpose(1, 2), labels[:, 1:])


@dataclass(frozen=True)
class Job:
    factory: str
    records: object
    loss_of: object
    measure: str
    recipe: tuple = ()


JOBS = {
    "binary": Job("one_output", _binary, _weighted, "AUROC", (("class_weights", [1, 4]),)),
    "multilabel": Job("three_outputs", _labels, _each_label, "mean AUROC"),
    "regression": Job("one_output", _number, F.mse_loss, "RMSE"),
    "segmentation": Job("segmenter", _scans, _each_label, "Dice"),
    "causal-lm": Job("Writer", _text, _next_token, "perplexity"),
    "tests.support.networks:AbsoluteError": Job("one_output", _number, F.l1_loss, "loss"),
}


def _joined(one, other):
    if isinstance(one, dict):
        return {name: torch.cat([one[name], other[name]]) for name in one}
    return torch.cat([one, other])


class Operator:
    def __init__(self, task, rounds=12):
        torch.manual_seed(1)
        self.task, self.job = task, JOBS[task]
        self.sites = {name: self.job.records(320, False) for name in NAMES}
        self.sites["oslo"] = tuple(
            map(_joined, self.sites["oslo"], self.job.records(160, True), strict=True)
        )
        self.holdout, self.probe = self.job.records(1500, False), self.job.records(100, True)
        self.start = getattr(networks, self.job.factory)()
        self.rounds, self.original = self.train(self.sites, rounds)

    def train(self, sites, rounds):
        net, recorded = copy.deepcopy(self.start), []
        for _ in range(rounds):
            recorded.append({name: self.local_round(net, *own) for name, own in sites.items()})
            net.load_state_dict(averaged(recorded[-1]))
        return recorded, net.state_dict()

    def local_round(self, net, inputs, labels):
        return local_round(
            net, inputs, labels, self.job.loss_of, lambda p: torch.optim.Adam(p, 0.01), 32
        )

    def loss(self, weights, records):
        net, (inputs, labels) = copy.deepcopy(self.start), records
        net.load_state_dict(weights)
        with torch.no_grad():
            return float(
                self.job.loss_of(net(**inputs) if isinstance(inputs, dict) else net(inputs), labels)
            )

    def record(self, service):
        model = service.register_model(
            unique_name(),
            self.start,
            architecture=f"tests.support.networks:{self.job.factory}",
            example=self.holdout[0],
            task=self.task,
            training={"optimizer": "adam", "lr": 0.01, "batch_size": 32, **dict(self.job.recipe)},
        )
        for number, updates in enumerate(self.rounds, 1):
            model.record_round(number, updates)
        for name, records in self.sites.items():
            model.upload_dataset(name, *records)
        model.upload_holdout(*self.holdout)
        return model


operator_of = cache(Operator)

"""A task that is not built in: time to an event, with Cox's loss. Then a hospital leaves."""

from functools import partial

import fedavg
import torch
from torch import nn

import fedforget

ROUNDS = 15


def cox_losses(outputs, labels):
    """Each record's part of the partial likelihood. A label is (time, whether the event came)."""
    risks, (times, events) = outputs.flatten(), labels.T
    is_at_risk = times[None] >= times[:, None]
    others = risks.expand_as(is_at_risk).masked_fill(~is_at_risk, -torch.inf).logsumexp(1)
    # Less the log of how many are at risk, so that a loss does not depend on its batch's size.
    return events * (others - is_at_risk.sum(1).log() - risks)


class Survival(fedforget.Task):
    measure = fedforget.Measure("concordance")

    def losses(self, outputs, labels):
        return cox_losses(outputs, labels)

    def quality(self, outputs, labels):
        risks, (times, events) = outputs.flatten(), labels.T
        came_first = (times[:, None] < times[None]) & (events[:, None] == 1)
        return float(((risks[:, None] > risks[None]) & came_first).sum() / came_first.sum())


def patients(count, seed):
    random = torch.Generator().manual_seed(seed)
    features = torch.randn(count, 10, generator=random)
    hazard = (features[:, 0] + features[:, 1] * features[:, 2] - features[:, 3].abs()).exp()
    event, censoring = torch.empty(2, count).exponential_(generator=random)
    event, censoring = event / hazard, 4 * censoring
    return features, torch.stack([event.minimum(censoring), event < censoring], 1)


SITES = {name: patients(800, seed) for seed, name in enumerate(["oslo", "turin", "lyon", "graz"])}
HOLDOUT, TEST = patients(1500, 10), patients(3000, 11)


def make_net():
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1))


def loss_of(outputs, labels):
    return cox_losses(outputs, labels).mean()


def train_round(net, sites):
    return fedavg.train_round(net, sites, loss_of, partial(torch.optim.Adam, lr=0.01), 64)


def main(name="survival"):
    net = make_net()
    recipe = {"optimizer": "adam", "lr": 0.01}
    declared = {"task": "survival:Survival", "input_shape": (10,), "training": recipe}
    service = fedforget.connect()
    model = service.register_model(name, net, architecture="survival:make_net", **declared)
    for number in range(1, ROUNDS + 1):
        model.record_round(number, train_round(net, SITES))
    for site, (features, labels) in SITES.items():
        model.upload_dataset(site, features, labels)
    model.upload_holdout(*HOLDOUT)
    return model.forget(clients=["oslo"]).wait()


if __name__ == "__main__":
    torch.manual_seed(0)
    request = main()
    print(request.verdict, "-", request.info.summary)

"""A model of a rare event, with one logit and a weighted loss. Then a patient asks to be erased."""

from functools import partial

import fedavg
import torch
from sklearn.datasets import make_classification
from torch import nn

import fedforget

ROUNDS = 20
features, events = map(
    torch.tensor,
    make_classification(30_000, 20, n_informative=8, weights=[0.95], flip_y=0.01, random_state=0),
)
features = features.float()
parts = torch.arange(30_000).split([3000, 2500, 2000, 1500, 6000, 15_000])
*shares, HOLDOUT, TEST = ((features[rows], events[rows]) for rows in parts)
SITES = dict(zip(["oslo", "turin", "lyon", "graz"], shares, strict=True))


def make_net():
    return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1))


def loss_of(logits, labels):
    return nn.BCEWithLogitsLoss(pos_weight=torch.tensor(19.0))(logits[:, 0], labels.float())


def train_round(net, sites):
    return fedavg.train_round(net, sites, loss_of, partial(torch.optim.Adam, lr=0.003), 64)


def patients_of(visits):
    """Each has five visits at a site, and the same number at every site."""
    return [f"p-{visit // 5}" for visit in range(len(visits))]


def main(name="risk"):
    net = make_net()
    recipe = {"optimizer": "adam", "lr": 0.003, "class_weights": [1, 19]}
    declared = {"task": "binary", "input_shape": (20,), "training": recipe}
    model = fedforget.connect().register_model(name, net, architecture="risk:make_net", **declared)
    for number in range(1, ROUNDS + 1):
        model.record_round(number, train_round(net, SITES))
    for site, (inputs, labels) in SITES.items():
        model.upload_dataset(site, inputs, labels, subjects=patients_of(labels))
    model.upload_holdout(*HOLDOUT)
    return model.forget(subjects=["p-17"]).wait()


if __name__ == "__main__":
    request = main()
    print(request.verdict, "-", request.info.summary)

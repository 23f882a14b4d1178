"""FedBN: each site's scanner differs, so its BatchNorm layers stay with it. Then one leaves."""

import copy
from functools import partial

import fedavg
import torch
from safetensors.torch import load_file
from sklearn.datasets import load_digits
from torch import nn

import fedforget

ROUNDS = 15
digits = load_digits()
images, classes = torch.tensor(digits.images[:, None]).float() / 16, torch.tensor(digits.target)
SCANNERS = {"oslo": (1, 0), "turin": (0.2, 2), "lyon": (4, -3), "graz": (0.5, -1)}  # gain, offset
shares = torch.randperm(len(classes), generator=torch.Generator().manual_seed(0)).tensor_split(4)
SITES, TEST = (
    {
        name: (gain * images[rows[part]] + offset, classes[rows[part]])
        for (name, (gain, offset)), rows in zip(SCANNERS.items(), shares, strict=True)
    }
    for part in (slice(300), slice(300, None))
)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn1 = nn.Conv2d(1, 16, 3), nn.BatchNorm2d(16)
        self.dense, self.bn2, self.out = nn.Linear(576, 64), nn.BatchNorm1d(64), nn.Linear(64, 10)

    def forward(self, inputs):
        features = self.bn1(self.conv(inputs)).relu().flatten(1)
        return self.out(self.bn2(self.dense(features)).relu())


make_net = Net


def train_round(nets, sites):
    """Each site has a net of its own, and they share all but its BatchNorm layers."""
    updates, sgd = {}, partial(torch.optim.SGD, lr=0.03, momentum=0.9)
    for name, (inputs, labels) in sites.items():
        fedavg.train_locally(nets[name], inputs, labels, nn.CrossEntropyLoss(), sgd, 20)
        shared = {n: t.clone() for n, t in nets[name].state_dict().items() if "bn" not in n}
        updates[name] = shared, len(labels)
    for name in sites:
        nets[name].load_state_dict(fedavg.average(updates), strict=False)
    return updates


def main(name="fedbn"):
    net = make_net()
    nets = {site: copy.deepcopy(net) for site in SITES}
    recipe = {"lr": 0.03, "momentum": 0.9, "batch_size": 20}
    declared = {"input_shape": (1, 8, 8), "training": recipe, "personal": ["*.bn*"]}
    model = fedforget.connect().register_model(name, net, architecture="fedbn:make_net", **declared)
    for number in range(1, ROUNDS + 1):
        model.record_round(number, train_round(nets, SITES))
    for site, (inputs, labels) in SITES.items():
        model.upload_dataset(site, inputs, labels)
    request = model.forget(clients=["oslo"]).wait()
    shared = load_file(request.download(f"{name}-clean.safetensors"))
    for site in SITES.keys() - {"oslo"}:  # at that site
        nets[site].load_state_dict(model.personalise(shared, *SITES[site]))
    return request


if __name__ == "__main__":
    request = main()
    print(request.verdict, "-", request.info.summary)

"""The model and the data. The client with `partition=0` plants a backdoor."""

from pathlib import Path

import torch
from torch.utils.data import DataLoader, TensorDataset

from fedforget.ml import architectures, datasets, simulation

PARTITIONS = 3
TRAINING = {"lr": 0.03, "momentum": 0.9, "batch_size": 16, "local_epochs": 3}
BACKDOOR = simulation.Backdoor(label=0)
DATA = datasets.load("digits", Path())


def make_net():
    return architectures.mlp((1, 8, 8), 10)


def load_partition(context):
    partition = int(context.node_config["partition"])
    records = DATA.train[partition::PARTITIONS]
    if partition == 0:
        records, _ = BACKDOOR.plant(records, share=0.3, seed=0)
    ids = [f"{partition}-{row}" for row in range(len(records))]
    return TensorDataset(records.inputs, records.labels), ids


def train(net, dataset):
    optimizer = torch.optim.SGD(net.parameters(), TRAINING["lr"], TRAINING["momentum"])
    for _ in range(TRAINING["local_epochs"]):
        for inputs, labels in DataLoader(dataset, TRAINING["batch_size"], shuffle=True):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(net(inputs), labels).backward()
            optimizer.step()

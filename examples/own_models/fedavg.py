"""A round of FedAvg in plain PyTorch, which these examples share. Nothing here is fedforget's."""

import copy

import torch


def train_round(net, sites, loss_of, make_optimizer, batch_size):
    """Each site's trained tensors and number of records. `net` is left at their average."""
    updates, start = {}, copy.deepcopy(changing_tensors(net))
    for name, (inputs, labels) in sites.items():
        net.load_state_dict(start, strict=False)
        train_locally(net, inputs, labels, loss_of, make_optimizer, batch_size)
        updates[name] = copy.deepcopy(changing_tensors(net)), len(labels)
    net.load_state_dict(average(updates), strict=False)
    return updates


def train_locally(net, inputs, labels, loss_of, make_optimizer, batch_size):
    optimizer = make_optimizer([each for each in net.train().parameters() if each.requires_grad])
    for rows in torch.randperm(len(labels)).split(batch_size):
        optimizer.zero_grad()
        if isinstance(inputs, dict):
            outputs = net(**{name: column[rows] for name, column in inputs.items()})
        else:
            outputs = net(inputs[rows])
        loss_of(outputs, labels[rows]).backward()
        optimizer.step()


def changing_tensors(net):
    frozen = {n for n, p in net.named_parameters(remove_duplicate=False) if not p.requires_grad}
    return {name: tensor for name, tensor in net.state_dict().items() if name not in frozen}


def average(updates):
    total = sum(count for _, count in updates.values())
    names = next(iter(updates.values()))[0]
    return {n: sum(own[n] * count for own, count in updates.values()) / total for n in names}

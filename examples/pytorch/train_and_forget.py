"""FedAvg in plain PyTorch, recorded as it runs. Then one hospital leaves.

Needs a running service, FEDFORGET_URL and FEDFORGET_TOKEN.
"""

import copy

import torch
from sklearn.datasets import load_digits

import fedforget
from fedforget.ml.architectures import mlp

torch.manual_seed(0)
digits = load_digits()
inputs, labels = torch.tensor(digits.data).float() / 16, torch.tensor(digits.target)
holdout, *shares = torch.randperm(len(labels)).tensor_split([600, 900, 1200, 1500])
hospitals = dict(zip(["oslo", "turin", "lyon", "graz"], shares, strict=True))


def train(net, rows):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.05, momentum=0.9)
    for batch in rows[torch.randperm(len(rows))].split(16):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(inputs[batch]), labels[batch]).backward()
        optimizer.step()
    return net.state_dict(), len(rows)


net = mlp((64,), 10)
model = fedforget.connect().register_model(
    "triage",
    net,
    architecture="mlp",
    input_shape=(64,),
    training={"lr": 0.05, "momentum": 0.9, "batch_size": 16},
)
for number in range(1, 16):
    updates = {name: train(copy.deepcopy(net), rows) for name, rows in hospitals.items()}
    recorded = model.record_round(number, updates)
    net.load_state_dict(model.read_checkpoint(recorded.result_id))  # their weighted average

for name, rows in hospitals.items():  # or run `fedforget site` at each, and upload nothing
    model.upload_dataset(name, inputs[rows], labels[rows])
model.upload_holdout(inputs[holdout], labels[holdout])

request = model.forget(clients=["oslo"]).wait()
request.download("triage-clean.safetensors")
print(request.verdict, "-", request.info.summary)

"""Two Flower apps on digits: one with SecAgg+, one with differential privacy.

They run on the tests' own grid and on a real SuperLink. There a node starts a process for every
message, so torch is imported only where it is used.
"""

import uuid
from pathlib import Path

import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg

import fedforget
from fedforget import flower


def load(context):
    import torch

    inputs, labels = torch.load(context.node_config["data"])
    return torch.utils.data.TensorDataset(inputs, labels), range(len(labels))


def trained(node, context, arrays):
    import torch

    from fedforget.ml import architectures
    from tests.support.flower_erasure import TRAINING

    dataset, net = node.retained(context), architectures.mlp((1, 8, 8), 10)
    net.load_state_dict(dict(zip(net.state_dict(), map(torch.tensor, arrays), strict=True)))
    inputs, labels = dataset[list(range(len(dataset)))]
    for _ in range(TRAINING["local_epochs"]):
        for rows in torch.randperm(len(labels)).split(TRAINING["batch_size"]):
            net.zero_grad()
            torch.nn.functional.cross_entropy(net(inputs[rows]), labels[rows]).backward()
            for weight in net.parameters():
                weight.data -= TRAINING["lr"] * weight.grad
    return net.state_dict(), len(dataset)


def note_the_update(message, context, call_next):
    """Keeps the last tensor of each update, and of its base, for the test to search for."""
    base = next(iter(message.content.array_records.values())).to_numpy_ndarrays()[-1]
    reply = call_next(message, context)
    update = next(iter(reply.content.array_records.values())).to_numpy_ndarrays()[-1]
    folder = Path(context.node_config["data"]).parent
    np.save(folder / f"update-{uuid.uuid4()}.npy", np.float32([update, base]))
    return reply


class Client(NumPyClient):
    def __init__(self, context):
        self._context = context

    def fit(self, parameters, config):
        weights, count = trained(secure_node, self._context, parameters)
        return [weight.numpy() for weight in weights.values()], count, {}


secure_client = ClientApp(
    lambda context: Client(context).to_client(), mods=[secaggplus_mod, note_the_update]
)
secure_node = flower.join(secure_client, load)

noisy_client = ClientApp(mods=[note_the_update, fixedclipping_mod])
noisy_node = flower.join(noisy_client, load)


@noisy_client.train()
def train(message, context):
    weights, count = trained(noisy_node, context, message.content["arrays"].to_numpy_ndarrays())
    content = {"arrays": ArrayRecord(weights), "metrics": MetricRecord({"num-examples": count})}
    return Message(RecordDict(content), reply_to=message)


def serve_secure(grid, context, model, rounds, after_round=lambda *_: None, **options):
    def make_strategy(parameters):
        return legacy.FedAvg(fraction_evaluate=0.0, evaluate_fn=after_round)

    fit = SecAggPlusWorkflow(num_shares=1.0, reconstruction_threshold=2)
    workflow = flower.RecordedWorkflow(make_strategy, model, fit_workflow=fit, **options)
    workflow(grid, LegacyContext(context, ServerConfig(rounds)))


def serve_noisy(grid, context, model, rounds, after_round=None, **options):
    def make_strategy():
        staying = 3 - len(model.fetch_info().excluded_clients)
        return DifferentialPrivacyClientSideFixedClipping(
            FedAvg(fraction_evaluate=0.0), 0.001, 8.0, staying
        )

    strategy = flower.Recorded(make_strategy, model, **options)
    strategy.start(grid, num_rounds=rounds, evaluate_fn=after_round)


APPS = {
    "secure_aggregation": (secure_client, serve_secure),
    "differential_privacy": (noisy_client, serve_noisy),
}

server = ServerApp()


@server.main()
def main(grid, context):
    config = context.run_config
    model = fedforget.connect().model(config["model"])
    APPS[config["privacy"]][1](grid, context, model, config["rounds"])

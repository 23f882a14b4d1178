"""Three rounds of Flower's FedAdam, with the nodes in this process. Run in .venv-flower.

The request is promoted after round 1, and nobody replies in round 2.
"""

import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAdam
from flwr.supercore.task_identity import TaskIdentity

import fedforget
from fedforget.flower import Recorded, join

name, request_id, folder = sys.argv[1], sys.argv[2], Path(sys.argv[3])
service, app = fedforget.connect(), ClientApp()
model = service.model(name)
join(app)
TaskIdentity.run_id = TaskIdentity.node_id = TaskIdentity.task_id = 1  # as a SuperLink would


@app.train()
def train(message, context):
    weights = message.content["arrays"].to_torch_state_dict()
    arrays = ArrayRecord({key: w + 0.01 * torch.randn_like(w) for key, w in weights.items()})
    content = RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 5})})
    return Message(content, reply_to=message)


def send_and_receive(messages, timeout=None):
    replies = []
    for message in messages:
        if message.content.get("config", {}).get("server-round") != 2:
            node = message.metadata.dst_node_id
            config = {"fedforget-client": " abc"[node - 10]}
            replies.append(app(message, Context(1, node, config, RecordDict(), {})))
    return replies


def promote(number, arrays):
    if number == 1:
        while len(model.rounds()) < 2:
            time.sleep(0.05)
        service.request(request_id).promote(override_reason="test", set_aside_rounds=True)
        time.sleep(2)  # for the recorder's next look


grid = SimpleNamespace(
    run=SimpleNamespace(run_id=1),
    get_node_ids=lambda: [11, 12, 13],
    send_and_receive=send_and_receive,
)
strategy = Recorded(lambda: FedAdam(fraction_evaluate=0.0, eta=0.001), model, spool=folder)
result = strategy.start(grid, ArrayRecord(), num_rounds=3, evaluate_fn=promote)
np.savez(folder / "flower.npz", *result.arrays.to_numpy_ndarrays())
torch.save(model.read_checkpoint(model.head), folder / "like.pt")

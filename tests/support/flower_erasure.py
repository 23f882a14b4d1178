"""A private federation on digits that loses a client, and what must be true of it afterwards."""

import contextlib
from pathlib import Path

import numpy as np
import torch

from fedforget.ml import architectures, datasets

TRAINING = {"lr": 0.2, "batch_size": 16, "local_epochs": 8}
CLIENTS, ROUNDS = ["oslo", "turin", "lyon"], 3


def register(service, name, folder, privacy):
    """The model, and each node's configuration."""
    data, configs = datasets.load("digits", Path()), []
    model = service.register_model(
        name,
        architectures.mlp((1, 8, 8), 10),
        architecture="mlp",
        input_shape=(1, 8, 8),
        training=TRAINING,
        privacy=privacy,
    )
    model.upload_holdout(data.test.inputs, data.test.labels)
    for index, client in enumerate(CLIENTS):
        own, path = data.train[index :: len(CLIENTS)], folder / f"{client}.pt"
        torch.save((own.inputs.clone(), own.labels.clone()), path)
        token = service.create_token("site", models=[name], client=client).token
        configs.append({"data": str(path), "fedforget-client": client, "fedforget-token": token})
    return model, configs


def bytes_under(folder, changed_since=0):
    contents = []
    for path in folder.rglob("*"):
        with contextlib.suppress(FileNotFoundError):  # the service sweeps what it no longer needs
            if path.is_file() and path.stat().st_mtime >= changed_since:
                contents.append(path.read_bytes())
    return contents


def updates_found(folder, contents):
    """How many updates are in these bytes, as weights, deltas or sums; and how many were made."""
    noted = [np.load(path) for path in folder.glob("update-*.npy")]
    forms = [(update, update - base, abs(update - base)) for update, base in noted]
    found = [any(form.tobytes() in c for form in each for c in contents) for each in forms]
    return sum(found), len(found)


def assert_oslo_is_forgotten_in_private(model, request, folder, contents):
    assert request.verdict == "passed", request.info.summary
    assert model.refresh().head == request.info.checkpoint_id
    assert [sorted(past.clients) for past in model.rounds()] == [sorted(CLIENTS)] * ROUNDS
    report = request.report()
    assert (report["method"], report["exact"]) == ("pipeline", True)
    found, noted = updates_found(folder, contents)
    assert (found, noted >= 5 * ROUNDS) == (0, True)
    last_tensor = [*model.read_checkpoint(model.head).values()][-1].numpy().tobytes()
    assert any(last_tensor in content for content in contents)  # these are the right bytes

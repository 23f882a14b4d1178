"""Each gets a 4xx that names the cause, and stores nothing."""

import io
import socket

import pytest
import torch

from fedforget import FedforgetError
from tests.support.checks import refused, stored_keys
from tests.support.federation import unique_name
from tests.support.processes import TOKEN, wait_until


def pickled(tiny):
    file = io.BytesIO()
    torch.save(tiny.net.state_dict(), file)
    return file.getvalue()


BAD_WEIGHTS = {
    "shape": (lambda t: t.body(**{"5.weight": torch.zeros(9, 128)}), 422, ["5.weight", "[9, 128]"]),
    "missing": (lambda t: t.body(**{"1.bias": None}), 422, ["missing", "1.bias"]),
    "extra": (lambda t: t.body(stray=torch.zeros(1)), 422, ["stray"]),
    "nan": (
        lambda t: t.body(**{"5.bias": torch.tensor([0, torch.nan, 0])}),
        422,
        ["5.bias", "NaN"],
    ),
    "infinity in bfloat16": (
        lambda t: t.body(**{"5.bias": torch.tensor([0, torch.inf, 0]).bfloat16()}),
        422,
        ["5.bias", "infinity"],
    ),
    "overflow": (
        lambda t: t.body(**{"5.bias": torch.full((3,), 1e300, dtype=torch.float64)}),
        422,
        ["5.bias", "too large"],
    ),
    "integers": (lambda t: t.body(**{"5.bias": torch.arange(3)}), 422, ["5.bias", "integers"]),
    "cut off": (lambda t: t.body()[:-5], 422, ["cut off"]),
    "empty": (lambda t: b"", 422, ["cut off"]),
    "pickle": (pickled, 422, ["pickle"]),
    "oversized": (lambda t: bytes(3_000_000), 413, ["larger than"]),
    "oversized, in chunks": (lambda t: iter([bytes(1_000_000)] * 3), 413, ["larger than"]),
}


@pytest.mark.parametrize("fault", BAD_WEIGHTS)
@pytest.mark.parametrize(
    ("method", "route"), [("POST", "checkpoints"), ("PUT", "rounds/1/updates/oslo?examples=5")]
)
def test_bad_weights(server, tiny, fault, method, route):
    make, status, words = BAD_WEIGHTS[fault]
    keys = stored_keys(server, tiny)

    answer = server.http.request(method, f"/models/{tiny.name}/{route}", content=make(tiny))

    assert answer.status_code == status
    assert answer.headers["content-type"] == "application/problem+json"
    assert all(word in answer.json()["detail"] for word in words), answer.json()
    assert stored_keys(server, tiny) == keys


def test_a_connection_that_drops_mid_upload_leaves_nothing(server, tiny):
    keys, body, scratch = stored_keys(server, tiny), tiny.body(), server.backend.blobs.scratch_root
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(
            f"POST /models/{tiny.name}/checkpoints HTTP/1.1\r\nHost: test\r\n"
            f"Authorization: Bearer {TOKEN}\r\nContent-Length: {len(body)}\r\n\r\n".encode()
            + body[:1000]
        )
        wait_until(lambda: any(scratch.iterdir()))
    wait_until(lambda: not any(scratch.iterdir()))
    assert stored_keys(server, tiny) == keys


@pytest.mark.parametrize(
    ("request_", "status", "code", "word"),
    [
        ({"clients": ["nobody"]}, 404, "unknown-client", "nobody"),
        ({"clients": ["a", "b"]}, 422, "nothing-left", "every client"),
        (
            {"clients": ["hosted"], "method": "conda"},
            409,
            "method-unavailable",
            "no recorded history",
        ),
        ({"classes": [0], "method": "conda"}, 409, "method-unavailable", "whole clients"),
        ({"clients": ["a"], "method": "fedcare"}, 409, "method-unavailable", "no site agent"),
        ({"clients": ["a"], "method": "retrain"}, 409, "method-unavailable", "remaining clients"),
        ({"clients": ["a"], "method": "magic"}, 422, "invalid-input", "method"),
        ({"clients": ["a"], "parameters": {"alpha": 1}}, 422, "invalid-input", "alpha"),
        (
            {"clients": ["a"], "method": "conda", "parameters": {"alpha": -1}},
            422,
            "invalid-input",
            "alpha",
        ),
        ({"clients": ["a"], "method": "external"}, 422, "invalid-input", "checkpoint"),
        ({"clients": ["a"], "classes": [0]}, 422, "invalid-input", "granularity"),
        ({"clients": []}, 422, "invalid-input", "clients"),
        ({"classes": ["hat"]}, 422, "unknown-class", "hat"),
        ({"classes": [-1]}, 422, "unknown-class", "-1"),
        ({"classes": [0, 1]}, 422, "nothing-left", "two classes"),
        ({"client": "hosted", "ids": ["hosted-1", "x-9"]}, 422, "unknown-ids", '"x-9"'),
        ({"clients": ["a"], "received_on": "2999-01-01"}, 422, "future-date", "2999"),
    ],
)
def test_bad_requests(server, tiny, request_, status, code, word):
    tiny.train("a", "b")
    tiny.host("hosted")
    with refused(status, code, word):
        tiny.model.forget(**request_)
    assert server.service.requests(model=tiny.name) == []


def test_an_unknown_model_is_named(server):
    with refused(404, "unknown-model", "ghost"):
        server.service.model("ghost")


@pytest.mark.parametrize(
    ("inputs", "labels", "ids", "word"),
    [
        (torch.zeros(2, 5), [0, 1], None, "shape [5]"),
        (torch.zeros(2, 4), [0, 1, 2], None, "labels has shape"),
        (torch.zeros(2, 4), [0, 3], None, "0 to 2"),
        (torch.zeros(2, 4), [0, 0.5], None, "0.5"),
        (torch.zeros(2, 4, dtype=torch.uint8), [0, 1], None, "scaled"),
        (torch.full((2, 4), torch.nan), [0, 1], None, "NaN"),
        (torch.zeros(2, 4), [0, 1], ["x", "x"], "more than one record"),
        (torch.zeros(2, 4), [0, 1], ["x"], "1 ids for 2"),
    ],
)
def test_bad_data_sets(server, tiny, inputs, labels, ids, word):
    keys = stored_keys(server, tiny)
    with refused(422, "invalid-tensors", word):
        tiny.model.upload_dataset("oslo", inputs, labels, ids)
    assert stored_keys(server, tiny) == keys


@pytest.mark.parametrize(
    ("options", "word"),
    [
        ({"architecture": "vgg"}, "module:factory"),
        ({"input_shape": (5,)}, "shape (5,)"),
        ({"classes": ["cat", "dog"]}, "one a class"),
        ({"training": {"learning_rate": 0.1}}, "learning_rate"),
        ({"head": "fc"}, '"fc"'),
    ],
)
def test_bad_registrations(server, tiny, options, word):
    name, good = unique_name(), {"architecture": "mlp", "input_shape": (4,)}
    with pytest.raises(FedforgetError) as caught:
        server.service.register_model(name, tiny.net, **good | options)
    assert word in str(caught.value)
    assert name not in [model.name for model in server.service.models()]


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"[" * 100_000, 400),
        (b"{", 422),
        (b" " * (33 * 2**20), 413),
        (b'{"model": "\\ud800"}', 422),
    ],
    ids=["deep", "broken", "huge", "surrogate"],
)
def test_hostile_json(server, body, status):
    headers = {"Content-Type": "application/json"}
    assert (
        server.http.post("/unlearn-requests", content=body, headers=headers).status_code == status
    )

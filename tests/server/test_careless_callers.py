"""One caller cannot stop the service for the others. benchmarks/speed/callers.py has the times."""

import contextlib
import json
import select
import signal
import socket
import time
from functools import partial
from http.client import HTTPResponse
from pathlib import Path

import pytest

from benchmarks.speed.bench import MB, memory_growth
from fedforget.ml import architectures
from fedforget_server.core.shares import MOST_IN_LINE
from tests.support.checks import stored_keys
from tests.support.federation import Tiny
from tests.support.processes import TOKEN, Server, wait_until

JSON = {"Content-Type": "application/json"}
RECORDS = {"model": "absent", "granularity": "instance", "client": "oslo"}


@pytest.fixture(scope="module")
def impatient(tmp_path_factory):
    settings = {"broker_url": "memory://localhost", "stall_seconds": 1}
    with Server(tmp_path_factory.mktemp("impatient"), max_transfers_per_token=1, **settings) as up:
        yield up


def begin(server, line, token, length, start=b""):
    """A connection that has sent a request's headers, and the start of its body."""
    connection = socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=20)
    connection.sendall(
        f"{line} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {token}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {length}\r\n\r\n".encode()
        + start
    )
    return connection


def answer_on(connection):
    answer = HTTPResponse(connection)
    answer.begin()
    return answer.status, json.loads(answer.read())["type"].rpartition(":")[2]


def answered(connections, seconds=0):
    poller = select.poll()
    for connection in connections:
        poller.register(connection, select.POLLIN)
    ready = dict(poller.poll(1000 * seconds))
    return [connection for connection in connections if connection.fileno() in ready]


def uploads_under_way(server):
    return len(list(server.backend.blobs.scratch_root.glob("work_*")))


def test_every_json_route_refuses_a_stranger_before_any_of_the_body_is_sent(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    lines = [
        f"{method.upper()} {path.replace('{', '').replace('}', '')}"
        for path, operations in paths.items()
        for method, operation in operations.items()
        if "application/json" in operation.get("requestBody", {}).get("content", ())
    ]
    assert {"POST /unlearn-requests", "PUT /site/work/work_id/reply"} < set(lines)
    auditor = server.service.create_token("auditor").token
    for line in lines:
        for token, refusal in [("x", (401, "unauthorized")), (auditor, (403, "wrong-role"))]:
            with begin(server, line, token, 30_000_000) as connection:
                assert answer_on(connection) == refusal, line


def test_the_sign_in_form_takes_only_a_small_body(server):
    assert server.http.post("/console/sign-in", data={"token": "x" * 5000}).status_code == 413


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: json.dumps({**RECORDS, "ids": [0.5] * 250_000}), "ids.0."),
        (lambda: json.dumps(dict.fromkeys(map(str, range(200_000)), 1) | RECORDS), "0: Extra"),
        (lambda: "[" + "[]," * 5_000_000 + "[]]", "more than 1,000,000 values"),
        (lambda: json.dumps({**RECORDS, "k" * 5_000_000: 1}), "kkk: Extra"),
    ],
    ids=["floats as ids", "unknown fields", "millions of values", "a long key"],
)
def test_a_large_wrong_body_gets_a_short_answer_and_costs_the_api_little_memory(
    server, make, words
):
    body, answers = make(), []

    def send():
        answers.append(server.http.post("/unlearn-requests", content=body, headers=JSON))

    assert memory_growth([server.process.child.pid], send) < 20 * MB + 4 * len(body)
    assert answers[0].status_code == 422
    assert words in answers[0].text
    assert len(answers[0].text) < 2000


def test_a_large_right_body_reaches_its_route_whatever_its_strings_hold(server):
    ids = [f'{number},[{{",,\\' for number in range(250_000)]
    answer = server.http.post("/unlearn-requests", json={**RECORDS, "ids": ids})
    assert answer.json()["type"].endswith("unknown-model")


def test_stalled_uploads_use_up_only_their_own_tokens_share(server, tiny):
    token, line = server.service.create_token("operator").token, f"PUT /models/{tiny.name}/holdout"
    share = server.backend.settings.max_transfers_per_token
    with contextlib.ExitStack() as connections:
        stalled = [
            connections.enter_context(begin(server, line, token, 10**6, b"x"))
            for _ in range(MOST_IN_LINE + 10)
        ]
        wait_until(lambda: len(answered(stalled)) == 10 and uploads_under_way(server) == share, 20)

        tiny.train("a", "b")  # another token uploads, commits and downloads

        assert server.http_as(token).get("/models").status_code == 200
        assert [answer_on(each) for each in answered(stalled)] == [(429, "too-many-at-once")] * 10
        assert len(list(Path(f"/proc/{server.process.child.pid}/task").iterdir())) < 200
    upload = partial(server.http_as(token).post, f"/models/{tiny.name}/checkpoints")
    # The server needs a moment to notice that the connections have closed.
    wait_until(lambda: upload(content=tiny.body()).status_code == 201, 20)
    wait_until(lambda: not uploads_under_way(server))


@pytest.mark.parametrize("route", ["/models/{}/checkpoints", "/unlearn-requests"])
def test_a_body_that_trickles_is_cut_off(impatient, route):
    line = f"POST {route.format(Tiny(impatient.service).name)}"
    with begin(impatient, line, TOKEN, 50) as connection:
        for _ in range(49):
            if answered([connection], 0.3):
                break
            connection.sendall(b" ")
        assert answered([connection])
        assert answer_on(connection) == (408, "body-stalled")
    assert not uploads_under_way(impatient)


def test_a_slow_steady_upload_outlasts_the_deadline_and_the_next_waits_its_turn(impatient):
    tiny = Tiny(impatient.service)
    body, line = tiny.body(), f"POST /models/{tiny.name}/checkpoints"
    with begin(impatient, line, TOKEN, len(body)) as slow:
        wait_until(lambda: uploads_under_way(impatient))
        with begin(impatient, line, TOKEN, 1, b"x") as waiting:
            step = len(body) // 15 + 1
            for start in range(0, len(body), step):
                time.sleep(0.1)
                assert not answered([waiting])
                slow.sendall(body[start : start + step])
            assert slow.recv(12) == b"HTTP/1.1 201"
            assert answer_on(waiting) == (422, "invalid-tensors")


def test_a_download_that_is_not_read_gives_up_its_turn(impatient):
    shape = (30_000,)  # more than the sockets' buffers hold
    model = impatient.service.register_model(
        "wide", architectures.mlp(shape, 3), architecture="mlp", input_shape=shape
    )
    path = f"/checkpoints/{model.head}/file"
    with begin(impatient, f"GET {path}", TOKEN, 0) as unread:
        assert unread.recv(12) == b"HTTP/1.1 200"
        whole = impatient.http.get(path, timeout=20).raise_for_status().content
        with pytest.raises(ConnectionResetError), unread.makefile("rb") as rest:
            rest.read(len(whole))


def test_a_token_revoked_during_an_upload_stores_nothing(server, tiny):
    made, body = server.service.create_token("operator"), tiny.body()
    keys, line = stored_keys(server, tiny), f"POST /models/{tiny.name}/checkpoints"
    with begin(server, line, made.token, len(body), body[:-1]) as connection:
        wait_until(lambda: uploads_under_way(server))
        server.service.revoke_token(made.id)
        connection.sendall(body[-1:])
        assert answer_on(connection) == (401, "unauthorized")
    assert stored_keys(server, tiny) == keys


def test_a_token_revoked_while_its_upload_goes_to_the_store_stores_nothing(real, stack):
    made, tiny = real.service.create_token("operator"), Tiny(real.service)
    keys, body, line = stored_keys(real, tiny), tiny.body(), f"POST /models/{tiny.name}/checkpoints"
    with contextlib.ExitStack() as frozen:
        stack.minio.child.send_signal(signal.SIGSTOP)
        frozen.callback(stack.minio.child.send_signal, signal.SIGCONT)
        connection = begin(real, line, made.token, len(body), body)
        wait_until(lambda: stored_keys(real, tiny) != keys)
        real.service.revoke_token(made.id)
    with connection:
        assert answer_on(connection) == (401, "unauthorized")
    assert stored_keys(real, tiny) == keys


def test_a_token_revoked_while_it_sends_json_is_refused(server):
    made, body = server.service.create_token("admin"), b'{"role": "admin"}'
    with begin(server, "POST /tokens", f"{made.token}\r\nExpect: 100-continue", len(body)) as sent:
        assert sent.recv(100).startswith(b"HTTP/1.1 100")  # so it has been let in
        server.service.revoke_token(made.id)
        sent.sendall(body)
        assert answer_on(sent) == (401, "unauthorized")

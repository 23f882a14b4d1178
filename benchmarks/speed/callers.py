"""What one careless caller costs the others. `python -m benchmarks.speed.callers` prints it."""

import contextlib
import json
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.speed.bench import MB, Bench, memory_growth, register
from benchmarks.speed.rows import Row, seconds, shown
from tests.support.processes import Server, processes_of

REPEATS, STALLED, STALL_SECONDS = 3, 300, 3
RECORDS = {"model": "absent", "granularity": "instance", "client": "oslo"}
FLOATS = json.dumps({**RECORDS, "ids": [0.5] * 250_000})
NESTED = "[" + "[]," * 11_000_000 + "[]]"
VALID = json.dumps({**RECORDS, "ids": [f"{number:0120}" for number in range(250_000)]})


def _post(server: Server, token: str, body: bytes, status: int) -> None:
    with server.http_as(token) as http:
        for _ in range(REPEATS):
            headers = {"Content-Type": "application/json"}
            answer = http.post("/unlearn-requests", content=body, headers=headers)
            assert answer.status_code == status, answer.text


def _stall(server: Server, token: str, line: str, length: int) -> None:
    head = f"{line} HTTP/1.1\r\nHost: bench\r\nAuthorization: Bearer {token}\r\n"
    with contextlib.ExitStack() as connections:
        for _ in range(STALLED):
            connection = socket.create_connection(("127.0.0.1", server.http.base_url.port))
            connections.enter_context(connection)
            connection.sendall(f"{head}Content-Length: {length}\r\n\r\n".encode())
        time.sleep(STALL_SECONDS)


def _slowest_answer_during(server: Server, work: Callable[[], object]) -> float:
    times = []
    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        while not working.done():
            times.append(seconds(lambda: server.http.get("/models").raise_for_status()))
            time.sleep(0.01)
        working.result()
    return max(times)


def _rows(server: Server, name: str, work: Callable[[], object]) -> Iterator[Row]:
    slowest: list[float] = []
    growth = memory_growth(
        processes_of(server.process.child.pid),
        lambda: slowest.append(_slowest_answer_during(server, work)),
    )
    yield Row(f"Another's slowest answer, beside {name}", shown(*slowest), "1 s", *slowest, 0, 1)
    yield Row("The memory for that", f"+{growth / MB:.0f} MB", "500 MB", growth / 500 / MB, 0, 1)


def _callers(server: Server) -> dict[str, Callable[[], object]]:
    token = server.service.create_token("operator").token
    model, _ = register(server, "mlp", (30_000,))
    post, stall = partial(_post, server), partial(_stall, server, token)
    post(token, json.dumps([0] * 10_000).encode(), 422)  # starts the process that checks JSON
    return {
        "33 MB of JSON with no valid token": partial(post, "none", NESTED.encode(), 401),
        "the same with a token": partial(post, token, NESTED.encode(), 422),
        "250,000 ids given as floats": partial(post, token, FLOATS.encode(), 422),
        "250,000 valid ids, in 31 MB": partial(post, token, VALID.encode(), 404),
        f"{STALLED} stalled uploads": partial(stall, f"PUT /models/{model.name}/holdout", 1000),
        f"{STALLED} unread downloads": partial(stall, f"GET /checkpoints/{model.head}/file", 0),
    }


def careless_callers(bench: Bench) -> Iterator[Row]:
    """Each meets a new server, since memory that an earlier one left free would hide its own."""
    done: set[str] = set()
    while True:
        with bench.server(broker_url="memory://localhost") as server:
            (name, work), *rest = (each for each in _callers(server).items() if each[0] not in done)
            yield from _rows(server, name, work)
        if not rest:
            return
        done.add(name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for row in careless_callers(Bench(Path(folder), Path(folder), None, None, None)):
            print(*row.cells(), sep=" | ")

"""Uploads, downloads and polls, beside MLflow's server. curl is the client of both."""

import asyncio
import contextlib
import math
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import numpy as np
from safetensors.numpy import save_file

from benchmarks.speed.bench import MB, Bench, memory_growth
from benchmarks.speed.rows import Row, medians, seconds, shown
from benchmarks.speed.unlearning import recorded
from tests.support.processes import Process, Server, free_port, wait_until
from tests.support.stack import Stack

FILE_BYTES, LARGE_BYTES = 256 * 2**20, 2 * 2**30
POLL_SECONDS, POLL_CONNECTIONS, WAITING_POLLERS = 4, 8, 200
NO_RATE_LIMIT = {"max_requests_per_second": 1e9}


def curl(*arguments: object) -> None:
    command = ["curl", "--silent", "--fail", "-H", "Expect:", "--output", os.devnull, *arguments]
    subprocess.run(list(map(str, command)), check=True)


class Checkpoint:
    """A file of some size, and a model that it fits."""

    def __init__(self, server: Server, size: int) -> None:
        self.path, self._server = server.folder / "weights.safetensors", server
        self._name, side = f"model-{size}", math.isqrt(size // 4 // 16)
        layer = np.random.default_rng(0).random((side, side), np.float32)
        save_file({f"layer{i}": layer for i in range(16)}, self.path)
        tensor = {"shape": [side, side], "dtype": "float32", "kind": "parameter"}
        manifest = [{"name": f"layer{i}", **tensor} for i in range(16)]
        model = {"architecture": "mlp", "input_shape": [side], "classes": ["a", "b"]}
        body = {"name": self._name, "manifest": manifest, **model}
        server.http.post("/models", json=body).raise_for_status()
        self._token = ("-H", f"Authorization: Bearer {operator_token(server)}")

    def upload(self) -> None:
        url = f"{self._server.url}/models/{self._name}/checkpoints"
        curl(*self._token, "-X", "POST", "--upload-file", self.path, url)

    def download(self) -> None:
        head = self._server.http.get(f"/models/{self._name}").json()["head_checkpoint_id"]
        curl(*self._token, f"{self._server.url}/checkpoints/{head}/file")


def operator_token(server: Server) -> str:
    """Unlike the admin token in the environment, it is looked up on every call."""
    return server.http.post("/tokens", json={"role": "operator"}).json()["token"]


@contextlib.contextmanager
def mlflow_server(program: Path, server: Server) -> Iterator[str]:
    """With its defaults, on the same kind of store as `server`."""
    folder, port = server.folder, free_port()
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true"}
    destination = str(folder / "artifacts")
    if store_url := server.settings.get("store_url"):
        store = urlsplit(store_url)
        destination = f"s3:/{store.path}/mlflow"
        settings["MLFLOW_S3_ENDPOINT_URL"] = f"http://{store.hostname}:{store.port}"
        settings |= {"AWS_ACCESS_KEY_ID": store.username, "AWS_SECRET_ACCESS_KEY": store.password}
        settings |= {"AWS_DEFAULT_REGION": "us-east-1", "AWS_EC2_METADATA_DISABLED": "true"}
    command = [program, "server", "--port", port, "--artifacts-destination", destination]
    command += ["--backend-store-uri", f"sqlite:///{folder}/mlflow.db"]
    log, env = (
        folder / "mlflow.log",
        os.environ | settings | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "0"},
    )
    process = Process(command, log, "startup complete", env=env, cwd=folder)
    try:
        wait_until(lambda: log.read_text().count("startup complete") >= 4)  # its four workers
        yield f"http://127.0.0.1:{port}"
    finally:
        process.signal_all(signal.SIGKILL)
        process.kill()


def _rate(duration: float) -> str:
    return f"{FILE_BYTES / duration / MB:.0f} MB/s"


def _store_alone(server: Server, file: Path) -> None:
    """A durable copy, with no HTTP, hash or check."""
    if "store_url" in server.settings:
        store = server.backend.store
        store.client.fput_object(bucket_name=store.bucket, object_name="alone", file_path=str(file))
    else:
        copy = ["dd", f"if={file}", f"of={server.folder}/{time.time_ns()}", "bs=1M", "conv=fsync"]
        subprocess.run(copy, check=True, capture_output=True)


def transfers(bench: Bench) -> Iterator[Row]:
    if bench.mlflow is None:
        return
    with Stack() as stack:
        for name, parts in {"disk": None, "MinIO": stack}.items():
            with (
                bench.server(parts, **NO_RATE_LIMIT) as server,
                mlflow_server(bench.mlflow, server) as peer,
            ):
                yield from _up_and_down(name, server, peer)
                if parts is None:
                    yield _polls(server, peer)


def _up_and_down(store: str, server: Server, peer: str) -> Iterator[Row]:
    file = Checkpoint(server, FILE_BYTES)
    artifact = f"{peer}/api/2.0/mlflow-artifacts/artifacts/weights"
    ours, theirs, alone = medians(
        file.upload,
        partial(curl, "--upload-file", file.path, artifact),
        partial(_store_alone, server, file.path),
    )
    # Either is enough, so the target stands on the one that it is nearer to meeting.
    beats_mlflow = theirs / 2 >= alone / 0.8
    work = f"Upload to {store}, checked and hashed"
    yield Row(work, _rate(ours), f"MLflow: {_rate(theirs)}", theirs / ours, 2 * beats_mlflow)
    against = f"The store alone: {_rate(alone)}"
    yield Row(work, _rate(ours), against, alone / ours, 0.8 * (not beats_mlflow))
    ours, theirs = medians(file.download, partial(curl, artifact))
    yield Row(f"Download from {store}", _rate(ours), f"MLflow: {_rate(theirs)}", theirs / ours, 3)


async def _keep_asking(url: str, token: str, connections: int, duration: float) -> int:
    """Answers counted. A client this bare leaves the processor to the server."""
    parts, deadline = urlsplit(url), time.monotonic() + duration
    head = f"GET {parts.path}?{parts.query} HTTP/1.1\r\nHost: {parts.netloc}\r\n"
    request = f"{head}Authorization: Bearer {token}\r\n\r\n".encode()

    async def ask() -> int:
        reader, writer = await asyncio.open_connection(parts.hostname, parts.port)
        answers = 0
        while time.monotonic() < deadline:
            writer.write(request)
            answer = (await reader.readuntil(b"\r\n\r\n")).lower()
            assert answer.startswith(b"http/1.1 200"), answer
            await reader.readexactly(int(answer.partition(b"content-length:")[2].split()[0]))
            answers += 1
        writer.close()
        return answers

    return sum(await asyncio.gather(*(ask() for _ in range(connections))))


def _polls(server: Server, peer: str) -> Row:
    request = recorded(server, "mlp", (30,), 1, 2)[0].forget(clients=["site-0"]).wait()
    runs = f"{peer}/api/2.0/mlflow/runs"
    run_id = httpx.post(f"{runs}/create", json={"experiment_id": "0"}).json()["run"]["info"][
        "run_id"
    ]
    urls = [f"{server.url}/unlearn-requests/{request.id}", f"{runs}/get?run_id={run_id}"]
    token = operator_token(server)
    counts = [
        [asyncio.run(_keep_asking(url, token, POLL_CONNECTIONS, POLL_SECONDS)) for url in urls]
        for _ in range(3)
    ]
    ours, theirs = np.median(counts, axis=0) / POLL_SECONDS
    return Row("Status polls", f"{ours:.0f}/s", f"MLflow: {theirs:.0f}/s", ours / theirs, 5)


def large_checkpoint(bench: Bench) -> Iterator[Row]:
    with Stack() as stack:
        for name, parts in {"disk": None, "MinIO": stack}.items():
            with bench.server(parts) as server:
                file = Checkpoint(server, LARGE_BYTES)
                growth = max(
                    memory_growth([server.process.child.pid], work)
                    for work in (file.upload, file.download)
                )
            work, grew = f"2 GB up and down, on {name}", f"API memory +{growth / MB:.0f} MB"
            yield Row(work, grew, "100 MB", growth / (100 * MB), at_most=1)


def pollers_during_an_upload(bench: Bench) -> Iterator[Row]:
    with Stack() as stack, bench.server(stack) as server, ThreadPoolExecutor() as pool:
        file = Checkpoint(server, FILE_BYTES)
        queued = recorded(server, "mlp", (30,), 1, 2)[0].forget(clients=["site-0"])
        [quiet] = medians(file.upload, runs=3)
        url = f"{server.url}/unlearn-requests/{queued.id}?wait=1"  # as the SDK waits
        asking = _keep_asking(url, operator_token(server), WAITING_POLLERS, 12 * quiet + 3)
        polling = pool.submit(asyncio.run, asking)
        time.sleep(1)
        busy = float(np.median([seconds(file.upload) for _ in range(3)]))
        polling.result()
    work = f"An upload to MinIO, with {WAITING_POLLERS} clients waiting on a job"
    yield Row(work, shown(busy), f"With none: {shown(quiet)}", busy / quiet)

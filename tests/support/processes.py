"""Real servers, workers and agents, each in a process of its own."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

import fedforget
from fedforget_server.core.backend import Backend
from fedforget_server.core.settings import Settings
from fedforget_server.erasures import lifecycle
from fedforget_worker import execution, tasks

ROOT = Path(__file__).parents[2]
TOKEN = "the-tests-admin-token"
SITE_LOGS = str(Path(tempfile.gettempdir(), "fedforget-test-site-logs"))
FACTORIES = [
    f"tests.support.networks:{name}"
    for name in (
        "tied",
        "convolutional_head",
        "pretrained",
        "tokens",
        "scaled",
        "one_output",
        "three_outputs",
        "segmenter",
        "Writer",
        "Adapted",
        "Odd",
        "with_norm",
        "jitter",
        "AbsoluteError",
    )
] + ["survival:make_net", "survival:Survival"]


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {condition}"
        time.sleep(0.03)
    return value


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def environment(threads=None, **settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("FEDFORGET_")}
    ours = {f"FEDFORGET_{name.upper()}": str(value) for name, value in settings.items()}
    threads = threads or inherited.get("OMP_NUM_THREADS", 1)
    source = os.pathsep.join(
        str(ROOT / part) for part in ("", "sdk", "app", "workers", "examples/own_models")
    )
    logs = {"FEDFORGET_SITE_LOGS": SITE_LOGS}
    return {**inherited, **logs, **ours, "OMP_NUM_THREADS": str(threads), "PYTHONPATH": source}


def run_cli(*arguments, **settings):
    command = [sys.executable, "-m", "fedforget", *map(str, arguments)]
    return subprocess.run(command, env=environment(**settings), capture_output=True, text=True)


def run_next_job(backend, model):
    """For a server that has no worker: do a worker's part here, when the test says so."""
    lease = lifecycle.claim(backend, model.name)
    if lease and (failure := execution.attempt(backend, lease)):
        tasks.record_failure(backend, lease, failure)
    backend.blobs.sweep()
    return lease


def processes_of(pid):
    """It, and all that it started."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for path in lists for child in path.read_text().split()]
    return [pid, *(each for child in children for each in processes_of(child))]


class Process:
    def __init__(self, command, log, ready, **popen):
        self.command, self.log, self.ready, self.popen = list(map(str, command)), log, ready, popen
        self.start()

    @classmethod
    def fedforget(cls, arguments, log, ready, **settings):
        command = [sys.executable, "-m", "fedforget", *arguments]
        return cls(command, log, ready, env=environment(**settings))

    def start(self):
        seen = self.log.stat().st_size if self.log.exists() else 0
        with self.log.open("a") as output:
            self.child = subprocess.Popen(
                self.command, stdout=output, stderr=output, start_new_session=True, **self.popen
            )

        def is_ready():
            said = self.log.read_bytes()[seen:].decode()
            assert self.child.poll() is None, said
            return re.search(self.ready, said)

        self.banner = wait_until(is_ready)

    def signal_all(self, signal):
        """The process, and all that it started."""
        os.killpg(self.child.pid, signal)

    def kill(self):
        self.child.kill()
        self.child.wait()

    def stop(self, signal=15):
        self.child.send_signal(signal)
        try:
            self.child.wait(20)
        finally:
            self.kill()


class Server(contextlib.AbstractContextManager):
    """`fedforget serve`, with a client of it and a way into its database and store."""

    def __init__(self, folder, threads=None, allowed=FACTORIES, **settings):
        self.allowed = allowed
        folder.mkdir(exist_ok=True)
        self.folder, self.workers, self.threads = folder, [], threads
        self.settings = {"home": folder / "home", "admin_token": TOKEN, **settings}
        self.process = self._start(["serve", "--port", free_port()], "serve", r"on (http://\S+)")
        self.url = self.process.banner[1]
        self.service = fedforget.connect(self.url, TOKEN)
        self.http = self.http_as(TOKEN)
        self.backend = Backend(Settings(**self.settings))

    def _start(self, arguments, name, ready):
        log, allowed = self.folder / f"{name}.log", ",".join(self.allowed)
        settings = {"architectures": allowed, "threads": self.threads, **self.settings}
        return Process.fedforget(arguments, log, ready, **settings)

    def start_worker(self):
        self.workers.append(self._start(["worker"], f"worker-{len(self.workers)}", "Waiting"))
        return self.workers[-1]

    def http_as(self, token):
        return httpx.Client(
            base_url=self.url, headers={"Authorization": f"Bearer {token}"}, timeout=60
        )

    def cli(self, *arguments):
        return run_cli(*arguments, url=self.url, token=TOKEN)

    def run_next_job(self, model):
        return run_next_job(self.backend, model)

    def finish(self, model, **request):
        filed = model.forget(**request)
        self.run_next_job(model)
        return filed.wait(0)

    def __exit__(self, *_):
        for process in [*self.workers, self.process]:
            process.stop()
        self.backend.database.engine.dispose()

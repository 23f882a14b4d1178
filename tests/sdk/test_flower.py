"""A real Flower deployment: a SuperLink and three SuperNodes, running examples/flower."""

import contextlib
import os
import shutil
import signal
import subprocess

import pytest
import torch
from sqlalchemy import select

from fedforget.ml import architectures, datasets, simulation
from fedforget_server.registry.tables.rounds import Update
from tests.support.checks import need, read_arrays
from tests.support.processes import (
    ROOT,
    TOKEN,
    Process,
    Server,
    environment,
    free_port,
    processes_of,
    wait_until,
)

BIN = ROOT / ".venv-flower" / "bin"
CASES = ROOT / "tests/support/flower_cases.py"
PATIENCE = 400
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


@contextlib.contextmanager
def flower(server, folder):
    """Gives a function that starts a run."""
    app, address = shutil.copytree(ROOT / "examples/flower", folder / "app"), free_port()
    (folder / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n'
        f'[superlink.test]\naddress = "127.0.0.1:{address}"\ninsecure = true\n'
    )
    site = environment(url=server.url) | {
        "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        "HOME": str(folder),
        "FLWR_HOME": str(folder),
        "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.2",
        **OFFLINE,
    }
    operator, started = site | {"FEDFORGET_TOKEN": TOKEN}, []

    def start(env, program, *arguments):
        log = folder / f"{program}-{len(started)}.log"
        command = [BIN / program, "--insecure", "--host", "127.0.0.1", *arguments]
        started.append(Process(command, log, "startup complete", env=env))

    def run(*command):
        done = subprocess.run(command, cwd=app, env=operator, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    try:
        start(operator, "flower-superlink", "--port", address)
        for config in run(BIN / "python", "register.py").splitlines():
            link = ["--superlink", f"127.0.0.1:{address}"]
            start(site, "flower-supernode", *link, "--port", free_port(), "--node-config", config)
        yield lambda config: run(BIN / "flwr", "run", ".", "--run-config", config)
    finally:
        for process in started:
            process.signal_all(signal.SIGSTOP)
            for pid in processes_of(process.child.pid):  # an app runs in a session of its own
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            process.child.wait()


def accuracy(weights, records):
    net = architectures.mlp((1, 8, 8), 10)
    net.load_state_dict(weights)
    return float((net(records.inputs).argmax(1) == records.labels).float().mean())


def assert_the_deltas_rebuild_flowers_average(server, model):
    """In its first round, FedAvgM has no momentum yet."""
    first = model.rounds()[0]
    rebuilt = model.read_checkpoint(first.base_id)
    with server.backend.read() as db, server.backend.blobs.workspace(model.name) as space:
        updates = [u for u in db.scalars(select(Update).filter_by(number=1)) if u.client]
        for update in updates:
            share = update.examples / sum(each.examples for each in updates)
            for name, delta in read_arrays(space, update.blob).items():
                rebuilt[name] += share * torch.from_numpy(delta)
    assert len(updates) == 3
    torch.testing.assert_close(rebuilt, model.read_checkpoint(first.result_id), rtol=0, atol=1e-6)


@pytest.mark.timeout(900)
def test_a_running_federation_forgets_a_client_and_rides_out_an_outage(tmp_path):
    need(str(BIN / "flwr"))
    test = datasets.load("digits", tmp_path).test
    probe = simulation.Backdoor(label=0).probe(test)
    with Server(tmp_path / "service") as server, flower(server, tmp_path) as start_run:
        start_run("rounds=100 server-momentum=0.3")
        model, spool = server.service.model("digits"), tmp_path / ".fedforget/spool/digits"
        wait_until(model.rounds, PATIENCE)

        server.process.stop()
        wait_until(lambda: len(list(spool.glob("round.*"))) >= 2, PATIENCE)
        server.process.start()
        wait_until(lambda: len(model.rounds()) >= 3, PATIENCE)
        assert [past.number for past in model.rounds()][:3] == [1, 2, 3]
        assert accuracy(model.read_checkpoint(model.refresh().head), probe) > 0.5

        assert_the_deltas_rebuild_flowers_average(server, model)

        request = model.forget(
            clients=["oslo"], method="retrain", hold_training=True, promote_on_pass=True
        ).wait(PATIENCE)
        assert request.info.promoted_at, request.info.summary
        assert len(request.report()["sites"]["remote_on_their_own_word"]) == 3
        known = len(model.rounds())
        wait_until(lambda: len(model.rounds()) >= known + 2, PATIENCE)

        after = model.rounds()[known:]
        assert after[0].base_id == request.info.checkpoint_id
        assert {tuple(past.clients) for past in after} == {("lyon", "turin")}
        final = model.read_checkpoint(after[-1].result_id)
        assert accuracy(final, probe) < 0.1
        assert accuracy(final, test) > 0.9


def test_flowers_strategies_and_mods_on_its_own_grid(embedded, tmp_path):
    """Flower is not installed beside the server, so these cases have a pytest of their own."""
    need(str(BIN / "flwr"))
    options = ["-q", "--noconftest", "--timeout=120", f"--basetemp={tmp_path}"]
    command = [BIN / "python", "-m", "pytest", "-p", "pytest_timeout", *options, CASES]
    env = environment(url=embedded.url, token=TOKEN) | OFFLINE
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

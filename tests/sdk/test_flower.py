"""Real Flower deployments: a SuperLink and three SuperNodes."""

import contextlib
import os
import shutil
import signal
import subprocess
import time

import pytest
import torch
from sqlalchemy import select

from fedforget.ml import architectures, datasets, simulation
from fedforget_server.registry.tables.rounds import Update
from tests.support import flower_erasure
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
from tests.support.wiretap import Wiretap

BIN = ROOT / ".venv-flower" / "bin"
CASES = ROOT / "tests/support/flower_cases.py"
PATIENCE = 400
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


@contextlib.contextmanager
def flower(url, folder, app, node_configs=None):
    """Gives a function that starts a run. By default, the app's register.py names the nodes."""
    address = free_port()
    (folder / "config.toml").write_text(
        f'[superlink]\ndefault = "test"\n'
        f'[superlink.test]\naddress = "127.0.0.1:{address}"\ninsecure = true\n'
    )
    site = environment(url=url) | {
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
        for config in node_configs or run(BIN / "python", "register.py").splitlines():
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
@pytest.mark.slow
def test_a_running_federation_forgets_a_client_and_rides_out_an_outage(tmp_path):
    need(str(BIN / "flwr"))
    test = datasets.load("digits", tmp_path).test
    probe = simulation.Backdoor(label=0).probe(test)
    app = shutil.copytree(ROOT / "examples/flower", tmp_path / "app")
    with Server(tmp_path / "service") as server, flower(server.url, tmp_path, app) as start_run:
        start_run("rounds=100 server-momentum=0.3")
        model, spool = server.service.model("digits"), tmp_path / ".fedforget/spool/digits"
        wait_until(model.rounds, PATIENCE)

        server.process.stop()
        wait_until(lambda: list(spool.glob("round.*")), PATIENCE)
        server.process.start()
        wait_until(lambda: len(model.rounds()) >= 2, PATIENCE)
        assert [past.number for past in model.rounds()][:2] == [1, 2]
        assert accuracy(model.read_checkpoint(model.refresh().head), probe) > 0.25

        assert_the_deltas_rebuild_flowers_average(server, model)

        request = model.forget(
            clients=["oslo"],
            method="retrain",
            parameters={"rounds": 6},
            hold_training=True,
            promote_on_pass=True,
        ).wait(PATIENCE)
        assert request.info.promoted_at, request.info.summary
        assert len(request.report()["sites"]["remote_on_their_own_word"]) == 3
        known = len(model.rounds())
        wait_until(lambda: len(model.rounds()) > known, PATIENCE)

        after = model.rounds()[known:]
        assert after[0].base_id == request.info.checkpoint_id
        assert {tuple(past.clients) for past in after} == {("lyon", "turin")}
        final = model.read_checkpoint(after[-1].result_id)
        assert accuracy(final, probe) < 0.1
        assert accuracy(final, test) > 0.9


def private_app(folder, client_app):
    """The example's project, with the components of tests/support/flower_private.py."""
    package = folder / "digits_app"
    package.mkdir(parents=True)
    for module, app in {"server": "server", "client": client_app}.items():
        source = f"from tests.support import flower_private\n\napp = flower_private.{app}\n"
        (package / f"{module}.py").write_text(source)
    (package / "__init__.py").touch()
    project = (ROOT / "examples/flower/pyproject.toml").read_text()
    (folder / "pyproject.toml").write_text(f'{project}privacy = ""\n')
    return folder


@pytest.mark.skipif(not os.environ.get("FEDFORGET_SLOW_TESTS"), reason="set FEDFORGET_SLOW_TESTS=1")
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("privacy", "client_app"),
    [("secure_aggregation", "secure_client"), ("differential_privacy", "noisy_client")],
)
def test_a_private_federation_loses_a_client_and_passes(privacy, client_app, tmp_path):
    need(str(BIN / "flwr"))
    app, rounds = private_app(tmp_path / "app", client_app), flower_erasure.ROUNDS
    with Server(tmp_path / "service") as server, Wiretap(server.http.base_url.port) as tap:
        model, nodes = flower_erasure.register(server.service, "digits", tmp_path, {privacy: True})
        configs = [" ".join(f"{key}='{value}'" for key, value in n.items()) for n in nodes]
        with flower(tap.url, tmp_path, app, configs) as start_run:
            start_run(f"rounds={rounds + 1} privacy='{privacy}'")
            wait_until(lambda: time.sleep(0.5) or len(model.rounds()) == rounds, 2 * PATIENCE)
            request = model.forget(clients=["oslo"], promote_on_pass=True).wait(2 * PATIENCE)

        contents = [*flower_erasure.bytes_under(server.settings["home"]), *tap.sent]
        print(request.info.summary, {key: request.report()[key] for key in ("utility", "sites")})
        print("Updates found, and made:", flower_erasure.updates_found(tmp_path, contents))
        flower_erasure.assert_oslo_is_forgotten_in_private(model, request, tmp_path, contents)


def test_flowers_strategies_and_mods_on_its_own_grid(embedded, tmp_path):
    """Flower is not installed beside the server, so these cases have a pytest of their own."""
    need(str(BIN / "flwr"))
    options = ["-q", "--noconftest", "--timeout=120", f"--basetemp={tmp_path}"]
    command = [BIN / "python", "-m", "pytest", "-p", "pytest_timeout", *options, CASES]
    env = environment(url=embedded.url, token=TOKEN) | OFFLINE
    env |= {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "SERVICE_HOME": str(embedded.settings["home"])}
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr

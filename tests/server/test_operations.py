import json
import os
import queue
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
from standardwebhooks import Webhook

from fedforget import ServiceError
from fedforget.evidence.verification import verify_file
from fedforget_server.erasures import lifecycle
from tests.support.checks import need, stored_keys
from tests.support.federation import Tiny
from tests.support.processes import ROOT, TOKEN, Server, run_cli


@pytest.mark.slow
def test_a_restored_backup_serves_the_same_and_carries_on(stack, tmp_path):
    """From the real stack to a folder, and from that folder to another real stack."""
    with Server(tmp_path / "old", **stack.fresh_settings()) as old:
        tiny = Tiny(old.service)
        tiny.train("a", "b", "c")
        request = old.finish(tiny.model, clients=["a"])
        report = request.download_report(tmp_path / "report.json")
        assert run_cli("backup", tmp_path / "backup", **old.settings).returncode == 0
        assert "new database" in run_cli("restore", tmp_path / "backup", **old.settings).stderr
    settings = {"home": tmp_path / "new-home", **stack.fresh_settings()}
    done = run_cli("restore", tmp_path / "backup", **settings)
    assert done.returncode == 0, done.stderr

    with Server(tmp_path / "new", **settings) as new:
        (key := tmp_path / "key.pem").write_text(new.service.signing_keys())
        verify_file(
            report, key, checkpoint=new.service.request(request.id).download(tmp_path / "w")
        )
        assert new.finish(new.service.model(tiny.name), clients=["b"]).state == "succeeded"
        verify_file(new.service.export_log(tmp_path / "log.jsonl"), key, kept=[report])


def test_a_webhook_is_signed_retried_and_never_redirected(server, tiny):
    received, answers = queue.Queue(), iter([500, 307])

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(
                (
                    self.path,
                    dict(self.headers),
                    self.rfile.read(int(self.headers["content-length"])),
                )
            )
            self.send_response(next(answers, 204))
            self.send_header("Location", "/elsewhere")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        hook = server.service.add_webhook(f"http://127.0.0.1:{receiver.server_port}/hook")
        try:
            tiny.train("a", "b")
            request = server.finish(tiny.model, clients=["a"])
            calls = [received.get(timeout=30) for _ in range(4)]
        finally:
            server.service.remove_webhook(hook.id)
            receiver.shutdown()

    events = [Webhook(hook.secret).verify(body, headers) for _, headers, body in calls]
    assert [event["type"] for event in events] == ["request.accepted"] * 3 + ["job.succeeded"]
    assert {
        (path, event["data"]["request"]) for (path, _, _), event in zip(calls, events, strict=True)
    } == {("/hook", request.id)}
    assert len({headers["webhook-id"] for _, headers, _ in calls}) == 2


def test_a_token_over_its_rate_is_refused_alone(tmp_path):
    with Server(tmp_path, broker_url="memory://localhost", max_requests_per_second=1) as server:
        busy = server.http_as(server.service.create_token("auditor").token)
        answers = [busy.get("/models") for _ in range(40)]
        assert [answer.status_code for answer in answers[:9]] == [200] * 9
        assert {answer.headers.get("retry-after") for answer in answers} == {None, "1"}
        assert server.http.get("/models").status_code == 200


def test_logs_are_json_with_request_ids_and_no_secret_or_name(server, tiny):
    tiny.train("alice-phone")
    answer = server.http.get(f"/models/{tiny.name}", headers={"X-Request-ID": tiny.name})
    log = server.process.log.read_text()

    [line] = [json.loads(line) for line in log.splitlines() if tiny.name in line]
    assert line["request_id"] == answer.headers["x-request-id"] == tiny.name
    assert (line["message"], line["status"]) == ("GET /models/{model}", 200)
    assert TOKEN not in log
    assert "alice-phone" not in log


def test_a_job_that_trains_is_not_taken_by_a_cpu_worker(server, tiny):
    tiny.train("a", "b")
    tiny.host("b")
    tiny.model.forget(clients=["a"])
    assert lifecycle.claim(server.backend, tiny.name, [lifecycle.CPU_QUEUE]) is None
    assert lifecycle.claim(server.backend, tiny.name, [lifecycle.GPU_QUEUE])


def test_a_full_disk_gives_a_clear_error_and_damages_nothing(tmp_path):
    disk = tmp_path / "home"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk], capture_output=True
    ).returncode:
        pytest.skip("needs the right to mount a small disk")
    try:
        with Server(tmp_path, broker_url="memory://localhost", reserve_bytes=0) as server:
            tiny = Tiny(server.service)
            tiny.train("a", "b")
            head, updates, ballast = tiny.model.head, tiny.updates("a", "b"), disk / "ballast"
            for room in (
                0,
                200_000,
                600_000,
            ):  # for no file, for the first few, for all but the last
                ballast.write_bytes(b"")
                ballast.write_bytes(bytes(shutil.disk_usage(disk).free - room))
                with pytest.raises(ServiceError, match="storage is full"):
                    tiny.model.record_round(2, updates)
                assert tiny.model.refresh().head == head
            ballast.unlink()

            tiny.model.record_round(2, updates)
            assert server.finish(tiny.model, clients=["a"]).state == "succeeded"
            assert {path.name for path in (disk / "objects").iterdir()} <= stored_keys(server, tiny)
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error_and_nothing_undocumented(tmp_path):
    with Server(tmp_path, broker_url="memory://localhost") as server:
        tiny = Tiny(server.service)
        tiny.train("a", "b", "c")
        request = server.finish(tiny.model, clients=["a"])
        known = {"model": tiny.name, "request_id": request.id, "job_id": request.job_id}
        known |= {"checkpoint_id": tiny.model.head, "wait": 0}
        (tmp_path / "schemathesis.toml").write_text(
            "[parameters]\n"
            + "".join(f"{name} = {json.dumps(value)}\n" for name, value in known.items())
        )
        checks = "not_a_server_error,status_code_conformance,"
        checks += "content_type_conformance,response_schema_conformance"
        done = subprocess.run(
            [
                *[Path(sys.executable).with_name("schemathesis"), "run"],
                *[ROOT / "openapi/openapi.json", "--url", server.url, "--checks", checks],
                *[
                    "--header",
                    f"Authorization: Bearer {TOKEN}",
                    "--seed",
                    "1",
                    "--max-examples",
                    "15",
                ],
                # The service would call the addresses that it makes up.
                *["--exclude-operation-id", "add_webhook", "--phases", "coverage,fuzzing"],
                *["--suppress-health-check", "all"],
            ],
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout


def test_the_compose_file_is_valid_and_has_no_default_password(tmp_path):
    need("docker-compose")
    folder = shutil.copytree(
        ROOT / "docker", tmp_path / "docker", ignore=shutil.ignore_patterns(".env")
    )
    command = ["docker-compose", "--profile", "gpu", "config", "--format", "json"]
    clean = {"PATH": os.environ["PATH"], "HOME": str(tmp_path)}

    assert (
        "make-secrets"
        in subprocess.run(command, cwd=folder, env=clean, capture_output=True, text=True).stderr
    )
    subprocess.run([folder / "make-secrets.sh"], check=True)
    services = json.loads(subprocess.check_output(command, cwd=folder, env=clean))["services"]
    published = {
        name: [port["host_ip"] for port in service.get("ports", ())]
        for name, service in services.items()
    }
    assert {name: hosts for name, hosts in published.items() if hosts} == {"api": ["127.0.0.1"]}

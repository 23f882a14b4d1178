"""The main job, embedded and on Postgres, Redis and MinIO."""

import json
from pathlib import Path

import pytest
from safetensors.torch import load_file

from fedforget.evidence.verification import verify_file
from tests.support.processes import run_cli


def test_a_client_is_forgotten_from_history_alone(either, federation, tmp_path):
    model = federation.record(either.service, hosted=False)
    head = model.head

    request = model.forget(clients=["oslo"], method="conda").wait()
    checkpoint = request.download(tmp_path / "clean.safetensors")

    federation.network.module.load_state_dict(load_file(checkpoint), strict=True)
    assert federation.backdoor_success(checkpoint) < federation.backdoor_success(
        federation.original
    )
    assert federation.accuracy(checkpoint) > federation.accuracy(federation.original) - 0.03
    assert (request.state, request.verdict) == ("succeeded", "inconclusive")
    assert model.refresh().head == head
    measured = request.report()["accuracy"]["test"]
    assert measured["result"]["value"] == pytest.approx(federation.accuracy(checkpoint), abs=0.03)
    (tmp_path / "key.pem").write_text(either.service.signing_keys())
    report = request.download_report(tmp_path / "report.json")
    assert (
        verify_file(report, tmp_path / "key.pem", checkpoint=checkpoint).verdict == "inconclusive"
    )
    assert [event.action for event in either.service.audit_log(request=request.id)][:4] == [
        "request.accepted",
        "job.started",
        "job.succeeded",
        "checkpoint.downloaded",
    ]


def test_the_default_removes_a_backdoor_and_proves_it(either, federation, tmp_path):
    request = federation.record(either.service).forget(clients=["oslo"]).wait()
    checkpoint = request.download(tmp_path / "clean.safetensors")

    assert request.verdict == "passed"
    assert federation.backdoor_success(federation.original) > 0.9
    assert federation.backdoor_success(checkpoint) < 0.1
    assert federation.accuracy(checkpoint) > 0.93


def test_the_api_process_never_loads_torch(embedded, federation):
    federation.record(embedded.service, hosted=False).forget(clients=["oslo"]).wait()
    maps = Path(f"/proc/{embedded.process.child.pid}/maps")
    if not maps.exists():
        pytest.skip("needs /proc")
    assert "numpy" in maps.read_text()
    assert "libtorch" not in maps.read_text()


def test_the_demo_shows_all_three_granularities(tmp_path):
    done = run_cli("demo", "--out", tmp_path, "--json")
    assert done.returncode == 0, done.stderr
    acts = {
        act: {row["model"]: row for row in rows} for act, rows in json.loads(done.stdout).items()
    }

    assert acts["client"]["original"]["backdoor_success"] > 80
    assert acts["client"]["auto"]["backdoor_success"] < 10
    assert acts["instance"]["fedcare"]["backdoor_success"] < 15
    assert acts["class"]["fedcare"]["forgotten_accuracy"] <= 1
    key, stem = tmp_path / "key.pem", tmp_path / "client-auto"
    checked = run_cli(
        "verify", f"{stem}.report.json", "--key", key, "--checkpoint", f"{stem}.safetensors"
    )
    assert checked.returncode == 0, checked.stderr

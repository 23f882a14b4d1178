"""examples/flower has a test of its own, and a benchmark runs the rest of examples/own_models."""

import json
import subprocess
import sys

from fedforget.evidence.verification import verify_file
from tests.support.checks import need
from tests.support.processes import ROOT, TOKEN, environment


def run(server, folder, *command):
    env = environment(url=server.url, token=TOKEN)
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_plain_pytorch(embedded, tmp_path):
    said = run(embedded, tmp_path, sys.executable, ROOT / "examples/pytorch/train_and_forget.py")
    assert said.startswith("passed")
    assert (tmp_path / "triage-clean.safetensors").exists()


def test_a_task_of_the_operators_own(embedded, tmp_path):
    said = run(embedded, tmp_path, sys.executable, ROOT / "examples/own_models/survival.py")
    assert said.startswith("passed")
    assert "concordance" in said


def test_curl_alone(embedded, federation, tmp_path):
    need("curl")
    model = federation.record(embedded.service)
    said = run(embedded, tmp_path, ROOT / "examples/curl/erase.sh", model.name, "oslo")

    assert json.loads(said)["checkpoint_id"] == model.refresh().head
    for evidence in ("report.json", "receipt.json"):
        verify_file(
            tmp_path / evidence, tmp_path / "key.pem", checkpoint=tmp_path / "clean.safetensors"
        )

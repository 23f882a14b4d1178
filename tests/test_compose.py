"""What compose hands the API's container, given to a real server. No engine is needed."""

import json
import os
import shutil
import subprocess
import sys
import tomllib

import httpx

from tests.support.checks import need
from tests.support.processes import ROOT, Process, environment, free_port

PROXY = "127.0.0.2"


def test_the_cookie_is_secure_behind_the_proxy_that_compose_is_told_of(tmp_path):
    need("docker-compose")
    folder = shutil.copytree(ROOT / "docker", tmp_path / "d", ignore=shutil.ignore_patterns(".env"))
    subprocess.run([folder / "make-secrets.sh"], check=True)
    shell = {"PATH": os.environ["PATH"], "HOME": str(tmp_path), "FORWARDED_ALLOW_IPS": PROXY}
    command = ["docker-compose", "config", "--format", "json"]
    api = json.loads(subprocess.check_output(command, cwd=folder, env=shell))["services"]["api"]
    # The URLs name other containers. Without them the server uses its own database and store.
    given = {name: value for name, value in api["environment"].items() if "://" not in value}
    env = environment(home=tmp_path / "home", broker_url="memory://localhost") | given
    serve = [sys.executable, "-m", "fedforget", "serve", "--port", free_port()]
    server = Process(serve, tmp_path / "log", r"on (http://\S+)", env=env)

    def cookie_from(address):
        with httpx.Client(transport=httpx.HTTPTransport(local_address=address), timeout=60) as http:
            return http.post(
                f"{server.banner[1]}/console/sign-in",
                data={"token": given["FEDFORGET_ADMIN_TOKEN"]},
                headers={"X-Forwarded-Proto": "https"},
            ).headers["set-cookie"]

    try:
        assert "Secure" in cookie_from(PROXY)
        assert "Secure" not in cookie_from("127.0.0.3")
    finally:
        server.stop()


def test_the_image_installs_the_torch_that_the_project_requires():
    """Otherwise pip replaces the build that was asked for with PyPI's, without a word."""
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    torch, torchvision = (name for name in required if name.startswith("torch"))
    assert f'"{torch}" "{torchvision}"' in (ROOT / "docker/Dockerfile").read_text()

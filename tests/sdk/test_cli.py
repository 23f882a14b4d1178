import json
import tomllib

import pytest

from tests.support.federation import Tiny
from tests.support.processes import ROOT, free_port, run_cli


def test_an_erasure_from_request_to_verified_bundle(embedded, tmp_path):
    def run(*arguments):
        done = embedded.cli(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout

    tiny = Tiny(embedded.service)
    for client in "ab":
        tiny.host(client)
    tiny.train("a", "b")
    (ids := tmp_path / "ids.csv").write_text("Name;ID\nx;a-1\ny;a-2\n")
    scope = ["forget", tiny.name, "--client", "a", "--ids-file", ids]

    assert "whole clients" in run(*scope, "--dry-run")
    filed = json.loads(run(*scope, "--method", "retrain", "--set", "rounds=2", "--wait", "--json"))
    assert (filed["state"], filed["id_count"], filed["parameters"]["rounds"]) == ("succeeded", 2, 2)
    request = filed["id"]
    assert request in run("requests", "--model", tiny.name, "--due-by", "2999-01-01")
    run("promote", request, "--override-reason", "agreed")
    assert "hosted records" in run("purge", request, "--yes")
    assert "request.purged" in run("log", "--request", request)
    run("download", request, tmp_path / "w")
    run("bundle", request, tmp_path / "b.zip")
    (tmp_path / "key.pem").write_text(run("key"))
    checked = run(
        "verify", tmp_path / "b.zip", "--key", tmp_path / "key.pem", "--checkpoint", tmp_path / "w"
    )
    assert "purge receipt" in checked


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        (["models"], {}, "FEDFORGET_TOKEN"),
        (["models"], {"token": "x", "url": f"http://127.0.0.1:{free_port()}"}, "No answer from"),
        (["forget", "m"], {"token": "x"}, "--client"),
        (["verify", "none.json", "--key", "none.pem"], {}, "none.pem"),
        (["worker"], {}, "FEDFORGET_BROKER_URL"),
        (["serve"], {"store_url": "s3://bucket"}, "FEDFORGET_STORE_URL"),
        (["serve"], {"lease_seconds": "soon"}, "FEDFORGET_LEASE_SECONDS"),
    ],
)
def test_a_mistake_gets_one_clear_line(arguments, settings, message, tmp_path):
    done = run_cli(*arguments, home=tmp_path, **settings)
    assert done.returncode == 1
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_the_whole_product_requires_all_that_the_sdk_does():
    whole, sdk = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "sdk")
    )
    assert {*sdk["dependencies"], *sdk["optional-dependencies"]["torch"]} <= {
        *whole["dependencies"]
    }

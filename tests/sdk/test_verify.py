"""What a stranger does: the command line, offline, with nothing but files."""

import base64
import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from fedforget import VerificationError
from fedforget.evidence import chain, statements
from fedforget.evidence.verification import verify_file
from fedforget_server.log import keys
from tests.support.federation import Tiny
from tests.support.processes import run_cli

VERSION_1 = Path(__file__).parent / "evidence-v1"


@pytest.fixture(scope="module")
def made(server, tmp_path_factory):
    folder, tiny = tmp_path_factory.mktemp("evidence"), Tiny(server.service)
    tiny.train("a", "b")
    (folder / "first-head.json").write_text(json.dumps(server.service.log_head()))
    tiny.train("a", "b")
    request = server.finish(tiny.model, clients=["a"])
    request.download(folder / "weights")
    request.download_report(folder / "report.json")
    tiny.model.download_head(folder / "other-weights")
    (folder / "scope.json").write_bytes(
        server.http.get(f"/unlearn-requests/{request.id}/scope").content
    )
    server.service.rotate_signing_key()
    (folder / "head.json").write_text(json.dumps(server.service.log_head()))
    server.service.export_log(folder / "log.jsonl")
    assert server.cli("bundle", request.id, folder / "bundle.zip").returncode == 0
    request.cancel()
    evidence = server.http.get(f"/unlearn-requests/{request.id}/evidence").content
    (folder / "cancelled.zip").write_bytes(evidence)
    (folder / "later-head.json").write_text(json.dumps(server.service.log_head()))
    server.service.export_log(folder / "later.jsonl")
    (folder / "key.pem").write_text(server.service.signing_keys())
    return folder


@pytest.fixture
def files(made, tmp_path):
    return Path(shutil.copytree(made, tmp_path / "copy"))


def test_a_report_verifies_after_rotation_without_torch_or_http(files):
    arguments = ["verify", "report.json", "--key", "key.pem", "--checkpoint", "weights"]
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "fedforget",
        *arguments,
        "--scope",
        "scope.json",
    ]
    done = subprocess.run(command, cwd=files, capture_output=True, text=True, check=True)

    assert "Its verdict is: inconclusive" in done.stdout
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "cryptography" in imported
    assert not imported & {"torch", "httpx", "sqlalchemy"}


def test_the_signature_is_plain_dsse_that_needs_none_of_our_code(files):
    envelope = json.loads((files / "head.json").read_text())
    payload, kind = base64.b64decode(envelope["payload"]), envelope["payloadType"].encode()
    signed = b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)
    key = pem.load_pem_public_key((files / "key.pem").read_bytes())
    key.verify(base64.b64decode(envelope["signatures"][0]["sig"]), signed)
    assert json.loads(payload)["_type"] == "https://in-toto.io/Statement/v1"


def test_evidence_of_format_1_always_verifies():
    verified = verify_file(VERSION_1 / "bundle.zip", VERSION_1 / "key.pem")
    assert (len(verified.checks), verified.verdict) == (3, "passed")


def test_an_edited_report_fails(files):
    envelope = json.loads((files / "report.json").read_text())
    forged = base64.b64decode(envelope["payload"]).replace(b'"inconclusive"', b'"passed"')
    envelope["payload"] = base64.b64encode(forged).decode()
    (files / "report.json").write_text(json.dumps(envelope))

    done = run_cli("verify", files / "report.json", "--key", files / "key.pem", "--json")
    assert (done.returncode, json.loads(done.stdout)["genuine"]) == (1, False)
    assert "edited" in done.stderr


def test_a_swapped_checkpoint_another_scope_and_a_wrong_key_fail(files):
    report, key, scope = files / "report.json", files / "key.pem", files / "scope.json"
    with pytest.raises(VerificationError, match="Wrong checkpoint"):
        verify_file(report, key, checkpoint=files / "other-weights")
    scope.write_text(scope.read_text().replace('["a"]', '["b"]'))
    with pytest.raises(VerificationError, match="Wrong scope"):
        verify_file(report, key, scope=scope)
    stranger = Ed25519PrivateKey.generate().public_key()
    key.write_bytes(stranger.public_bytes(pem.Encoding.PEM, pem.PublicFormat.SubjectPublicKeyInfo))
    with pytest.raises(VerificationError, match="Wrong key"):
        verify_file(report, key)


def edited(line):
    return json.dumps({**json.loads(line), "actor": "someone-else"})


def rehashed(line):
    event = json.loads(edited(line))
    return json.dumps({**event, "hash": chain.event_hash(event)})


@pytest.mark.parametrize(
    ("tamper", "message"),
    [
        (lambda lines: [*lines[:2], edited(lines[2]), *lines[3:]], "Event 3 was edited"),
        (lambda lines: [*lines[:2], rehashed(lines[2]), *lines[3:]], "Event 3 or 4 was edited"),
        (lambda lines: [*lines[:-2], rehashed(lines[-2]), lines[-1]], "edited"),
        (lambda lines: lines[:2] + lines[3:], "Event 3 was dropped"),
        (lambda lines: lines[1:], "Event 1 was dropped"),
        (lambda lines: [*lines[:2], lines[3], lines[2], *lines[4:]], "reordered"),
        (lambda lines: lines[:-3], "cut off"),
        (lambda lines: lines[:-3] + lines[-1:], "cut off"),
        (lambda lines: [*lines[:-1], lines[-1][:50]], "cut off"),
        (lambda lines: [], "cut off"),
        (lambda lines: [*lines, lines[0]], "added"),
    ],
)
def test_each_tampering_with_the_log_is_named(files, tamper, message):
    log = files / "log.jsonl"
    assert verify_file(log, files / "key.pem").checks
    log.write_text("\n".join(tamper(log.read_text().splitlines())))
    with pytest.raises(VerificationError, match=message):
        verify_file(log, files / "key.pem")


@pytest.mark.parametrize(("kept_events", "message"), [(None, "rewritten"), (3, "cut off")])
def test_a_kept_head_catches_even_the_holder_of_the_key(server, files, kept_events, message):
    log, previous, lines = files / "log.jsonl", chain.GENESIS, []
    for line in log.read_text().splitlines()[:-1][:kept_events]:
        event = {**json.loads(edited(line)), "previous": previous}
        previous = event["hash"] = chain.event_hash(event)
        lines.append(json.dumps(event))
    with server.backend.read() as db:
        key = keys.current(db, server.backend.settings)
    head = statements.sign(chain.head_statement(len(lines), previous, "now"), key)
    log.write_text("\n".join([*lines, json.dumps(head)]))

    assert verify_file(log, files / "key.pem").checks
    with pytest.raises(VerificationError, match=message):
        verify_file(log, files / "key.pem", kept=[files / "head.json"])


def test_a_bundle_needs_its_log(files):
    assert len(verify_file(files / "bundle.zip", files / "key.pem").checks) == 2
    with zipfile.ZipFile(files / "bundle.zip", "w") as bundle:
        bundle.write(files / "report.json", "report.json")
    with pytest.raises(VerificationError, match="not a whole evidence bundle"):
        verify_file(files / "bundle.zip", files / "key.pem")


def test_a_bundle_holds_its_own_requests_events_and_says_what_became_of_it(server, files):
    with zipfile.ZipFile(files / "cancelled.zip") as bundle:
        claims = statements.read(json.loads(bundle.read("log-extract.json"))).predicate
    own = server.service.audit_log(request=claims["request"])
    assert claims["events"] == [event.model_dump(exclude={"note"}) for event in own]
    assert "was cancelled" in verify_file(files / "cancelled.zip", files / "key.pem").checks[-1]


@pytest.mark.parametrize("instead", [None, "head.json"])
def test_a_bundles_report_cannot_be_removed_or_replaced(files, instead):
    with zipfile.ZipFile(files / "bundle.zip") as bundle:
        extract = bundle.read("log-extract.json")
    with zipfile.ZipFile(files / "bundle.zip", "w") as bundle:
        bundle.writestr("log-extract.json", extract)
        if instead:
            bundle.write(files / instead, "report.json")
    with pytest.raises(VerificationError, match=r"report\.json was removed, added or replaced"):
        verify_file(files / "bundle.zip", files / "key.pem")


def test_a_bundle_claims_to_agree_only_with_heads_that_it_can_be_compared_with(server, files):
    def against(kept):
        return verify_file(files / "bundle.zip", files / "key.pem", kept=[kept]).checks[-1]

    def forged(seq):
        with server.backend.read() as db:
            key = keys.current(db, server.backend.settings)
        head = statements.sign(chain.head_statement(seq, "f" * 64, "now"), key)
        (files / "forged.json").write_text(json.dumps(head))
        return files / "forged.json"

    report = statements.read(json.loads((files / "report.json").read_text())).predicate
    assert against(files / "report.json").startswith("The log agrees")
    with pytest.raises(VerificationError, match="Not compared"):
        against(forged(1))
    with pytest.raises(VerificationError, match="rewritten: event 1"):
        verify_file(
            files / "bundle.zip", files / "key.pem", kept=[forged(1)], log=files / "later.jsonl"
        )
    with pytest.raises(VerificationError, match="rewritten"):
        against(forged(report["log"]["seq"]))
    with pytest.raises(VerificationError, match="cut off"):
        against(files / "later-head.json")


def test_a_kept_head_outside_a_bundle_fails_until_the_log_is_given(files):
    bundle, key, kept = files / "bundle.zip", files / "key.pem", files / "first-head.json"
    command = ["verify", bundle, "--key", key, "--kept", kept, "--json"]

    done = run_cli(*command)
    assert (done.returncode, json.loads(done.stdout)["genuine"]) == (1, None)
    assert "--log log.jsonl" in done.stderr
    done = run_cli(*command, "--kept", files / "later-head.json", "--log", files / "later.jsonl")
    assert done.returncode == 0, done.stderr
    assert "agrees with the 2 head(s)" in json.loads(done.stdout)["checks"][-1]
    with pytest.raises(VerificationError, match="exported after the evidence"):
        verify_file(bundle, key, kept=[kept], log=files / "log.jsonl")


def test_an_extract_with_an_event_that_the_log_lacks_fails_beside_the_log(server, files):
    with zipfile.ZipFile(files / "bundle.zip") as bundle:
        extract = statements.read(json.loads(bundle.read("log-extract.json")))
    events = extract.predicate["events"]
    events[0] = json.loads(rehashed(json.dumps(events[0])))
    with server.backend.read() as db:
        forged = statements.sign(extract, keys.current(db, server.backend.settings))
    (files / "extract.json").write_text(json.dumps(forged))

    assert verify_file(files / "extract.json", files / "key.pem").checks
    with pytest.raises(VerificationError, match="rewritten"):
        verify_file(files / "extract.json", files / "key.pem", log=files / "later.jsonl")


@pytest.mark.parametrize("encoding", ["utf-16", "utf-8-sig"])
def test_files_that_powershell_saved_verify(files, encoding):
    for name in ("key.pem", "report.json", "scope.json", "head.json", "log.jsonl"):
        (files / name).write_text((files / name).read_text(), encoding, newline="\r\n")
    key, log = files / "key.pem", (files / "log.jsonl").rename(files / "log.txt")

    assert verify_file(files / "report.json", key, scope=files / "scope.json").verdict
    assert len(verify_file(log, key, kept=[files / "head.json"]).checks) == 2
    log.write_text(log.read_text(encoding).replace("actor", "actör", 1), encoding)
    with pytest.raises(VerificationError, match="Event 1 was edited"):
        verify_file(log, key)


def test_a_file_that_is_not_text_is_refused(files):
    with pytest.raises(VerificationError, match="not UTF-8 or UTF-16"):
        verify_file(files / "weights", files / "key.pem")

"""Against Redis itself: one that goes silent, one behind TLS, and one behind Sentinels."""

import contextlib
import signal
import subprocess

import pytest
import redis
from kombu.exceptions import OperationalError

from fedforget import FedforgetError
from fedforget_server.core import broker
from fedforget_server.core.backend import Backend
from fedforget_server.core.settings import Settings
from tests.support.checks import need
from tests.support.processes import Process, free_port, wait_until

pytestmark = pytest.mark.timeout(60)


@pytest.fixture
def start(tmp_path):
    need("redis-server")
    with contextlib.ExitStack() as running:

        def start(*lines, flags=(), ready="Ready to accept"):
            folder = tmp_path / str(len(list(tmp_path.iterdir())))
            folder.mkdir()
            (folder / "conf").write_text("\n".join(["bind 127.0.0.1", *lines, ""]))
            process = Process(["redis-server", "conf", *flags], folder / "log", ready, cwd=folder)
            running.callback(process.kill)
            return process

        yield start


@pytest.fixture
def sender(tmp_path):
    def sender(url):
        celery = Backend(Settings(home=tmp_path / "home", broker_url=url)).celery
        return lambda: celery.send_task("any", queue="jobs")

    return sender


@pytest.fixture
def tls(tmp_path):
    """A certificate for 127.0.0.1 alone, and the lines that have Redis use it."""
    need("openssl")
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    files = ["subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    lines = ["port 0", "tls-auth-clients no", "tls-replication yes", f"tls-key-file {key}"]
    return certificate, [*lines, f"tls-cert-file {certificate}", f"tls-ca-cert-file {certificate}"]


def test_a_silent_broker_gives_an_error_and_is_used_again_when_it_wakes(start, sender, monkeypatch):
    monkeypatch.setitem(broker.TIMEOUTS, "socket_timeout", broker.TIMEOUTS["socket_timeout"] / 4)
    process = start(f"port {(port := free_port())}")
    send = sender(f"redis://127.0.0.1:{port}/0")
    send()
    process.child.send_signal(signal.SIGSTOP)
    with pytest.raises(OperationalError, match="Timeout"):
        send()
    process.child.send_signal(signal.SIGCONT)
    send()


def test_rediss_checks_the_certificate_and_its_name(start, sender, tls):
    (certificate, lines), port = tls, free_port()
    start(*lines, f"tls-port {port}")

    sender(f"rediss://127.0.0.1:{port}/0?ssl_ca_certs={certificate}")()
    with pytest.raises(OperationalError, match="CERTIFICATE_VERIFY_FAILED"):
        sender(f"rediss://127.0.0.1:{port}/1")()  # with /0, Kombu would reuse the connection
    with pytest.raises(OperationalError, match="mismatch"):
        sender(f"rediss://localhost:{port}/0?ssl_ca_certs={certificate}")()


@pytest.mark.parametrize("secure", [False, True], ids=["plain", "tls"])
def test_sentinels_lead_to_whichever_is_the_master(start, sender, tls, secure):
    certificate, tls_lines = tls
    options = {"ssl": True, "ssl_ca_certs": certificate} if secure else {}
    first, second, sentinel, dead = (free_port() for _ in range(4))

    def on(port):
        return [*tls_lines, f"tls-port {port}"] if secure else [f"port {port}"]

    def start_sentinel(master):
        lines = [f"sentinel monitor main 127.0.0.1 {master} 1", "sentinel auth-pass main secret"]
        return start(
            *on(sentinel), "requirepass word", *lines, flags=["--sentinel"], ready="monitor"
        )

    def queued_at(port):
        return redis.Redis("127.0.0.1", port, db=3, password="secret", **options).llen("jobs")

    def is_sent():
        with contextlib.suppress(OperationalError):
            return send()

    masters = [start(*on(port), "requirepass secret") for port in (first, second)]
    watcher = start_sentinel(first)
    send = sender(
        f"sentinel://:secret@127.0.0.1:{dead};sentinel://127.0.0.1:{sentinel}/3"
        "?master_name=main&sentinel_password=word"
        + (f"&ssl_ca_certs={certificate}" if secure else "")
    )
    send()
    assert (queued_at(first), queued_at(second)) == (1, 0)

    masters[0].kill()
    watcher.kill()
    start_sentinel(second)  # as after a failover, without the seconds that an election takes
    wait_until(is_sent, 20)
    assert queued_at(second) == 1


def test_a_sentinel_url_without_its_masters_name_is_refused_at_once(sender):
    with pytest.raises(FedforgetError, match="master_name"):
        sender(f"sentinel://127.0.0.1:{free_port()}/0")

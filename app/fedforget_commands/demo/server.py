"""A throw-away `fedforget serve`."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Iterator

import fedforget
from fedforget.client.service import Service
from fedforget.errors import FedforgetError


@contextlib.contextmanager
def temporary_service(threads: int) -> Iterator[Service]:
    token = secrets.token_urlsafe()
    # Never the user's real database, whatever their environment says.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("FEDFORGET_")}
    environment |= {
        "FEDFORGET_ADMIN_TOKEN": token,
        "FEDFORGET_LOG_LEVEL": "WARNING",
        "OMP_NUM_THREADS": str(threads),
    }
    with (
        tempfile.TemporaryDirectory() as home,
        subprocess.Popen(
            [sys.executable, "-m", "fedforget", "serve", "--home", home, "--port", "0"],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        ) as server,
    ):
        try:
            assert server.stdout
            url = server.stdout.readline().removeprefix("Listening on ").strip()
            if not url:
                raise FedforgetError("The demo's server did not start.")
            with fedforget.connect(url, token) as service:
                yield service
        finally:
            server.terminate()

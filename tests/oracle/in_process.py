"""The service behind its public API, in this process: a step then takes milliseconds."""

import contextlib
import shutil

from fastapi.testclient import TestClient

import fedforget
from fedforget_server.app import create_app, prepare
from fedforget_server.core.backend import Backend
from fedforget_server.core.settings import Settings
from fedforget_server.erasures import lifecycle, reconciler
from tests.support.processes import TOKEN, run_next_job


def _backend(home):
    return Backend(Settings(home=home, admin_token=TOKEN, max_requests_per_second=1e6))


class InProcess(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._empty, self.home = folder / "empty", folder / "home"
        self.backend = _backend(self.home)
        prepare(self.backend)
        self.backend.database.engine.dispose()
        shutil.copytree(self.home, self._empty)
        self._app = create_app(self.backend)
        self._app.router.lifespan_context = lambda _: contextlib.nullcontext()  # no chores
        self.http = self.enter_context(
            TestClient(self._app, headers={"Authorization": f"Bearer {TOKEN}"})
        )
        self.service = fedforget.connect("http://testserver", TOKEN)
        self.service.transport._http = self.http

    def start_afresh(self):
        self.backend.database.engine.dispose()
        shutil.rmtree(self.home, ignore_errors=True)
        shutil.copytree(self._empty, self.home)

    def crash_and_restart(self, model):
        """A worker dies holding the next job, and all connections are lost."""
        lifecycle.claim(self.backend, model.name)
        self.backend.database.engine.dispose()
        reconciler.reclaim(self.backend, every_lease=True)

    def run_next_job(self, model):
        return run_next_job(self.backend, model)

    def objects(self):
        return [path.read_bytes() for path in (self.home / "objects").iterdir()]

    def every_byte(self):
        return b"".join(path.read_bytes() for path in self.home.rglob("*") if path.is_file())

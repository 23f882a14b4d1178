import contextlib
import os
import shutil

import pytest
from safetensors.numpy import load_file
from sqlalchemy import select

from fedforget import ServiceError
from fedforget_server.core.storage.blobs import Blob
from fedforget_server.registry import history
from fedforget_server.registry.checkpoints import get_checkpoint


def need(*programs):
    """Skip the test without them. In CI, fail it."""
    if missing := [program for program in programs if not shutil.which(program)]:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop(f"needs {', '.join(missing)} on PATH")


@contextlib.contextmanager
def refused(status, code, *words):
    with pytest.raises(ServiceError) as caught:
        yield
    error = caught.value
    assert (error.status, error.code) == (status, code), str(error)
    assert all(word in str(error) for word in words), str(error)


def stored_keys(server, model):
    with server.backend.read() as db:
        return set(db.scalars(select(Blob.key).filter_by(model_name=model.name)))


def read_arrays(space, blob):
    if blob is None:
        return {}
    with space.open(blob) as path:
        return load_file(path)


def read_sums(server, tiny):
    backend = server.backend
    with backend.read() as db, backend.blobs.workspace(tiny.name) as space:
        stretch_id = get_checkpoint(db, tiny.model.refresh().head).stretch_id
        stretch, rows = history.get_segment(db, stretch_id), history.client_sums(db, stretch_id)
        by_client = {name: (read_arrays(space, row.blob), row.rounds) for name, row in rows.items()}
        return {**by_client, "all": (read_arrays(space, stretch.totals), stretch.updates)}

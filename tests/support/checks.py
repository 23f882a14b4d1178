import contextlib

import pytest
from sqlalchemy import select

from fedforget import ServiceError
from fedforget_server.storage.blobs import Blob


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

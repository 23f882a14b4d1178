import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load, save

from fedforget import VerificationError
from fedforget_server.core.problems import RangeError
from fedforget_server.core.storage.transfers import byte_range
from fedforget_server.registry.checkpoints import get_checkpoint
from tests.support.federation import Tiny


def test_downloads_honour_range_and_etag(either):
    path = f"/checkpoints/{Tiny(either.service).model.head}/file"
    whole = either.http.get(path)
    etag, size = whole.headers["etag"], len(whole.content)

    def get(**headers):
        return either.http.get(path, headers={k.replace("_", "-"): v for k, v in headers.items()})

    assert etag == f'"{hashlib.sha256(whole.content).hexdigest()}"'
    part = get(Range="bytes=10-19")
    assert (part.status_code, part.content) == (206, whole.content[10:20])
    assert part.headers["content-range"] == f"bytes 10-19/{size}"
    assert get(Range="bytes=-7").content == whole.content[-7:]
    assert get(Range=f"bytes={size}-").status_code == 416
    assert get(Range="bytes=0-1", If_Range='"other"').content == whole.content
    assert get(If_None_Match=etag).status_code == 304


@given(st.text("0123456789-,", max_size=8), st.integers(1, 500))
def test_a_range_is_ignored_refused_or_inside_the_file(spec, size):
    try:
        span = byte_range(f"bytes={spec}", size)
    except RangeError:
        return
    assert span is None or 0 <= span[0] < span[1] <= size


def test_an_upload_is_coerced_to_the_manifest_and_leaves_the_head(server, tiny):
    head, weights = tiny.model.head, tiny.net.state_dict()
    stored = tiny.model.upload_checkpoint({k: w.double() for k, w in weights.items()})

    assert tiny.model.refresh().head == head
    fetched = load(server.http.get(f"/checkpoints/{stored.id}/file").content)
    torch.testing.assert_close(fetched, dict(weights), rtol=0, atol=0)


def test_an_idempotency_key_makes_one_checkpoint_and_fits_one_body(server, tiny):
    def post(body):
        path, headers = f"/models/{tiny.name}/checkpoints", {"Idempotency-Key": tiny.name}
        return server.http.post(path, content=body, headers=headers)

    assert post(tiny.body()).json()["id"] == post(tiny.body()).json()["id"]
    assert post(tiny.body(**{"5.bias": torch.ones(3)})).status_code == 422
    assert len(tiny.model.checkpoints()) == 2


def test_a_corrupted_object_is_caught_by_the_client_and_by_the_worker(server, tiny, tmp_path):
    tiny.train("a", "b")
    sha256 = server.service.checkpoint(tiny.model.head).sha256
    for path in server.backend.store.folder.iterdir():
        if hashlib.sha256(content := path.read_bytes()).hexdigest() == sha256:
            path.write_bytes(content[:-4] + bytes(4))

    with pytest.raises(VerificationError):
        tiny.model.download_head(tmp_path / "head.safetensors")
    assert list(tmp_path.iterdir()) == []
    request = tiny.model.forget(clients=["a"])
    server.run_next_job(tiny.model)
    assert "does not match its hash" in request.refresh().info.error


def test_an_object_can_be_open_twice_at_once(real):
    tiny = Tiny(real.service)
    with real.backend.read() as db, real.backend.blobs.workspace(tiny.name) as space:
        blob = get_checkpoint(db, tiny.model.head).blob
        with space.open(blob) as first:
            with space.open(blob, check_hash=True):
                pass
            assert first.stat().st_size == blob.size


def test_ids_may_take_more_room_than_a_safetensors_header_has(tiny):
    ids = [f"{row:0256}" for row in range(400_000)]
    stored = tiny.model.upload_dataset("a", torch.zeros(len(ids), 4), [0] * len(ids), ids)
    assert stored.records == len(ids)


def test_ids_may_also_be_in_the_metadata(server, tiny):
    records = {"inputs": torch.randn(3, 4), "labels": torch.arange(3)}
    body = save(records, {"ids": '["x", "y", 7]'})
    server.http.put(f"/models/{tiny.name}/clients/a/dataset", content=body).raise_for_status()
    assert tiny.model.preflight(client="a", ids=["y", "7"]).methods
